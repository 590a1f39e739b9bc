"""The basics and all collectives, under the module name that Horovod scripts import."""

from hvdp.adapter import barrier, basics
from hvdp.adapter.basics import *
from hvdp.torch import collectives, handles
from hvdp.torch.collectives import *
from hvdp.torch.handles import *

__all__ = ["barrier"]
__all__ += basics.__all__
__all__ += collectives.__all__
__all__ += handles.__all__
