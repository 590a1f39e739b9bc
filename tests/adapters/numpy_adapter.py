"""A whole adapter, for NumPy. It shows that a new framework needs nothing below `hvdp.adapter`.

NumPy has no autograd, so a script calls the gradient rule of a collective itself.
"""

import numpy as np

from hvdp.adapter import Average, contiguous, global_process_set
from hvdp.adapter.basics import *  # noqa: F403
from hvdp.adapter.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.adapter.framework import Call, Framework
from hvdp.adapter.stores import reducer_options, store_for
from hvdp.compression import Compression
from hvdp.compression.catalogue import make_hook
from hvdp.gradients import digest, replicas


class _Weights(replicas.Replica):
    def __init__(self, weights):
        self._weights = weights

    def digests(self):
        return {name: digest.of_array(array) for name, array in self._weights.items()}


class NumPy(Framework):
    rule = None
    """Takes the gradients of the last collective's results, and gives those of its inputs."""

    def apply(self, call, collective, tensors):
        arrays = list(map(contiguous, tensors))
        request = call.run(collective, arrays)
        saved = collective.saved(request, arrays)

        def rule(*gradients):
            return collective.backward(self, call.backward(), dict(enumerate(gradients)), *saved)

        self.rule = rule
        return request.result[: len(arrays)]

    def scale(self, tensor, factor):
        return tensor * factor

    def keep_if(self, condition, tensor):
        return tensor if condition else np.zeros_like(tensor)

    def pad_rows(self, tensor, count):
        return np.concatenate([tensor, np.zeros((count, *tensor.shape[1:]), tensor.dtype)])

    def hook_for(self, compression):
        return make_hook(compression, np.asarray, contiguous)


FRAMEWORK = NumPy()


def _one(kind, collective, array, name, process_set, compression=Compression.none):
    call = Call(kind, name, process_set)
    return FRAMEWORK.apply_compressed(call, collective, [array], compression)[0]


def allreduce(
    array, op=Average, name=None, compression=Compression.none, process_set=global_process_set
):
    return _one("allreduce", Allreduce(op), array, name, process_set, compression)


def allgather(array, name=None, process_set=global_process_set):
    return _one("allgather", Allgather(), array, name, process_set)


def broadcast(array, root_rank, name=None, process_set=global_process_set):
    return _one("broadcast", Broadcast(root_rank), array, name, process_set)


def alltoall(array, splits=None, name=None, process_set=global_process_set):
    return _one("alltoall", Alltoall(splits), array, name, process_set)


def reducescatter(array, op=Average, name=None, process_set=global_process_set):
    return _one("reducescatter", Reducescatter(op), array, name, process_set)


def check_replicas(weights, process_set=global_process_set):
    replicas.compare(weights.items(), process_set)


class DistributedOptimizer:
    """Wraps `update(weights, gradients)`, which changes a dict of arrays in place."""

    def __init__(
        self,
        update,
        compression=Compression.none,
        backward_passes_per_step=1,
        gradient_predivide_factor=1.0,
        **settings,
    ):
        self._update = update
        self._options = reducer_options(
            FRAMEWORK,
            "optimizer",
            compression,
            passes=backward_passes_per_step,
            predivide=gradient_predivide_factor,
            **settings,
        )

    def step(self, weights, gradients):
        names = list(weights)
        local = [contiguous(gradients[name]) for name in names]
        store = store_for(FRAMEWORK, self._options, local, names=names)
        store.reducer.replicas.replica = _Weights(weights)
        reduced, due = store.run(local)
        if due:
            self._update(weights, dict(zip(names, reduced, strict=True)))
