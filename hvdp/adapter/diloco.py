"""Local SGD and streaming DiLoCo (arXiv 2501.18512), over named weights of any framework.

Ranks step alone. The *anchor* of a weight is its last shared value. Once in a round, each
fragment of the weights sends how far it has moved, and `delay` steps later it takes the outer step:

    d = mean over the ranks of (anchor - weight)
    momentum = outer_momentum * momentum + d
    anchor = anchor - outer_lr * (d + outer_momentum * momentum)
    weight = alpha * weight + (1 - alpha) * anchor

Running statistics are one more fragment, and take the plain mean. No array is changed in place, so
a state needs no copies of them.
"""

from __future__ import annotations

import atexit
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hvdp.compression.catalogue import make_hook
from hvdp.compression.hooks import CastHook
from hvdp.compression.int8 import Int8Hook
from hvdp.control.rank import elastic_client, preemption
from hvdp.core import calls, runtime
from hvdp.core.arrays import Array, dtype_name
from hvdp.core.process_sets import ProcessSet
from hvdp.errors import PeerError
from hvdp.gradients import digest
from hvdp.gradients.arguments import require_positive
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.buffers import ArrayStore
from hvdp.gradients.hook import CommHook, GradBucket
from hvdp.gradients.protocol import RUNNING, STEP, Report
from hvdp.gradients.reducer import GradientReducer
from hvdp.gradients.registry import registry
from hvdp.gradients.replicas import Replica
from hvdp.gradients.round import Outcome, Round
from hvdp.log import fatal, notice
from hvdp.transport.base import SoloTransport
from hvdp.transport.reduction import DType, Reduction, is_integral

VERSION = 1
Arrays = dict[str, Array]
State = dict[str, Any]

_in_mid_round: dict[object, bool] = {}
"""For each loop whose ranks have drifted apart, whether its state was taken."""
os.register_at_fork(after_in_child=_in_mid_round.clear)


@atexit.register
def _refuse_to_end_in_mid_round() -> None:
    if _in_mid_round and not hasattr(sys, "last_value") and not preemption.is_asked():
        (notice if all(_in_mid_round.values()) else fatal)(
            "The script has ended in the middle of a round of DiLoCo, so the shared model lacks "
            "the last steps. Call optimizer.synchronize() on every rank before saving the final "
            "model."
        )


def _place() -> str:
    return f"rank {runtime.rank()} of {runtime.size()}"


def _wide(array: Array) -> Array:
    """A copy that is exact enough for differences and means."""
    kind = array.dtype
    return array.astype("f8" if is_integral(kind) else "f4" if kind.itemsize < 4 else kind, "C")


def _narrow(array: Array, dtype: DType) -> Array:
    return np.asarray(np.rint(array) if is_integral(dtype) else array, dtype)


def _specs(arrays: Arrays) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(dtype_name(a.dtype), a.shape, name) for name, a in arrays.items())


def _mean(everyone: Sequence[Arrays]) -> Arrays:
    """Values on which the ranks agree stay exact, be they infinities or large integers."""
    return {
        name: first
        if all(np.array_equal(each[name], first) for each in everyone)
        else _narrow(np.mean([_wide(each[name]) for each in everyone], axis=0), first.dtype)
        for name, first in everyone[0].items()
    }


def _of_first_rank(mine: Arrays) -> Arrays:
    """A forward pass has moved each rank's statistics before its first step. All ranks call."""
    digests = {name: digest.of_array(value) for name, value in mine.items()}
    everyone = calls.gather(runtime.communicator(), "diloco", digests).values() if mine else ()
    differing = {n: mine[n] for n in mine if len({each.get(n) for each in everyone}) > 1}
    return mine | calls.broadcast_object(differing, 0, "diloco") if differing else mine


class _Fragment(Replica):
    """Weights that travel together. It shows their anchors to the check of the replicas."""

    is_summary_whole = True

    def __init__(self, label: str, offset: int, hook: CommHook, rule: dict[str, Hashable]) -> None:
        self.offset, self._rule = offset, rule
        self.reducer = GradientReducer(f"diloco.{label}", hook=hook)
        self.reducer.replicas.replica = self
        self.reducer.refuse_join("join() does not go with DiLoCo. Give all ranks as many steps.")
        self.anchors: Arrays = {}
        self.has_moved = False
        self.sent: Arrays = {}
        """The changes that are on their way. If the ranks regroup meanwhile, they go again."""
        self.sent_at = 0
        self.feedback: State = {}
        """The hook's state from before they left, since another thread has the hook now."""
        self.owed: Arrays = {}
        """What rounding has kept back of the changes, if the compressor keeps no residuals."""
        self._round: Round | None = None
        self._store = ArrayStore([])

    def digests(self) -> dict[str, int]:
        return {name: digest.of_array(anchor) for name, anchor in self.anchors.items()}

    summary = digests

    def options(self) -> dict[str, Hashable]:
        return self._rule

    def _report(self, at: int) -> Report:
        self.reducer.steps = self.sent_at  # so the replicas are compared in the first round too
        held = self._store.describe()
        report = self.reducer.report(at, lambda: self._store.gradients, is_local=True, **held)
        return report._replace(steps=self.sent_at - 1)

    def rounded(self, changes: Arrays) -> Arrays:
        """Error feedback for fp16, bf16 and int8: what they would round away goes next time."""
        hook, owed = self.reducer.hook, self.owed
        if not (isinstance(hook, CastHook | Int8Hook) and self.reducer.bind()):
            return changes
        fitting = {n: owed[n] for n in owed.keys() & changes if owed[n].shape == changes[n].shape}
        exact = {name: each + fitting.get(name, 0) for name, each in changes.items()}
        sent = {name: np.array(each, order="C") for name, each in exact.items()}
        flats = [each.reshape(-1) for each in sent.values()]
        hook.reduce(GradBucket(SoloTransport(), _specs(sent), flats, flats, Reduction(), ()))
        self.owed = {name: np.asarray(exact[name] - sent[name]) for name in sent}
        return sent

    def send(self, is_beside_training: bool) -> None:
        reducer, comm = self.reducer, self.reducer.bind()
        if comm is None:
            return
        if (specs := _specs(self.sent)) != reducer.plan.tensors:
            reducer.set_specs(specs)
        # Buffers that no rank changes, such as masks, then cost no traffic.
        self._store = ArrayStore([d if self._rule or d.any() else None for d in self.sent.values()])
        # An early round uses the senders' own connections, and so holds up no other collective.
        if is_early := is_beside_training and comm.transport.overlaps:
            reducer.plan = reducer.plan.following((1 << len(self.sent)) - 1, 0, ())
        self._round = reducer.round(self._store)
        self._round.open(self._report(RUNNING if is_early else STEP), None, is_beside_training)
        if is_early:  # voting now spares this rank from waiting for the others' next steps
            self._round.vote(self._report(STEP), once_sent=True)

    def receive(self) -> Arrays:
        """The mean of the ranks' changes."""
        means, comm = self.sent, self.reducer.bind()
        if comm is not None:
            if self._round is None or self._round.comm is not comm:
                self.send(False)
            outcome = self.wait()
            assert outcome is not None
            self.reducer.conclude(outcome)
            self.reducer.commit()
            results: dict[int, Any] = self._store.results(outcome)
            means = {name: results[at] for at, name in enumerate(self.sent) if at in results}
        self.sent, self.feedback, self._store = {}, {}, ArrayStore([])
        return means

    def wait(self) -> Outcome | None:
        opened, self._round = self._round, None
        return opened.wait() if opened else None


class OuterLoop:
    """An adapter says how to `find`, `read` and `write` weights, and surrounds each local step."""

    conversions: tuple[Callable[[Array], Any], Callable[[Any], Array]] = np.asarray, np.asarray
    """To the framework's tensors and back, for a user's own `compress` and `decompress`."""

    def __init__(
        self,
        sync_every: int = 100,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        compression: Any = None,
        fragments: int = 1,
        delay: int = 0,
        alpha: float = 0.0,
        dense_within_host: bool = False,
        **others: object,
    ) -> None:
        if others:
            raise ValueError(
                f"DiLoCo has no option {', '.join(others)}. Each rank steps all weights on its own "
                "gradients, so nothing can be sharded, and the options that say how gradients are "
                "reduced do not apply."
            )
        every, count = map(require_positive, ("sync_every", "fragments"), (sync_every, fragments))
        if count > every or delay not in range(every):
            raise ValueError(
                f"A round of sync_every={every} steps has room for at most {every} fragments and "
                f"a delay of 0 to {every - 1} steps, not for {count} and {delay!r}."
            )
        if not (0 < outer_lr < np.inf and 0 <= outer_momentum < 1 and 0 <= alpha < 1):
            raise ValueError(
                "outer_lr must be above 0, and outer_momentum and alpha from 0 to below 1, not "
                f"{outer_lr}, {outer_momentum} and {alpha}."
            )
        self._every, self._delay, self._alpha = every, int(delay), float(alpha)
        self._lr, self._momentum = float(outer_lr), float(outer_momentum)
        self._schedule = {"sync_every": every, "fragments": count, "delay": self._delay}
        rule = dict(self._schedule, outer_lr=self._lr, outer_momentum=self._momentum, alpha=alpha)
        hooks = [make_hook(compression, *self.conversions) for _ in range(count)]
        self._fragments = [
            _Fragment(str(at), (at + 1) * every // count % every, hook, {**rule})
            for at, hook in enumerate(hooks)
        ]
        self._statistics = _Fragment("statistics", 0, CommHook(), {})
        self._fragments.append(self._statistics)
        self._momenta: Arrays = {}
        self._steps, self._key = 0, object()
        self._place = ""
        """Whose weights these are. An elastic job may have renumbered the ranks since."""
        self._bound: object = None
        self.is_in_mid_round = False
        self.host = _ranks_of_this_host() if dense_within_host else None
        """The ranks that average their gradients at every step."""

    def find(self) -> tuple[list[str], list[str]]:
        """The names of the trained weights, and of the running statistics."""
        raise NotImplementedError

    def read(self, name: str) -> Array:
        raise NotImplementedError

    def shape(self, name: str) -> tuple[int, ...]:
        return self.read(name).shape

    def write(self, name: str, value: Array) -> None:
        """The value may have a wider type than the weight, and must be copied."""
        raise NotImplementedError

    @property
    def anchors(self) -> Mapping[str, Array]:
        return ChainMap(*(fragment.anchors for fragment in self._fragments))

    def before_step(self) -> None:
        if self._bound is not (world := runtime.communicator()):
            for fragment in self._fragments:
                fragment.reducer.bind()  # in one order on all ranks, which gives the names
            self._bound, self._place = world, _place()
        if not self.is_in_mid_round:
            self._take_anchors()

    def _take_anchors(self) -> None:
        """The script may have loaded, broadcast or unfrozen weights since the ranks last met."""
        (weights, statistics), old = self.find(), self.anchors
        values = {name: self.read(name) for name in weights}
        *fragments, _ = self._fragments
        sizes = dict.fromkeys(fragments, 0)
        for fragment in fragments:
            fragment.anchors = {}
        # Each weight, from the largest down, goes to the fragment that has the fewest values.
        for name in sorted(weights, key=lambda name: -values[name].size):
            value, fragment = values[name], min(sizes, key=sizes.__getitem__)
            # An anchor that is kept has the digits that a weight of 16 bits has lost.
            is_kept = name in old and np.array_equal(old[name].astype(value.dtype), value)
            fragment.anchors[name] = old[name] if is_kept else _wide(value)
            sizes[fragment] += value.size
            if name in self._momenta and self._momenta[name].shape != value.shape:
                del self._momenta[name]
        self._statistics.anchors = _of_first_rank({n: self.read(n).copy() for n in statistics})

    def after_step(self) -> None:
        """Also for a step that was skipped, so that the ranks keep in time."""
        self._steps += 1
        registry().steps_taken[self._key] += 1
        for fragment in self._fragments:
            fragment.has_moved = bool(fragment.anchors)
            if fragment.anchors and self._steps % self._every == fragment.offset:
                self._send(fragment, self._delay > 0)
        for fragment in self._fragments:
            if fragment.sent and self._steps == fragment.sent_at + self._delay:
                self._step(fragment, self._alpha)
        self._note_progress(is_saved=False)

    def synchronize(self) -> None:
        """End the round now, and leave all ranks with one model. All ranks call."""
        for fragment in self._fragments:
            if fragment.has_moved:
                if not fragment.sent:
                    self._send(fragment, False)
                self._step(fragment, 0.0)
        self._steps = 0
        self._note_progress(is_saved=False)

    def _note_progress(self, is_saved: bool) -> None:
        self.is_in_mid_round = any(fragment.has_moved for fragment in self._fragments)
        if self.is_in_mid_round:
            _in_mid_round[self._key] = is_saved
        else:
            _in_mid_round.pop(self._key, None)

    def _start(self, fragment: _Fragment, name: str) -> Array:
        """What a change is measured from. A running minimum or maximum begins at infinity."""
        anchor = fragment.anchors[name]
        is_weight = fragment is not self._statistics
        return anchor if is_weight else np.nan_to_num(_wide(anchor), posinf=0, neginf=0)

    @np.errstate(all="ignore")
    def _send(self, fragment: _Fragment, is_beside_training: bool) -> None:
        sent = {}
        for name, anchor in fragment.anchors.items():
            if (value := self.read(name)).shape != anchor.shape:
                raise ValueError(
                    f"{name!r} has changed its shape from {anchor.shape} to {value.shape} within a "
                    "round of DiLoCo. Call optimizer.synchronize() before changing it."
                )
            is_constant = fragment is self._statistics and np.array_equal(value, anchor)
            start = self._start(fragment, name)
            sent[name] = np.asarray(start - (start if is_constant else _wide(value)))
        fragment.sent, fragment.sent_at = fragment.rounded(sent), self._steps
        fragment.feedback = fragment.reducer.hook.state_dict() if is_beside_training else {}
        fragment.send(is_beside_training)

    @np.errstate(all="ignore")
    def _step(self, fragment: _Fragment, alpha: float) -> None:
        means, anchors = fragment.receive(), fragment.anchors
        for name, change in means.items():
            if fragment is not self._statistics:
                momentum = self._momentum * self._momenta.get(name, 0) + change
                if self._momentum:
                    self._momenta[name] = np.asarray(momentum)
                change = self._lr * (change + self._momentum * momentum)
            elif not change.any():
                continue
            anchors[name] = _narrow(self._start(fragment, name) - change, anchors[name].dtype)
        fragment.has_moved = alpha > 0 and fragment is not self._statistics
        for name, anchor in anchors.items():
            if fragment.has_moved:
                anchor = np.asarray(alpha * _wide(self.read(name)) + (1 - alpha) * anchor)
            self.write(name, anchor)

    def state_dict(self) -> State:
        """This rank's, with its own weights if it is in mid-round. It involves no other rank."""
        self._note_progress(is_saved=True)
        state: State = {"version": VERSION, "steps": self._steps, "schedule": self._schedule}
        drifted = self.anchors if self.is_in_mid_round else ()
        state["local"] = {name: self.read(name).copy() for name in drifted}
        state["momenta"], state["place"] = dict(self._momenta), self._place if drifted else ""
        state["fragments"] = {
            at: {
                "anchors": dict(each.anchors),
                "has_moved": each.has_moved,
                "sent": each.sent,
                "owed": each.owed,
                "sent_at": each.sent_at,
                "feedback": each.feedback or each.reducer.hook.state_dict(),
            }
            for at, each in enumerate(self._fragments)
        }
        return state

    def load_state_dict(self, state: State) -> None:
        """An empty state starts afresh."""
        if state:
            self._require_fit(state)
        parts = state["fragments"] if state.get("schedule") == self._schedule else {}
        for at, each in enumerate(self._fragments):
            with suppress(PeerError):
                each.wait()  # for what is on its way, which is dropped
            part = parts.get(at, {})
            each.anchors, each.sent = dict(part.get("anchors", {})), part.get("sent", {})
            each.has_moved, each.sent_at = part.get("has_moved", False), part.get("sent_at", 0)
            each.feedback, each.owed = {}, part.get("owed", {})
            each.reducer.hook.load_state_dict(part.get("feedback", {}))
        self._steps, self._momenta = state["steps"] if parts else 0, dict(state.get("momenta", {}))
        self._place, self._bound = state.get("place", ""), None
        self._note_progress(is_saved=True)
        for name, value in state.get("local", {}).items():
            self.write(name, value)

    def _require_fit(self, state: State) -> None:
        if state.get("version") != VERSION:
            raise ValueError("The state of DiLoCo was saved by a newer hvdp. Upgrade to load it.")
        if state["local"]:
            if state["place"] not in (_place(), self._place) and not registry().is_resuming:
                raise ValueError(
                    f"The state of DiLoCo was saved in mid-round by {state['place']}, and lacks "
                    f"the steps of {_place()}. Use hvd.save and hvd.load, which keep every rank's "
                    "state, or call optimizer.synchronize() before saving."
                )
            mine: State = {name: self.shape(name) for names in self.find() for name in names}
            theirs = {name: value.shape for name, value in state["local"].items()}
            if differing := (mine | self._schedule).items() ^ (theirs | state["schedule"]).items():
                raise ValueError(
                    "The state of DiLoCo was saved in mid-round, and this job differs from that "
                    f"one in {min(differing, key=str)[0]!r}. Resume with the same settings and "
                    "trained weights, call optimizer.synchronize(), and save again."
                )

    def load_state_dicts(self, states: Sequence[State]) -> None:
        """For another number of ranks. All go on from the old ranks' mean, so no work is lost."""
        merged = {**states[runtime.rank() % len(states)], "fragments": {}, "place": _place()}
        merged["local"] = _mean([each["local"] for each in states])
        for at, first in states[0]["fragments"].items():
            parts = [each["fragments"][at] for each in states]
            part = merged["fragments"][at] = dict(first)
            part |= {key: _mean([each[key] for each in parts]) for key in ("sent", "owed")}
            if first["feedback"]:
                ranks = {rank: r for p in parts for rank, r in p["feedback"]["ranks"].items()}
                # What a dead rank owed is lost with it, and the others' residuals are the whole.
                ranks = dict(enumerate(ranks[rank] for rank in sorted(ranks)))
                part["feedback"] = {**first["feedback"], "ranks": ranks, "size": len(ranks)}
        self.load_state_dict(merged)


def _ranks_of_this_host() -> ProcessSet:
    if elastic_client.current():
        raise ValueError(
            "dense_within_host does not go with an elastic job, in which a host's ranks change."
        )
    engine = runtime.engine()
    job = engine.job
    ranks = [rank for rank, host in enumerate(job.hosts) if host == job.hosts[job.rank]]
    found = ProcessSet(ranks)
    found._register(engine.communicator_among(ranks).set_id, ranks, job.rank)
    return found
