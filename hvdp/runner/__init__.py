"""Horovod's import paths for the launcher, which lives in `hvdp.launch`."""

from hvdp.launch import run

__all__ = ["run"]
