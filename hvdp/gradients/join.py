"""`join()`: a rank that has run out of data answers the others' buckets with zeros."""

from __future__ import annotations

import gc
from functools import partial

from hvdp.core import ops, runtime
from hvdp.core.engine import Engine
from hvdp.core.request import Context, Key, Request, Signature, label
from hvdp.errors import HorovodInternalError
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.buffers import ArrayBuffers
from hvdp.gradients.hook import CommHook
from hvdp.gradients.reducer import Bucket, GradientReducer
from hvdp.gradients.registry import Registry, registry


def join(engine: Engine | None = None) -> int:
    """Serve the others' reductions until all ranks have called this. Returns the last to call."""
    engine = engine or runtime.engine()
    known = registry(engine)
    if _refusal(known):
        gc.collect()  # an optimizer that was dropped has no say
        if refusal := _refusal(known):
            raise HorovodInternalError(refusal)
    last = engine.join(gradients=partial(_shadow, known))
    known.joined()
    return last


def _refusal(known: Registry) -> str:
    return max((reducer.join_refusal for reducer in known.members.values()), default="")


def _shadow(known: Registry, comm: Context, key: Key, signature: Signature) -> Request:
    _, tensors, op, predivide, compression, sparse_as_dense = signature
    mine = known.members.get(key[0].rpartition(".")[0])
    hook = CommHook() if mine is None else mine.hook
    if hook.description != compression:
        raise RuntimeError(
            f"It cannot serve {label(key)!r} from join() without the compression that the "
            f"others use ({compression}). Wrap the optimizer on every rank before joining."
        )
    # The others may have changed their buckets since this rank joined.
    reducer = GradientReducer(
        "", op=getattr(ops, op), predivide=predivide, hook=hook, sparse_as_dense=sparse_as_dense
    )
    reducer.set_specs([TensorSpec(*tensor) for tensor in tensors], order=())
    reducer.serve_from_join(known, comm.size)
    (layout,) = reducer.buckets
    device = comm.gpu.device if layout.on_gpu else None
    return Bucket(reducer, layout, ArrayBuffers(layout.specs, [None] * len(tensors), device))
