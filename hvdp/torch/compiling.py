"""A backend for `torch.compile` under which buckets leave during the backward pass.

A compiled graph gives all its gradients at once. So it is split at the size of a bucket, by the
splitter that Dynamo uses under DDP.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch.fx import GraphModule

from hvdp.adapter import runtime
from hvdp.torch import compat, device

Compiler = Callable[[GraphModule, Sequence[object]], Callable[..., object]]


def compile_backend(inner: str | Compiler = "inductor") -> Compiler:
    """For `torch.compile(model, backend=hvd.compile_backend())`. `inner` compiles the pieces."""
    return partial(_compile, inner)


def _compile(
    inner: str | Compiler,
    graph: GraphModule,
    inputs: Sequence[object],
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., object]:
    compiler: Compiler = compat.compiler_named(inner, mode, options)
    engine, places = runtime.engine(), {x.device.type for x in inputs if torch.is_tensor(x)}
    world, on_gpu = engine.communicators[0], device.GPU_TYPE in places
    if world.size > 1 and (on_gpu or world.transport.overlaps):
        compiler = compat.splitting(compiler, engine.bucket_bytes(on_gpu))
    return compiler(graph, inputs)
