"""Starting ranks: `horovodrun`, `hvdp run` and `run()`."""

from hvdp.launch.api import run

__all__ = ["run"]
