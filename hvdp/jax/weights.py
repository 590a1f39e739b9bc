"""Shows the check of the replicas the weights that a step was given."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax
import numpy as np

from hvdp.adapter import Broadcast, runtime
from hvdp.gradients import digest
from hvdp.gradients.functional import FunctionalStore
from hvdp.gradients.registry import JoinPart, registry
from hvdp.gradients.replicas import Replica
from hvdp.jax import device
from hvdp.jax.bridge import is_inexact
from hvdp.jax.compat import PyTree
from hvdp.jax.leaves import named_leaves

_WINDOW = 4096  # elements, which take about a microsecond to digest
_AFTER_JOIN = (
    "Some ranks sat out steps in join(), so their weights are old. Call `last = hvd.join()`, and "
    "then broadcast the weights and the optimizer's state with root_rank=last."
)


def floating_leaves(params: PyTree) -> dict[str, jax.Array]:
    return {
        f"params{name}": leaf
        for name, leaf in named_leaves(params)
        if isinstance(leaf, jax.Array | np.ndarray) and is_inexact(leaf)
    }


class Unshown(JoinPart):
    """What is known of weights that `update` is not given. A broadcast may change any of it."""

    def __init__(self) -> None:
        self._digests: dict[str, int] = {}
        self._broadcasts = -1

    def note(self, params: PyTree) -> None:
        leaves = floating_leaves(params).items()
        known = ((name, leaf) for name, leaf in leaves if not isinstance(leaf, jax.core.Tracer))
        self._digests = {f"{name} at init()": digest.of_array(leaf) for name, leaf in known}
        self._broadcasts = Broadcast.made

    def catch_up(self, root_rank: int) -> None:
        """Only the script can replace the weights, and until then the root's are not the rest's."""
        self._digests, self._broadcasts = {"params": runtime.rank() == root_rank}, Broadcast.made

    def digests(self) -> dict[str, int]:
        return self._digests if self._broadcasts == Broadcast.made else {}


class Weights(Replica):
    """It can read them only while a pass runs, since XLA reuses their memory after that."""

    def __init__(self, store: FunctionalStore, unshown: Unshown | None) -> None:
        self._reducer, self._unshown = weakref.proxy(store.reducer), unshown
        self._joins = registry().generation
        self._names: Sequence[str] = ()
        self._buffers: Sequence[object] = ()
        self._view: device.View = device.on_host

    @staticmethod
    def of(store: FunctionalStore, unshown: Unshown | None = None) -> Weights:
        check = store.reducer.replicas
        if not isinstance(check.replica, Weights):
            check.replica = Weights(store, unshown)
            store.reducer.joining = unshown or store.reducer.joining
        return check.replica

    @contextmanager
    def showing(
        self, names: Sequence[str], buffers: Sequence[object], view: device.View
    ) -> Iterator[None]:
        check, joins = self._reducer.replicas, registry().generation
        self._names, self._buffers, self._view = names, buffers, view
        if joins > self._joins:
            check.cause, check.spares_first_step = _AFTER_JOIN, False
        try:
            yield
        finally:
            self._buffers = ()

    def stepped(self) -> None:
        check, self._joins = self._reducer.replicas, registry().generation
        check.cause, check.spares_first_step = "", True

    def digests(self) -> dict[str, int]:
        if not self._buffers and self._unshown is not None:
            return self._unshown.digests()
        arrays = zip(self._names, self._view(self._buffers), strict=True)
        return {name: digest.of_array(np.asarray(array)) for name, array in arrays}

    def summary(self) -> object:
        """A part of one weight, in turns, so that a change to all of them is found at once."""
        if not self._buffers:
            return None
        turn, at = divmod(self._reducer.steps, len(self._buffers))
        (weight,) = self._view([self._buffers[at]])
        start = turn * _WINDOW % max(weight.size, 1)
        return digest.of_array(np.asarray(weight.ravel()[start : start + _WINDOW]))
