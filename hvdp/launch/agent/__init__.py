"""What runs on each host, between the launcher and that host's ranks."""

# A launcher of any version calls this name on its hosts, so that it can report a mismatch.
from hvdp.launch.agent.server import main

__all__ = ["main"]
