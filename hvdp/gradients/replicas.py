"""Finds weights that differ between ranks, which no collective would ever complain about."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from time import monotonic, perf_counter

import numpy as np

from hvdp.core import runtime
from hvdp.core.arrays import Array
from hvdp.core.communicator import Communicator
from hvdp.core.mismatch import who_sent
from hvdp.core.process_sets import ProcessSet
from hvdp.core.request import ByRank
from hvdp.environ import switch
from hvdp.errors import MismatchError, PeerError
from hvdp.gradients import digest
from hvdp.gradients.digest import sides
from hvdp.gradients.protocol import STEP, Report
from hvdp.gradients.registry import Registry, registry
from hvdp.log import notice

_TIME_BETWEEN = 500
"""Training goes on for so many times as long as the last comparison took, before the next."""
_MOST_NAMED = 20
_BROADCAST = (
    "Broadcast the weights from one rank at the start and after loading a checkpoint: "
    "broadcast_parameters, broadcast_variables or BroadcastGlobalVariablesCallback."
)
_USUAL_CAUSES = (
    "Something changes them on each rank's own data or random numbers: a forward pass (as with an "
    "embedding's max_norm), a gradient changed after it was reduced, an update outside a wrapped "
    "optimizer, optimizer state that differs, or a checkpoint loaded on one rank and not broadcast."
)


def compare(named: Iterable[tuple[str, Array]], process_set: ProcessSet) -> None:
    """Raises `MismatchError` on all members unless their arrays are the same, bit for bit."""
    comm = runtime.communicator(process_set)
    mine = [(name, (a.dtype.name, a.shape, digest.of_array(a))) for name, a in named]
    if not mine:
        raise ValueError("check_replicas found no weights. Build the model first.")
    if not sides(comm.gather("check_replicas", digest.of_value([each for _, each in mine]))):
        return
    everyone = comm.gather("check_replicas.details", tuple(mine))
    if sides(counts := {rank: len(each) for rank, each in everyone.items()}):
        raise MismatchError(f"The replicas have different numbers of weights: {who_sent(counts)}.")
    lines = [
        f"  {name!r} differs between {ranks}"
        for at, (name, _) in enumerate(next(iter(everyone.values())))
        if (ranks := sides({rank: each[at][1] for rank, each in everyone.items()}))
    ]
    head = f"The replicas differ in {len(lines)} of {len(mine)} weights:"
    more = [f"  and {len(lines) - _MOST_NAMED} more"] if len(lines) > _MOST_NAMED else []
    raise MismatchError("\n".join([head, *lines[:_MOST_NAMED], *more, _BROADCAST]))


class Replica:
    """What an adapter shows of this rank's model. This one shows nothing."""

    is_read_after_step = False
    """Whether it can be read only as a step ends, where the adapter calls `compare_now`."""
    is_summary_whole = False
    """Whether `summary` covers all that can change, so that one further comparison is enough."""

    def digests(self) -> dict[str, int]:
        """Of whole tensors, by name. What some rank leaves out is not compared."""
        return {}

    def options(self) -> dict[str, Hashable]:
        """The optimizer's settings, such as its learning rate."""
        return {}

    def summary(self) -> object:
        """Plain values that are quick to find. If ranks differ in them, all is compared at once."""
        return None

    def progress(self) -> Hashable:
        """Before the first step, how far the optimizer had come when a checkpoint was saved."""
        return None

    def stepped(self) -> None:
        """The optimizer has stepped."""

    def last_digests(self) -> dict[str, int]:
        """`digests`, if the weights are certain to be those that the last step has left."""
        return {}


class ReplicaCheck:
    """Compares whole tensors: before the second step, from time to time, and when the ranks leave.

    The first step is spared, since Horovod's recipe is to broadcast just after it.
    """

    def __init__(self) -> None:
        self.replica = Replica()
        self.cause = ""
        """What the loop has done that is likely to be the cause, if the replicas part."""
        self._comm: Communicator | None = None

    def restart(self, comm: Communicator | None, name: str, known: Registry) -> None:
        """Forget what was seen, since the ranks are no longer the same ones."""
        self._comm, self._name, self._known, self._steps = comm, name, known, 0
        self._key = f"replicas/{comm and comm.set_id}/{name}/{known.generation}"
        self._due, self._were_equal, self._is_known_to_differ = 0.0, False, False

    def report(self, steps: int) -> tuple[int, bool]:
        """The `weights` and `compares` of a rank that is about to step."""
        if not steps:
            return digest.of_value(self.replica.progress()), False
        is_shown = type(self.replica) is not Replica and not self.replica.is_read_after_step
        if self._known.broadcast_to_come or not is_shown:
            return 0, False
        is_covered = self._were_equal and self.replica.is_summary_whole
        return digest.of_value(self.replica.summary()), not is_covered and monotonic() >= self._due

    def judge(self, reports: ByRank[Report], steps: int) -> None:
        """All ranks call after each round."""
        distinct = reports.distinct
        differ = any(each.weights != distinct[0].weights for each in distinct)
        if any(each.at != STEP for each in distinct):
            if any(each.compares for each in distinct if each.at != STEP):
                self._compare()
        elif differ and not steps:
            self._fail(
                "The optimizers do not start from the same step on "
                f"{sides({rank: each.weights for rank, each in reports.items()})}, so the first "
                "step would mix in gradients of weights that were never restored. Load the "
                "checkpoint on every rank, or broadcast the weights and the optimizer's state "
                "before the first step."
            )
        elif differ or any(each.compares for each in distinct):
            self._compare()

    def compare_now(self, summary: int) -> None:
        """All ranks that have stepped call, each with a digest of all its replica's `digests`."""
        if self._comm is None or self._known.broadcast_to_come:
            return
        if not self._were_equal or sides(self._comm.gather(f"{self._name}.stepped", summary)):
            self._compare()

    def _compare(self) -> None:
        if self._is_known_to_differ and switch("HVDP_ALLOW_DIVERGENCE"):
            return
        comm, began = self._comm, perf_counter()
        assert comm is not None
        mine = self.replica.options(), self.replica.digests()
        wait = (perf_counter() - began) * _TIME_BETWEEN * max(len(self._known.members), 1)
        self._due = monotonic() + max(wait, 1.0)
        if sides(comm.gather(f"{self._name}.replicas", digest.of_value(mine))):
            everyone = comm.gather(f"{self._name}.weights", (*mine, self.cause))
            self.cause = max(each[2] for each in everyone.values())
            for name, values in _differing({rank: each[0] for rank, each in everyone.items()}):
                return self._fail(
                    f"The ranks' optimizers differ in the option {name}: {who_sent(values)}. Set "
                    "options, and step or restore schedulers, alike on all ranks."
                )
            if text := describe({rank: each[1] for rank, each in everyone.items()}):
                return self._fail(self._explained(text))
        self._were_equal, self._is_known_to_differ = True, False

    def _explained(self, difference: str) -> str:
        if self._were_equal or self.cause:
            return f"The replicas have diverged: {difference}. {self.cause or _USUAL_CAUSES}"
        return (
            f"The ranks are training different models: {difference}. {_BROADCAST} If the script "
            f"does so, they parted in the first step. {_USUAL_CAUSES}"
        )

    def _fail(self, text: str) -> None:
        self._is_known_to_differ = True
        if not switch("HVDP_ALLOW_DIVERGENCE"):
            self._due = 0.0
            raise MismatchError(f"{text} If that is intended, set HVDP_ALLOW_DIVERGENCE=1.")
        self._due = float("inf")
        if self._comm is not None and self._comm.rank == 0:
            notice(text)

    def stepped(self, steps: int) -> None:
        if self._comm is not None:
            self._steps = steps
            self.replica.stepped()
            self._known.last_checks[id(self)] = self

    def finish(self) -> None:
        """Keep the digests of what the last step has left, for `compare_last_steps`."""
        steps, self._steps = getattr(self, "_steps", 0), 0
        if not steps or self._comm is None or self._is_known_to_differ or self._comm.forked:
            return
        if not switch("HVDP_ALLOW_DIVERGENCE") and (digests := self.replica.last_digests()):
            self._known.last_digests[f"{self._key}/{steps}"] = digests, self._explained("{}")

    def __del__(self) -> None:
        """A script may drop its model, as on returning from `main()`, long before it ends."""
        if runtime.current():
            self.finish()


def _differing(
    everyone: Mapping[int, Mapping[str, Hashable]],
) -> Iterable[tuple[str, dict[int, Hashable]]]:
    for name in next(iter(everyone.values())):
        values = {rank: each[name] for rank, each in everyone.items() if name in each}
        if len(values) == len(everyone) and sides(values):
            yield name, values


def describe(everyone: Mapping[int, Mapping[str, int]]) -> str:
    """Which tensors differ between which ranks, if any do."""
    if not (found := dict(_differing(everyone))):
        return ""
    more = f" and {len(found) - 3} more" if len(found) > 3 else ""
    ranks = sides({rank: tuple(each[rank] for each in found.values()) for rank in everyone})
    verb = "differs" if len(found) == 1 else "differ"
    return f"{', '.join(map(repr, list(found)[:3]))}{more} {verb} between {ranks}"


def compare_last_steps() -> None:
    """Ranks leave at different times, so each compares with what the first has left behind."""
    engine = runtime.engine()
    known, job = registry(engine), engine.job
    if engine.failure is not None:
        return
    for check in list(known.last_checks.values()):
        check.finish()
    while known.last_digests:
        key, (digests, text) = known.last_digests.popitem()
        # The names tell the tensors apart, and would take many times the room.
        mine = [job.rank, *(n for pair in digests.items() for n in (_number(pair[0]), pair[1]))]
        with suppress(PeerError):
            first, *rest = np.frombuffer(job.put_first(key, np.array(mine, "u8").tobytes()), "u8")
            by_name = dict(zip(rest[::2], rest[1::2], strict=True))
            theirs = {name: int(by_name.get(_number(name), own)) for name, own in digests.items()}
            if difference := describe({int(first): theirs, job.rank: digests}):
                raise MismatchError(
                    f"{text.replace('{}', difference + ' after the last step', 1)} If that is "
                    "intended, set HVDP_ALLOW_DIVERGENCE=1."
                )


def _number(name: str) -> int:
    return digest.of_bytes(name.encode())


runtime.before_shutdown(compare_last_steps)
