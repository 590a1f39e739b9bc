"""Reading text files as editors and shells on any system save them."""

import json
import math
import os

from hvdp.launch.errors import UsageError

MAX_FILE_BYTES = 1 << 20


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
    """The text, with \\n for every kind of line end. Bytes that are no text give a NUL."""
    from charset_normalizer import from_bytes

    # These files are too short for statistics, by which plain ASCII can pass for UTF-16. So the
    # first bytes choose the form of Unicode, and no reading is refused for looking odd.
    allowed = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]
    found = from_bytes(data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=allowed).best()
    # Files joined with `cat` have a byte order mark in the middle; DOS ended files with Ctrl-Z.
    text = ("\0" if found is None else str(found)).replace("\ufeff", "").removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")
