"""Reads the JSON files given to `hvdp report` and `hvdp plan`, which anyone may have edited."""

import json
import os
from pathlib import Path
from typing import Any

from hvdp.log import printable

MAX_BYTES = 1 << 30  # parsing takes about seven times as much memory
_FIRST_BYTES = 4096
_LONGEST_NAME = 200
_LARGEST_NUMBER = 1e18  # any arithmetic on such figures stays finite


def read_json(path: Path) -> Any:
    """Also reads a list of one item per line that was cut short, as by `head` or a copy."""
    try:
        data = _read(path)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        try:
            return json.loads(data)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            problem = f"{path}:{line}: this line is not Unicode text; save it as UTF-8."
        except ValueError as error:
            problem = f"{path} is not JSON ({error})."
        try:
            return json.loads(data[: max(data.rfind(b",\n"), data.rfind(b",\r\n"), 0)] + b"]")
        except ValueError:
            raise ValueError(problem) from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a file from hvdp.") from None


def _read(path: Path) -> bytearray:
    with path.open("rb") as file:
        data = bytearray(file.read(_FIRST_BYTES))
        start = data.decode(json.detect_encoding(data), "ignore").lstrip()
        if start[:1] not in ("[", "{", ""):
            raise ValueError(f"{path} is not JSON from hvdp: it begins with {start[:12]!a}.")
        size = os.fstat(file.fileno()).st_size  # which a pipe does not know
        while max(size, len(data)) <= MAX_BYTES:
            if not (chunk := file.read(1 << 20)):
                return data
            data += chunk
    raise ValueError(
        f"{path} is larger than the limit of {MAX_BYTES / 2**30:g} GiB. The start of a timeline "
        "will do, as from `head -c 500M`; hvd.start_timeline() records a part of a run."
    )


def field(record: Any, key: str, kind: Any, expected: str) -> Any:
    """Raises a `ValueError` that names the key, to which the caller adds the file."""
    if not isinstance(record, dict) or key not in record:
        raise ValueError(f"{key!r} is missing")
    if isinstance(record[key], bool) or not isinstance(record[key], kind):
        raise ValueError(f"{key!r} must be {expected}, not {shortened(json.dumps(record[key]))}")
    return record[key]


def number(record: Any, key: str, least: float = 0) -> float:
    value = field(record, key, int | float, "a number")
    if not least <= value <= _LARGEST_NUMBER:
        raise ValueError(
            f"{key!r} must be from {least:g} to {_LARGEST_NUMBER:g}, not {shortened(str(value))}"
        )
    return float(value)


def whole(record: Any, key: str, least: int = 0) -> int:
    return int(number(record, key, least))


def name(record: Any, key: str) -> str:
    return shortened(field(record, key, str, "a string"))


def shortened(text: str) -> str:
    """As it may be shown on a terminal."""
    return printable(text[:_LONGEST_NAME]) + "..." * (len(text) > _LONGEST_NAME)
