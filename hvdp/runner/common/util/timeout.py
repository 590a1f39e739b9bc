from hvdp.launch.timeout import Timeout

__all__ = ["Timeout"]
