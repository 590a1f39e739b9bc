"""Drives hooks on ranks that are threads, with NumPy arrays or with torch tensors."""

import contextlib
import math
import pickle
import threading
from collections import Counter

import numpy as np

from hvdp.compression import Compression
from hvdp.compression.catalogue import make_hook
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.hook import GradBucket
from hvdp.transport.reduction import Reduction
from tests.harness import on_threads

CODECS = {
    "onebit": Compression.onebit(),
    "topk": Compression.topk(0.05),
    "powersgd": Compression.powersgd(rank=2),
}
SHAPES = {"matrix": (70, 100), "bias": (70,), "kernel": (3, 3, 24, 40), "vector": (5003,)}


def gradients(step, rank, shapes=SHAPES, dtype="float32"):
    generator = np.random.default_rng([step, rank])
    return {name: generator.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


class Rank:
    def __init__(self, transport, compression):
        self.transport, self.rank, self.size = transport, transport.rank, transport.size
        self.hook = make_hook(compression, np.asarray, np.asarray)

    def reduce(self, values, reduction=None):
        specs = [TensorSpec(value.dtype.name, value.shape, name) for name, value in values.items()]
        sources = [value.ravel().copy() for value in values.values()]
        outs = [np.empty_like(source) for source in sources]
        wrap = getattr(self.transport, "wrap", lambda array: array)
        metadata = self.transport.exchange(pickle.dumps(self.hook.metadata()))
        with np.errstate(all="ignore"):
            bucket = GradBucket(
                self.transport,
                specs,
                list(map(wrap, sources)),
                list(map(wrap, outs)),
                reduction or Reduction(divisor=self.size),
                list(map(pickle.loads, metadata)),
            )
            self.hook.reduce(bucket)
        for source, value in zip(sources, values.values(), strict=True):
            assert source.tobytes() == value.tobytes(), "a source was written to"
        return {spec.name: out.reshape(spec.shape) for spec, out in zip(specs, outs, strict=True)}

    def step(self, number, shapes=SHAPES):
        outs = self.reduce(gradients(number, self.rank, shapes))
        self.hook.commit()
        return outs

    def residuals(self):
        return {name: saved["residual"] for name, saved in self.hook.residuals.own_part().items()}


def on_reducers(size, compression, function, through=lambda transport: transport):
    """`function(rank)` on each of `size` threads."""
    finished = threading.Barrier(size)

    def run(engine):
        result = function(Rank(through(engine.communicators[0].transport), compression))
        finished.wait(60)  # the engine does not know of these collectives, and would cut them off
        return result

    return on_threads(size, run)


class Counting:
    """Counts calls, and the bytes that a ring would carry for them."""

    def __init__(self, transport):
        self._transport, self.rank, self.size = transport, transport.rank, transport.size
        self.exchange, self.signer = transport.exchange, transport.signer
        self.fusion_buffer = transport.fusion_buffer
        self.sent, self.calls = 0, Counter()

    def allreduce(self, sources, outs, reduction):
        self.calls["allreduce"] += any(map(len, sources))
        self.sent += 2 * (self.size - 1) / self.size * sum(source.nbytes for source in sources)
        self._transport.allreduce(sources, outs, reduction)

    def allgather(self, source, out, counts):
        self.calls["allgather"] += 1
        self.sent += (self.size - 1) * source.nbytes
        self._transport.allgather(source, out, counts)

    def alltoall(self, source, out, counts):
        self.calls["alltoall"] += 1
        self.sent += (len(source) - counts[self.rank][self.rank]) * source.itemsize
        self._transport.alltoall(source, out, counts)


class OnTorch:
    """A transport and its device in one, whose arrays are torch tensors, as on a GPU."""

    def __init__(self, transport):
        import torch

        self._transport, self.rank, self.size = transport, transport.rank, transport.size
        self.exchange, self.signer = transport.exchange, transport.signer
        self.xp, self.device, self.wrap = torch, self, torch.from_numpy
        self.side = contextlib.nullcontext

    def tensor(self, array):
        return array

    def array(self, tensor):
        assert tensor.is_contiguous() and math.prod(tensor.shape) == len(tensor)
        return tensor

    def allreduce(self, sources, outs, reduction):
        self._transport.allreduce(
            [s.numpy() for s in sources], [o.numpy() for o in outs], reduction
        )

    def broadcast(self, array, root):
        self._transport.broadcast(array.numpy(), root)

    def allgather(self, source, out, counts):
        self._transport.allgather(source.numpy(), out.numpy(), counts)

    def alltoall(self, source, out, counts):
        self._transport.alltoall(source.numpy(), out.numpy(), counts)
