"""Which Keras is in use, and on which backend. Only that backend's framework is loaded."""

from __future__ import annotations

import importlib
import os
from typing import Any

from hvdp.frameworks import require

IS_LEGACY = os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")
"""Whether `tf.keras` is tf-keras, by TensorFlow's own rule."""

if IS_LEGACY:
    require("tf_keras", extra="tf-keras")
else:
    require("keras", extra="keras")
keras: Any = importlib.import_module("tf_keras" if IS_LEGACY else "keras")


def package_of(instance: Any) -> Any:
    """`keras` or `tf_keras`, whichever made `instance`; a program may use both. Else None."""
    for kind in type(instance).__mro__:
        package = kind.__module__.partition(".")[0]
        if package in ("keras", "tf_keras"):
            return importlib.import_module(package)
    return None


def is_keras_3(package: Any) -> bool:
    return hasattr(package, "ops")


def backend(package: Any = keras) -> Any:
    """The module that knows the tensors of `package`'s backend."""
    name = package.backend.backend()
    if name not in ("tensorflow", "torch", "jax"):
        raise ValueError(
            f"Keras cannot train on its {name} backend. "
            "Set KERAS_BACKEND to tensorflow, torch or jax."
        )
    return importlib.import_module(f"hvdp.keras.on_{name}")
