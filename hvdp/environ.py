"""The one parser of numbers and switches, for variables, flags and config files."""

import math
import os

_ON, _OFF = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def parse_number(text: str, limit: float = 2**31) -> float:
    try:
        value = float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number") from None
    if not 0 <= value < limit:
        raise ValueError(f"{text} is not from 0 to {limit - 1}")
    return value


def parse_switch(text: str) -> bool:
    if text.lower() not in _ON + _OFF:
        raise ValueError(f"{text!r} is not true or false")
    return text.lower() in _ON


def parse_list(text: str) -> list[str]:
    return text.replace(",", " ").split()


def number(variable: str, default: float) -> float:
    """The value of an environment variable that must be a number of 0 or more."""
    text = os.environ.get(variable, "").strip()
    try:
        return parse_number(text, math.inf) if text else default
    except ValueError:
        problem = f"{variable}={text!r} is not a number of 0 or more. Correct or unset it."
        raise ValueError(problem) from None


def count(variable: str) -> int:
    """The value of an environment variable, or 0 if that is no whole number."""
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else 0


def switch(variable: str) -> bool:
    """Whether an environment variable is an integer above 0, or says so in words."""
    return os.environ.get(variable, "").strip().lower() in _ON or count(variable) > 0
