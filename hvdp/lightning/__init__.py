"""hvdp for Lightning 2: `Trainer(strategy=HorovodStrategy())`."""

from hvdp.lightning.strategy import HorovodStrategy

__all__ = ["HorovodStrategy"]
