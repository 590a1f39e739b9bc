"""Data-parallel training. Import the adapter for your framework, such as `hvdp.torch`."""

from hvdp._version import __version__
from hvdp.launch import run

__all__ = ["__version__", "run"]
