"""JAX as a `Framework`: each collective with its result's shape, its tangents and its mapping.

A traced function must know its shapes beforehand. So an operation that is traced takes the ranks
to have equally many rows, unless an eager run of the same call has shown otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvdp.adapter import Adasum, Array, Average, ProcessSet, Sum, even_counts, runtime
from hvdp.adapter.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.adapter.framework import Call, Collective, Framework
from hvdp.errors import MismatchError
from hvdp.jax import bridge
from hvdp.jax.bridge import Arrays, Axes, Callback, HostCall, Shape
from hvdp.jax.device import Function

_SMALL_BYTES = 64 << 10
"""JAX copies much larger ones on another thread, which a rank with one core waits for in vain."""
Rows = Sequence[Sequence[int]] | None
"""For each result, how many of its rows come from each member. None while that is not known."""


@dataclass
class Jax(Framework[jax.Array]):
    rows: Rows = None
    """Those of the collective that is applied, where a forward pass has shown them."""
    hook_for = staticmethod(bridge.hook_for)

    def apply(self, call: Call, collective: Collective, tensors: Arrays) -> Arrays:
        return _OPERATIONS[type(collective)](call, collective, self.rows)(*tensors)

    def scale(self, tensor: jax.Array, factor: float) -> jax.Array:
        return tensor * factor

    def keep_if(self, condition: jax.Array, tensor: jax.Array) -> jax.Array:
        return jnp.where(condition, tensor, 0)

    def pad_rows(self, tensor: jax.Array, count: int) -> jax.Array:
        return jnp.concatenate([tensor, jnp.zeros((count, *tensor.shape[1:]), tensor.dtype)])


FRAMEWORK = Jax()


@dataclass(eq=False)
class Operation(HostCall):
    """Has one result for each input. An object serves one call in the script."""

    call: Call
    collective: Any
    rows: Rows = None
    even: bool = False
    """Whether a traced function relies on equally many rows from each member."""

    def __call__(self, *inputs: jax.typing.ArrayLike) -> list[jax.Array]:
        # Compiled as a step is, it works on XLA's own buffers and keeps the fast dispatch of jit.
        self.is_step = bridge.is_traced(())
        return super().__call__(*inputs)

    def noted(self, function: Function) -> Function:
        """Unlike a failed update, a failed collective whose result nobody reads loses nothing."""
        return function

    def in_order(self, inputs: Arrays, shapes: Sequence[Shape], on_cpu: bool) -> Arrays:
        """Beside other effects, copying small arrays is quicker than working on XLA's buffers."""
        is_large = any(each.size * each.dtype.itemsize > _SMALL_BYTES for each in inputs)
        return super().in_order(inputs, shapes, on_cpu and is_large)

    def run(self, *arrays: Array) -> Sequence[Array]:
        return self.call.run(self.collective, arrays).result

    def for_tangents(self, positions: Sequence[int]) -> Operation:
        return replace(self, rows=self.rows and [self.rows[at] for at in positions])

    def jvp(self, inputs: Arrays, tangents: dict[int, jax.Array]) -> dict[int, jax.Array]:
        results = self.for_tangents(list(tangents))(*tangents.values())
        return dict(zip(tangents, results, strict=True))

    def saved(self, inputs: Sequence[Shape]) -> Sequence[Any]:
        """`Collective.saved`, worked out while tracing, when there is no request to ask."""
        return ()

    def rows_of_gradients(self, inputs: Sequence[Shape]) -> Rows:
        return None

    def transpose(self, gradients: Arrays, inputs: Sequence[Shape]) -> Arrays:
        framework, given = Jax(self.rows_of_gradients(inputs)), dict(enumerate(gradients))
        return self.collective.backward(framework, self.call.backward(), given, *self.saved(inputs))

    def vmap(self, inputs: Arrays, axes: Axes) -> tuple[Arrays, Axes]:
        """All elements travel in one message, along a last axis that no collective looks at."""
        pairs = list(zip(inputs, axes, strict=True))
        self._require_rows([x.ndim - (axis is not None) for x, axis in pairs])
        outs = self(*(x if axis is None else jnp.moveaxis(x, axis, -1) for x, axis in pairs))
        return outs, [None if axis is None else x.ndim - 1 for x, axis in pairs]

    def with_rows(self, inputs: Sequence[Shape], rows: Callable[[int, int], int]) -> list[Shape]:
        """`rows` gives a result's number of rows from the input's position and length."""
        self._require_rows([len(each.shape) for each in inputs])
        return [Shape((rows(at, len(x)), *x.shape[1:]), x.dtype) for at, x in enumerate(inputs)]

    def _require_rows(self, dimensions: Sequence[int]) -> None:
        if 0 in dimensions and not self.collective.keeps_shape:
            kind = self.call.kind
            raise ValueError(f"{kind} works along the first axis. Reshape a scalar to (1,).")


class AllreduceOperation(Operation):
    def for_tangents(self, positions: Sequence[int]) -> Operation:
        kind = AllreduceOperation if self.collective.op in (Average, Sum) else _NoDerivative
        return kind(self.call, self.collective)

    def vmap(self, inputs: Arrays, axes: Axes) -> tuple[Arrays, Axes]:
        if self.collective.op == Adasum:  # it weighs each array by its norm
            return HostCall.vmap(self, inputs, axes)
        return super().vmap(inputs, axes)


class _NoDerivative(AllreduceOperation):
    """Raises only if a derivative is used, so the result may still serve as a metric."""

    def evaluate(self, inputs: Arrays, compiled: object = None) -> Arrays:
        raise self.collective.no_derivative()


def reduction(kind: str, process_set: ProcessSet, op: int = Average) -> Operation:
    """An allreduce without a name, as a function of arrays."""
    return AllreduceOperation(Call(kind, None, process_set), Allreduce(op))


class _Broadcast(Operation):
    def saved(self, inputs: Sequence[Shape]) -> Sequence[Any]:
        return Callback(lambda: runtime.rank() == self.collective.root_rank, np.bool_)()


class _Allgather(Operation):
    def run(self, *arrays: Array) -> Sequence[Array]:
        request: Any = self.call.run(self.collective, arrays)
        if not self.even:
            self.rows = request.rows
        elif any(len(set(rows)) > 1 for rows in request.rows):
            raise MismatchError(
                "Under jit, allgather needs equally many rows on all ranks, but they have "
                f"{request.rows}. Pad the arrays, or gather outside jit."
            )
        return request.result

    def shapes(self, inputs: Sequence[Shape]) -> Sequence[Shape]:
        known, size, self.even = self.rows, self.call.comm.size, self.rows is None
        return self.with_rows(inputs, lambda at, rows: sum(known[at]) if known else rows * size)

    def saved(self, inputs: Sequence[Shape]) -> Sequence[Any]:
        comm = self.call.comm
        return [Allgather.spans(self.rows or [[len(x)] * comm.size for x in inputs], comm.rank)]


class _Reducescatter(Operation):
    def shapes(self, inputs: Sequence[Shape]) -> Sequence[Shape]:
        comm = self.call.comm
        return self.with_rows(inputs, lambda _, rows: even_counts(rows, comm.size)[comm.rank])

    def saved(self, inputs: Sequence[Shape]) -> Sequence[Any]:
        return [self.collective.gradient_factor(self.call.comm.size)]

    def rows_of_gradients(self, inputs: Sequence[Shape]) -> Rows:
        return [even_counts(len(each), self.call.comm.size) for each in inputs]


class AlltoallOperation(Operation):
    def run(self, *arrays: Array) -> Sequence[Array]:
        request = self.call.run(self.collective, arrays)
        out, received = request.result
        if not self.even:
            self.collective, self.rows = Alltoall(request.metadata), [received.tolist()]
        return [out]

    def shapes(self, inputs: Sequence[Shape]) -> Sequence[Shape]:
        known, self.even = self.rows, self.rows is None
        if self.even and self.collective.splits is not None:
            raise ValueError("Under jit, alltoall takes no `splits`: its shape must be known.")
        return self.with_rows(inputs, lambda _, rows: sum(known[0]) if known else rows)

    def saved(self, inputs: Sequence[Shape]) -> Sequence[Any]:
        if self.rows is None:
            return [None, 0]
        return [self.rows[0], len(inputs[0]) - sum(self.collective.splits)]

    def rows_of_gradients(self, inputs: Sequence[Shape]) -> Rows:
        return self.rows and [self.collective.splits]


_OPERATIONS: dict[type[Collective], type[Operation]] = {
    Allreduce: AllreduceOperation,
    Allgather: _Allgather,
    Alltoall: AlltoallOperation,
    Broadcast: _Broadcast,
    Reducescatter: _Reducescatter,
}
