"""The one place where JAX's arrays cross to the core, at once or from a traced function.

A `HostCall` is the parameter of one JAX primitive, whose rules defer to the call's methods. The
primitive has an ordered effect, so no transformation drops, repeats or moves a call. But a function
that is compiled with an effect loses jit's fast dispatch, so `_chained` trades it for data
dependence at the last moment.
"""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Primitive, Var
from jax.interpreters import ad, batching, mlir

from hvdp.adapter import Array, contiguous, dlpack
from hvdp.compression.catalogue import make_hook
from hvdp.control.rank import elastic_client
from hvdp.gradients.hook import CommHook
from hvdp.jax import compat, device
from hvdp.log import fatal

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


_fences: list[jax.Array] = []
"""An array on each device, once a function that communicates is compiled without an effect."""


def wait_for_effects() -> None:
    """Wait for compiled functions that are still running, so that calls keep their order."""
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError as error:  # the script gets it when it reads their results
        compat.forget_failure(error)
    with jax.core.eval_context():
        for fence in _fences:  # a device runs functions in the order of their calls
            jnp.negative(fence).block_until_ready()


_failure: list[str] = []
"""The error of the last step, if that was compiled and has failed."""


def _fail_if_the_last_step_has() -> None:
    wait_for_effects()
    # An uncaught exception speaks for itself, and an elastic rank may leave in mid-step.
    if _failure and not hasattr(sys, "last_value") and not elastic_client.current():
        fatal(f"The last training step of this rank failed. {_failure[0]}")


class HostCall:
    """Calls `run` on the host, in program order, under any of JAX's transformations."""

    on_gpu: bool | None = None
    """Whether `run` gets `DeviceArray`s. By default that follows from the dtypes."""
    in_place = 0
    """So many of the first inputs may be overwritten, if they reach `serve` as NumPy's arrays."""
    is_step = False
    """Whether it is a part of an optimizer's step."""

    def __call__(self, *inputs: jax.typing.ArrayLike) -> list[jax.Array]:
        return list(_primitive.bind(*map(jnp.asarray, inputs), call=self))

    def run(self, *arrays: Array) -> Sequence[Array | np.generic]:
        raise NotImplementedError

    def serve(self, inputs: Sequence[object], view: device.View) -> Sequence[Array | np.generic]:
        """A call that seldom reads some of its inputs replaces this, and not `run`."""
        return self.run(*view(inputs))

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

    def evaluate(self, inputs: Arrays, compiled: Callable[[], Arrays] | None = None) -> Arrays:
        """At once, unless it is a part of a function that is being `compiled`."""
        if compiled is not None:
            return compiled()
        wait_for_effects()
        if self.is_step:
            _failure.clear()
        if self._is_on_gpu(inputs):
            return device.call_now(self.serve, inputs)
        return list(jax.device_put(device.on_host(self.serve(inputs, device.on_host))))

    def in_order(self, inputs: Arrays, shapes: Sequence[Shape], on_cpu: bool) -> Arrays:
        """As a part of a compiled function that has the effect."""
        compat.allow_retries()
        if not (self._is_on_gpu(inputs) or (on_cpu and self.is_step)):
            return compat.io_callback(self._compiled_on_host(), list(shapes), *inputs, ordered=True)
        # A buffer callback has no place in the order of effects, so it goes between two that have.
        token = compat.io_callback(lambda: np.int32(0), device.TOKEN, ordered=True)
        *results, token = self.in_chain([*inputs, token], [*shapes, device.TOKEN], on_cpu)
        compat.io_callback(lambda _: None, None, token, ordered=True)
        return results

    def in_chain(self, inputs: Arrays, shapes: Sequence[Shape], on_cpu: bool) -> Arrays:
        """As a part of one that has none. The last input and the last result are tokens."""
        if (on_gpu := self._is_on_gpu(inputs[:-1])) or on_cpu:
            in_place = 0 if on_gpu else self.in_place
            return device.call_traced(self.noted(self.serve), inputs, shapes, on_gpu, in_place)
        run = self._compiled_on_host()
        return compat.io_callback(lambda *given: [*run(*given[:-1]), given[-1]], shapes, *inputs)

    def noted(self, function: device.Function) -> device.Function:
        """`function` for a compiled step, whose failure a script sees only if it reads a result."""
        if not self.is_step:
            return function
        atexit.unregister(_fail_if_the_last_step_has)
        atexit.register(_fail_if_the_last_step_has)

        def noting(inputs: Sequence[object], view: device.View) -> Sequence[Array]:
            _failure.clear()
            try:
                return function(inputs, view)
            except Exception as error:
                _failure.append(f"{type(error).__name__}: {error}")
                raise

        return noting

    def _is_on_gpu(self, inputs: Arrays) -> bool:
        if self.on_gpu is None:
            return device.available() and dlpack.stay_on_gpu(each.dtype.name for each in inputs)
        return self.on_gpu

    def _compiled_on_host(self) -> Callable[..., list[Array]]:
        serve = self.noted(self.serve)
        return lambda *arrays: device.on_host(serve(arrays, device.on_host))


class Callback(HostCall):
    """A function of a few small arrays, whose result is a scalar with no derivative."""

    on_gpu = False
    _dtype: type = np.int32

    def __init__(self, function: Callable[..., float | None], dtype: type = np.int32) -> None:
        self._function, self._dtype = function, dtype

    def run(self, *arrays: Array) -> Sequence[Array]:
        return [np.array(self._function(*arrays) or 0, self._dtype)]

    def shapes(self, inputs: Sequence[Shape]) -> Sequence[Shape]:
        return [Shape((), self._dtype)]


def _abstract(*inputs: jax.core.ShapedArray, call: HostCall) -> tuple[Arrays, set[object]]:
    if call.is_step:
        compat.before_compiling(_chained)
    shapes = call.shapes(list(map(shape_of, inputs)))
    return [jax.core.ShapedArray(each.shape, each.dtype) for each in shapes], {compat.EFFECT}


def _chained(jaxpr: Jaxpr) -> Jaxpr:
    """A training step without the effect, in which each call takes a token from the one before.

    A function stays as it is if anything else in it has an effect, as a loop around a call has.
    """
    effectful = [each for each in jaxpr.eqns if each.effects]
    if any(each.primitive is not _primitive for each in effectful) or not any(
        each.params["call"].is_step for each in effectful
    ):
        return jaxpr
    aval, equations = jax.core.ShapedArray((), np.int32), []
    token: Literal | Var = Literal(np.int32(0), aval)
    for each in jaxpr.eqns:
        if each.effects:
            inputs, token = [*each.invars, token], compat.new_variable(aval)
            ends = {"invars": inputs, "outvars": [*each.outvars, token]}
            each = each.replace(primitive=_link, effects=frozenset(), **ends)
        equations.append(each)
    with jax.core.eval_context():
        _fences[:] = [jax.device_put(np.int32(0), place) for place in jax.local_devices()]
    return jaxpr.replace(eqns=equations, effects=frozenset())


def _lower(
    method: str,
    context: mlir.LoweringRuleContext,
    *values: mlir.Value,
    call: HostCall,
) -> Sequence[mlir.Value]:
    shapes, module = list(map(shape_of, context.avals_out)), context.module_context
    on_cpu = [*module.platforms] == ["cpu"] and getattr(module.axis_context, "num_devices", 0) == 1
    on_cpu = on_cpu and not device.available()

    def evaluate(*inputs: jax.Array) -> Arrays:
        return call.evaluate(inputs, partial(getattr(call, method), inputs, shapes, on_cpu))

    return mlir.lower_fun(evaluate)(context, *values)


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


_primitive, _link = Primitive("hvdp"), Primitive("hvdp_link")
_primitive.multiple_results = _link.multiple_results = True
_primitive.def_impl(lambda *inputs, call: call.evaluate(inputs))
_primitive.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(_primitive, partial(_lower, "in_order"))
mlir.register_lowering(_link, partial(_lower, "in_chain"))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = lambda inputs, axes, *, call: call.vmap(inputs, axes)


def hook_for(compression: Any) -> CommHook:
    """A user's compressor gets NumPy arrays, since JAX may deadlock if a callback calls it.

    They are copies, since it may keep them for longer than XLA keeps its buffers.
    """
    return make_hook(compression, np.array, contiguous)
