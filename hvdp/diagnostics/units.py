"""Quantities as people type and read them."""

import argparse
import math
import re
from collections.abc import Callable, Mapping, Sequence

_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_BYTES = {f"{prefix}b": factor for prefix, factor in _PREFIXES.items()} | {
    f"{prefix}ib": 1024.0**power for power, prefix in enumerate("kmgt", 1)
}


def _reader(
    units: Mapping[str, float], example: str, spell: Callable[[str], str] = str.lower
) -> Callable[[str], float]:
    def read(text: str) -> float:
        match = re.fullmatch(r"\s*([\d_]*\.?\d+(?:[eE][-+]?\d+)?)\s*(\S*)\s*", text)
        unit = spell(match[2]) if match else ""
        if match is None or unit not in units or not 0 < float(match[1]) < math.inf:
            raise argparse.ArgumentTypeError(f"{text!r} is not an amount above 0 such as {example}")
        return float(match[1]) * units[unit]

    return read


def _spell_rate(unit: str) -> str:
    """Only the case of the B tells bits from bytes."""
    unit = re.sub(r"(/s|ps)$", "", unit)
    return (unit + "it" if unit.endswith("b") else unit).lower()


read_count = _reader({**_PREFIXES, "b": 1e9}, "350M or 7B")
read_seconds = _reader({"s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6}, "1.5s, 200ms or 50us")
read_size = _reader(_BYTES, "4MiB")
read_rate = _reader(
    _BYTES | {f"{prefix}bit": factor / 8 for prefix, factor in _PREFIXES.items()},
    "25Gbit/s or 120MB/s",
    _spell_rate,
)


def _scaled(value: float, names: Sequence[str]) -> str:
    for name in names[:-1]:
        if value < 999.5:
            return f"{value:.3g} {name}"
        value /= 1000
    return f"{value:.3g} {names[-1]}" if value < 999.5 else f"{value:,.0f} {names[-1]}"


def seconds(value: float) -> str:
    return _scaled(value * 1e6, ("us", "ms", "s"))


def size(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB", "TB"))


def rate(bytes_per_second: float) -> str:
    return _scaled(bytes_per_second * 8, ("bit/s", "kbit/s", "Mbit/s", "Gbit/s"))


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
