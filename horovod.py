"""Makes `horovod.x` another name for the module `hvdp.x`.

This is one file rather than a package, so that it shares no path with a real Horovod, and
installing or removing either leaves the other's modules alone.
"""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from hvdp import run
from hvdp._version import HOROVOD_VERSION

__all__ = ["run"]
__version__ = HOROVOD_VERSION
__path__: list[str] = []

_NOT_OFFERED = {
    "horovod.mxnet": "MXNet is retired; hvdp serves PyTorch, TensorFlow, Keras and JAX.",
    "horovod.spark": "Start the ranks with horovodrun, horovod.run or horovod.ray instead.",
    "horovod.tensorflow.data": "Shard with dataset.shard(), or use tf.data's own service.",
}


def _target(name: str) -> str:
    return "hvdp" + name.removeprefix("horovod")


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not fullname.startswith("horovod."):
            return None
        real = None if fullname in _NOT_OFFERED else importlib.util.find_spec(_target(fullname))
        if real is None and fullname not in _NOT_OFFERED:
            return None
        return ModuleSpec(fullname, self, origin=real.origin if real else None)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in _NOT_OFFERED:
            message = f"{name} is not offered by hvdp, which provides `horovod` here."
            # With a `name`, `from horovod import spark` would replace this message.
            raise ModuleNotFoundError(f"{message} {_NOT_OFFERED[name]}")
        sys.modules[name] = importlib.import_module(_target(name))

    def get_code(self, fullname: str) -> Any:
        """Serves `python -m horovod.runner.launch`."""
        spec: Any = importlib.util.find_spec(_target(fullname))
        return spec.loader.get_code(spec.name)


sys.meta_path.insert(0, _Alias())
