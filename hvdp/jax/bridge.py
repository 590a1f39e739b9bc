"""The one place where JAX's arrays cross to the core, at once or from a traced function.

A `HostCall` is the parameter of one JAX primitive, whose rules defer to the call's methods.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from hvdp.adapter import Array, contiguous, dlpack
from hvdp.compression.catalogue import make_hook
from hvdp.gradients.hook import CommHook
from hvdp.jax import compat, device

Shape: TypeAlias = jax.ShapeDtypeStruct
Arrays: TypeAlias = Sequence[jax.Array]
Axes: TypeAlias = Sequence[int | None]


def is_traced(values: Sequence[object]) -> bool:
    """Under `jit` even an operation on constants is traced, and a collective must be too."""
    return any(isinstance(value, jax.core.Tracer) for value in (*values, jnp.logical_not(True)))


def is_inexact(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def shape_of(array: jax.Array) -> Shape:
    return Shape(array.shape, array.dtype)


def wait_for_effects() -> None:
    """Wait for compiled functions that are still running, so that calls keep their order."""
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError as error:  # the script gets it when it reads their results
        compat.forget_failure(error)


class HostCall:
    """Calls `run` on the host, in program order, under any of JAX's transformations."""

    on_gpu: bool | None = None
    """Whether `run` gets `DeviceArray`s. By default that follows from the dtypes."""

    def __call__(self, *inputs: jax.typing.ArrayLike) -> list[jax.Array]:
        return list(_primitive.bind(*map(jnp.asarray, inputs), call=self))

    def run(self, *arrays: Array) -> Sequence[Array | np.generic]:
        raise NotImplementedError

    def shapes(self, inputs: Sequence[Shape]) -> Sequence[Shape]:
        """The results' shapes. Only tracing needs them, so an eager call may return any."""
        return inputs

    def jvp(self, inputs: Arrays, tangents: dict[int, jax.Array]) -> dict[int, jax.Array]:
        """The results' tangents by position, from those of all floating inputs."""
        return {}

    def transpose(self, gradients: Arrays, inputs: Sequence[Shape]) -> Arrays:
        """The inputs' gradients. JAX asks this of the calls that `jvp` made on the tangents."""
        raise NotImplementedError

    def vmap(self, inputs: Arrays, axes: Axes) -> tuple[Arrays, Axes]:
        """The results and their mapped axes. By default `run` gets one element after another."""
        mapped = {
            at: jnp.moveaxis(inputs[at], axis, 0)
            for at, axis in enumerate(axes)
            if axis is not None
        }
        outs = jax.lax.map(
            lambda element: self(*(element.get(at, each) for at, each in enumerate(inputs))), mapped
        )
        return outs, [0] * len(outs)

    def evaluate(self, inputs: Arrays, shapes: Sequence[Shape] | None) -> list[jax.Array]:
        """At once if `shapes` is None, and otherwise as a part of a compiled function."""
        on_gpu = self.on_gpu
        if on_gpu is None:
            on_gpu = device.available() and dlpack.stay_on_gpu(each.dtype.name for each in inputs)
        if shapes is None:
            wait_for_effects()
            if on_gpu:
                return device.call_now(self.run, inputs)
            return list(jax.device_put(self._run_on_host(*inputs)))
        compat.allow_retries()
        if on_gpu:
            return device.call_traced(self.run, inputs, shapes)
        return list(compat.io_callback(self._run_on_host, list(shapes), *inputs, ordered=True))

    def _run_on_host(self, *arrays: jax.Array) -> list[Array]:
        return list(map(contiguous, self.run(*map(contiguous, arrays))))


class Callback(HostCall):
    """A function of a few small arrays, whose result is a scalar with no derivative."""

    on_gpu = False

    def __init__(self, function: Callable[..., float | None], dtype: type = np.int32) -> None:
        self._function, self._dtype = function, dtype

    def run(self, *arrays: Array) -> Sequence[Array]:
        return [np.array(self._function(*arrays) or 0, self._dtype)]

    def shapes(self, inputs: Sequence[Shape]) -> Sequence[Shape]:
        return [Shape((), self._dtype)]


def _abstract(*inputs: jax.core.ShapedArray, call: HostCall) -> tuple[Arrays, set[object]]:
    shapes = call.shapes(list(map(shape_of, inputs)))
    return [jax.core.ShapedArray(each.shape, each.dtype) for each in shapes], {compat.EFFECT}


def _lower(
    context: mlir.LoweringRuleContext, *values: mlir.Value, call: HostCall
) -> Sequence[mlir.Value]:
    shapes = list(map(shape_of, context.avals_out))
    return mlir.lower_fun(lambda *inputs: call.evaluate(inputs, shapes))(context, *values)


def _jvp(inputs: Arrays, tangents: Arrays, *, call: HostCall) -> tuple[Arrays, Arrays]:
    outs = call(*inputs)
    # Zeros are sent too, since another rank's tangent at that position may not be zero.
    floating = [at for at, each in enumerate(inputs) if is_inexact(each)]
    found = call.jvp(inputs, {at: ad.instantiate_zeros(tangents[at]) for at in floating})
    zeros = (ad.Zero(jax.typeof(out).to_tangent_aval()) for out in outs)
    return outs, [found.get(at, zero) for at, zero in enumerate(zeros)]


def _transpose(gradients: Arrays, *inputs: jax.Array, call: HostCall) -> list[jax.Array | None]:
    if all(isinstance(gradient, ad.Zero) for gradient in gradients):
        return [None] * len(inputs)
    wanted = list(map(ad.is_undefined_primal, inputs))
    shapes = [shape_of(x.aval if linear else x) for x, linear in zip(inputs, wanted, strict=True)]
    results = call.transpose(list(map(ad.instantiate_zeros, gradients)), shapes)
    return [result if linear else None for result, linear in zip(results, wanted, strict=True)]


_primitive = Primitive("hvdp")
_primitive.multiple_results = True
_primitive.def_impl(lambda *inputs, call: call.evaluate(inputs, None))
_primitive.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = lambda inputs, axes, *, call: call.vmap(inputs, axes)


def hook_for(compression: Any) -> CommHook:
    """A user's compressor gets NumPy arrays, since JAX may deadlock if a callback calls it."""
    return make_hook(compression, np.asarray, contiguous)
