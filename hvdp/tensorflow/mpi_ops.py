"""The basics and all collectives, under the module name that Horovod scripts import."""

from hvdp.adapter import basics
from hvdp.adapter.basics import *
from hvdp.keras.train_function import init as init
from hvdp.tensorflow import collectives
from hvdp.tensorflow.collectives import *
from hvdp.tensorflow.collectives import _allreduce

__all__ = ["_allreduce"]
__all__ += basics.__all__
__all__ += collectives.__all__
