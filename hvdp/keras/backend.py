"""Which Keras is in use, and on which backend. Only that backend's framework is loaded."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from hvdp.frameworks import require

IS_LEGACY = os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")
"""Whether `tf.keras` is tf-keras, by TensorFlow's own rule."""

if IS_LEGACY:
    require("tf_keras", extra="tf-keras")
else:
    require("keras", extra="keras")
keras: Any = importlib.import_module("tf_keras" if IS_LEGACY else "keras")


def package_of(instance: object) -> Any:
    """`keras` or `tf_keras`, whichever made `instance`, or None. A program may use both."""
    return package_of_class(type(instance))


def package_of_class(kind: type) -> Any:
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        if package in ("keras", "tf_keras"):
            return sys.modules[package]
    return None


def is_keras_3(package: Any) -> bool:
    return hasattr(package, "ops")


def backend(package: Any = keras) -> Any:
    """The module of `hvdp.keras.backends` for the backend that `package` runs on."""
    name = package.backend.backend()
    if name not in ("tensorflow", "torch", "jax"):
        raise ValueError(
            f"Keras cannot train on its {name} backend. "
            "Set KERAS_BACKEND to tensorflow, torch or jax."
        )
    return importlib.import_module(f"hvdp.keras.backends.{name}")
