"""Collectives over pytrees. They work at once, under `jit` and under `grad`.

Every member of the process set makes each call, and later runs its backward pass, which is a
collective too. Gradients are scaled as in the other adapters.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvdp.compression import Compression
from hvdp.core import calls, placed, runtime
from hvdp.core.arrays import Array
from hvdp.core.lane import Lane
from hvdp.core.ops import Average, Sum
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.core.request import Request
from hvdp.errors import MismatchError
from hvdp.jax.bridge import Shape, host_call, is_traced, shape_of
from hvdp.transport.base import even_counts

Arrays = Sequence[jax.Array]


class _Call(NamedTuple):
    kind: str
    name: str | None
    process_set: ProcessSet

    def backward(self) -> _Call:
        return self._replace(kind=self.kind + ".grad")

    def run(self, make: Callable[[Lane], Request]) -> Any:
        """The finished request. The lane is looked up now, as the job may have been resized."""
        lane = runtime.lane(self.process_set)
        request = make(lane)
        calls.run(lane, request, self.kind, self.name)
        return request

    def with_rows(self, arrays: Arrays, rows: Callable[[int, Lane], int]) -> list[Shape]:
        if any(array.ndim == 0 for array in arrays):
            raise ValueError(f"{self.kind} works along the first axis. Reshape a scalar to (1,).")
        lane = runtime.lane(self.process_set)
        return [Shape((rows(len(a), lane), *a.shape[1:]), a.dtype) for a in arrays]


def _differentiable(
    forward: Callable[..., Arrays], rule: Callable[[Arrays, list[int]], Arrays], arrays: Arrays
) -> Arrays:
    """`rule` gets the gradients of the floating results, and their positions."""
    which = [at for at, a in enumerate(arrays) if jnp.issubdtype(a.dtype, jnp.inexact)]
    count = len(arrays)

    def backward(_: None, gradients: Arrays) -> tuple[Any, ...]:
        results = dict(zip(which, rule([gradients[at] for at in which], which), strict=True))
        return tuple(map(results.get, range(count)))

    if not any(isinstance(array, jax.core.Tracer) for array in arrays):
        return forward(*arrays)
    function = jax.custom_vjp(forward)
    function.defvjp(lambda *inputs: (function(*inputs), None), backward)
    return function(*arrays)


def _over(tree: Any, collective: Callable[[Arrays], Arrays]) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(collective(list(map(jnp.asarray, leaves))) if leaves else [])


def _reduce(
    call: _Call, arrays: Arrays, op: int = Average, pre: float = 1.0, post: float = 1.0
) -> Arrays:
    def host(*inputs: Array) -> Any:
        return call.run(lambda lane: placed.allreduce(lane, inputs, op, pre, post)).result

    def forward(*inputs: jax.Array) -> Arrays:
        return host_call(host, inputs, lambda: list(map(shape_of, inputs)))

    return _differentiable(forward, lambda g, _: _reduce(call.backward(), g, op, pre, post), arrays)


def _gather(call: _Call, arrays: Arrays, totals: Sequence[int] | None = None) -> Arrays:
    """`totals` are the results' numbers of rows, if they are known and the shares uneven."""
    lengths = [array.shape[0] if array.ndim else 0 for array in arrays]
    starts: list[int] = []

    def forward(*inputs: jax.Array) -> Arrays:
        traced = is_traced(inputs)

        def host(*values: Array) -> Any:
            request = call.run(lambda _: placed.allgather(values))
            if traced and totals is None and any(len(set(rows)) > 1 for rows in request.rows):
                raise MismatchError(
                    "Under jit, allgather needs equally many rows on all ranks, but they have "
                    f"{request.rows}. Pad the arrays, or gather outside jit."
                )
            if not traced:
                starts[:] = [sum(rows[: request.lane.rank]) for rows in request.rows]
            return request.result

        def shapes() -> list[Shape]:
            known = iter(totals or ())
            return call.with_rows(inputs, lambda rows, lane: next(known, rows * lane.size))

        return host_call(host, inputs, shapes)

    def rule(gradients: Arrays, which: list[int]) -> Arrays:
        lane, mine = runtime.lane(call.process_set), []
        for at, gradient in zip(which, _reduce(call.backward(), gradients), strict=True):
            even = sum(even_counts(len(gradient), lane.size)[: lane.rank])
            start = starts[at] if starts else even
            mine.append(gradient[start : start + lengths[at]])
        return mine

    return _differentiable(forward, rule, arrays)


def _broadcast(call: _Call, arrays: Arrays, root_rank: int) -> Arrays:
    def host(*inputs: Array) -> Any:
        return call.run(lambda lane: placed.broadcast(lane, inputs, root_rank)).result

    def forward(*inputs: jax.Array) -> Arrays:
        return host_call(host, inputs, lambda: list(map(shape_of, inputs)))

    def rule(gradients: Arrays, _: list[int]) -> Arrays:
        (is_root,) = host_call(
            lambda: [np.bool_(runtime.rank() == root_rank)], [], lambda: [Shape((), np.bool_)]
        )
        return [jnp.where(is_root, g, 0) for g in _reduce(call.backward(), gradients)]

    return _differentiable(forward, rule, arrays)


def _scatter(call: _Call, arrays: Arrays, op: int, pre: float, post: float) -> Arrays:
    lengths = [array.shape[0] if array.ndim else 0 for array in arrays]

    def host(*inputs: Array) -> Any:
        return call.run(lambda lane: placed.reducescatter(lane, inputs, op, pre, post)).result

    def share(rows: int, lane: Lane) -> int:
        return even_counts(rows, lane.size)[lane.rank]

    def forward(*inputs: jax.Array) -> Arrays:
        return host_call(host, inputs, lambda: call.with_rows(inputs, share))

    def rule(gradients: Arrays, which: list[int]) -> Arrays:
        factor = pre * post * (runtime.lane(call.process_set).size if op == Sum else 1)
        scaled = [gradient * factor for gradient in gradients]
        return _gather(call.backward(), scaled, [lengths[at] for at in which])

    return _differentiable(forward, rule, arrays)


def _exchange(call: _Call, array: jax.Array, splits: Any) -> tuple[jax.Array, list[int]]:
    received: list[int] = []
    length = array.shape[0] if array.ndim else 0

    def host(values: Array) -> Any:
        out, rows = call.run(lambda lane: placed.alltoall(lane, values, splits)).result
        received[:] = rows.tolist()
        return [out]

    def forward(values: jax.Array) -> Arrays:
        if splits is not None and is_traced([values]):
            raise ValueError("Under jit, alltoall takes no `splits`: its shape must be known.")
        return host_call(host, [values], lambda: call.with_rows([values], lambda rows, _: rows))

    def rule(gradients: Arrays, _: list[int]) -> Arrays:
        back = None if splits is None else list(received)
        returned, _ = _exchange(call.backward(), gradients[0], back)
        unsent = jnp.zeros((length - len(returned), *returned.shape[1:]), returned.dtype)
        return [jnp.concatenate([returned, unsent])]

    return _differentiable(forward, rule, [array])[0], received


def allreduce(
    tree: Any,
    *,
    op: int = Average,
    name: str | None = None,
    compression: Any = Compression.none,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The members' arrays combined by `op`, leaf by leaf, in one message."""

    def collective(arrays: Arrays) -> Arrays:
        sent, contexts = zip(*map(compression.compress, arrays), strict=True)
        call = _Call("allreduce", name, process_set)
        results = _reduce(call, sent, op, prescale_factor, postscale_factor)
        return list(map(compression.decompress, results, contexts))

    return _over(tree, collective)


def allgather(
    tree: Any, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """The members' arrays joined along the first axis. Outside `jit` their lengths may differ."""
    return _over(tree, lambda arrays: _gather(_Call("allgather", name, process_set), arrays))


def broadcast(
    tree: Any,
    root_rank: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The root's arrays. `root_rank` is a global rank."""
    call = _Call("broadcast", name, process_set)
    return _over(tree, lambda arrays: _broadcast(call, arrays, root_rank))


def alltoall(
    tree: Any,
    splits: Sequence[int] | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send the r-th block of rows of each leaf to member r.

    Outside `jit`, `splits` may give the blocks' lengths; those received are then returned too.
    """
    call = _Call("alltoall", name, process_set)
    received: list[int] = []

    def collective(arrays: Arrays) -> Arrays:
        results = [_exchange(call, array, splits) for array in arrays]
        received[:] = results[0][1]
        return [result for result, _ in results]

    result = _over(tree, collective)
    return result if splits is None else (result, jnp.asarray(received, jnp.int32))


def reducescatter(
    tree: Any,
    *,
    op: int = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """This member's rows of each reduced leaf. Earlier members get any rows left over."""
    call = _Call("reducescatter", name, process_set)
    return _over(tree, lambda arrays: _scatter(call, arrays, op, prescale_factor, postscale_factor))
