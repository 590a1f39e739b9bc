"""Reading numbers and switches from environment variables."""

import math
import os


def number(variable: str, default: float) -> float:
    """The value of an environment variable that must be a number of 0 or more."""
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{variable}={text!r} is not a number of 0 or more. Correct or unset it.")
    return value


def switch(variable: str) -> bool:
    """Whether an environment variable is an integer above 0, or says so in words."""
    text = os.environ.get(variable, "").strip().lower()
    return text in ("true", "yes", "on") or (text.isdigit() and int(text) > 0)
