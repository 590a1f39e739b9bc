"""Reading text files as editors and shells on any system save them."""

import json
import os

from hvdp.launch.errors import UsageError

MAX_FILE_BYTES = 1 << 20
BAD_BYTE = "\N{REPLACEMENT CHARACTER}"
NOT_UNICODE = "this line is not Unicode text; save it as UTF-8"


def read_text(path: str, what: str, limit: int = MAX_FILE_BYTES) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(data) > limit:
        raise UsageError(f"the {what} {path} is over the limit of {limit >> 10} KiB")
    text = decode(data)
    if "\0" in text:
        raise UsageError(f"the {what} {path} is not text; save it as UTF-8")
    return text


def decode(data: bytes) -> str:
    """The text, with \\n for every line end, and `BAD_BYTE`, which only a comment may hold."""
    text = data.decode(json.detect_encoding(data), "replace")
    # Files joined with `cat` have a byte order mark in the middle; DOS ended files with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")
