"""Where a job's time went, and the one change most likely to help."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hvdp.diagnostics import units
from hvdp.diagnostics.trace import Activity, RecordedCollective, Span, Trace

_WORTH_MENDING = 0.1  # of a step
_MANY_CALLS = 10
_SMALL_BYTES = 256 << 10
_LOADING = "Load ahead in more workers (num_workers, prefetch), or do less for each sample."


class RankTime(NamedTuple):
    """Seconds in one step."""

    compute: float
    transfer: float
    """Blocked while data moved."""
    idle: float
    """Blocked while some rank had not arrived."""
    data: float
    """In a data loader, whether that waited or worked."""


class Hotspot(NamedTuple):
    """The line of a script at which a rank spends most of some time."""

    place: str = ""
    seconds: float = 0.0
    """In one step."""


class Traffic(NamedTuple):
    name: str
    calls: float
    """In one step."""
    nbytes: float
    """Of one call, before compression."""
    seconds: float
    """Of one call."""


@dataclass
class Analysis:
    trace: Trace
    steps: int
    """0 if no optimizer stepped; then the whole run counts as one step."""
    step_seconds: float
    typical: Span
    collectives: list[RecordedCollective]
    ranks: list[RankTime]
    transfer_seconds: float
    traffic: list[Traffic]
    lateness: dict[int, float]
    """Each rank's share of the time by which the last to arrive was late."""
    loaders: list[Hotspot]
    """For each rank, in its time for data."""
    unknown: list[Hotspot]
    """For each rank, in the compute that was neither in the model nor in hvdp."""

    @property
    def exposed(self) -> float:
        """The transfer that even the rank which waits least has to sit through."""
        return min(rank.transfer for rank in self.ranks)

    @property
    def overlapped(self) -> float:
        return 1 - self.exposed / self.transfer_seconds if self.transfer_seconds else 0.0

    @property
    def last_rank(self) -> int:
        return max(self.lateness, key=self.lateness.__getitem__, default=0)

    @property
    def lost_to_last_rank(self) -> float:
        """What the others are blocked for in a step, beyond what it is."""
        blocked = [rank.transfer + rank.idle for rank in self.ranks]
        its = blocked.pop(self.last_rank)
        return max(0.0, float(np.median(blocked)) - its) if blocked else 0.0

    @property
    def bandwidth(self) -> float | None:
        """Bytes per second from each rank, in the uncompressed all-reduces."""
        dense = [c for c in self.collectives if c.kind == "ALLREDUCE" and c.compression == "none"]
        sent = sum(2 * (c.ranks - 1) / c.ranks * c.nbytes for c in dense)
        busy = _merged((c.span for c in dense), Span(-np.inf, np.inf))  # buckets may share a link
        seconds = sum(span.ended - span.began for span in busy)
        return sent / seconds if sent and seconds else None


def _covered(spans: Iterable[Span], by: Sequence[Span]) -> float:
    """The seconds of `spans` that lie inside `by`, which is sorted and has no overlaps."""
    if not by:
        return 0.0
    edges = np.ravel(by)
    so_far = np.repeat(np.cumsum([0, *(span.ended - span.began for span in by)]), 2)[1:-1]
    times = np.interp(np.reshape(list(spans), (-1, 2)), edges, so_far)
    return float((times[:, 1] - times[:, 0]).sum())


def _merged(spans: Iterable[Span], window: Span) -> list[Span]:
    merged: list[Span] = []
    for began, ended in sorted(spans):
        began, ended = max(began, window.began), min(ended, window.ended)
        if merged and began <= merged[-1].ended:
            merged[-1] = Span(merged[-1].began, max(ended, merged[-1].ended))
        elif began < ended:
            merged.append(Span(began, ended))
    return merged


def _steps(trace: Trace) -> list[Span]:
    """The first step is left out, and so is the last, whose records may not have reached rank 0."""
    marks = max(trace.steps.values(), key=len, default=[])
    marks = sorted(set(marks))
    marks = marks[:-1] if len(marks) > 2 else marks
    return [Span(*pair) for pair in pairwise(marks)]


def _traffic(collectives: Sequence[RecordedCollective], steps: int) -> list[Traffic]:
    by_name = defaultdict(list)
    with_data = {each.name for each in collectives if each.nbytes}
    for each in collectives:
        # An optimizer's report in step() has the name of the one that its gradients travel with.
        suffix = " (report)" if each.name in with_data and not each.nbytes else ""
        by_name[re.sub(r"\.noname\.\d+", ".noname", each.name) + suffix].append(each)
    return [
        Traffic(
            name,
            len(calls) / steps,
            sum(call.nbytes for call in calls) / len(calls),
            sum(call.span.ended - call.span.began for call in calls) / len(calls),
        )
        for name, calls in by_name.items()
    ]


def _lateness(collectives: Iterable[RecordedCollective]) -> dict[int, float]:
    late: dict[int, float] = defaultdict(float)
    for each in collectives:
        order = sorted(each.ready, key=each.ready.__getitem__)
        if len(order) > 1:
            late[order[-1]] += each.ready[order[-1]] - each.ready[order[0]]
    total = sum(late.values())
    return {rank: seconds / total for rank, seconds in late.items() if total}


def _hotspot(activities: Iterable[Activity], window: Span, steps: int) -> Hotspot:
    seconds: dict[str, float] = defaultdict(float)
    for _, place, (began, ended) in activities:
        seconds[place] += max(0, min(ended, window.ended) - max(began, window.began)) / steps
    return Hotspot(*max(seconds.items(), key=lambda item: item[1], default=("", 0.0)))


def analyse(trace: Trace) -> Analysis:
    if not trace.collectives:
        raise ValueError("The timeline holds no collective. Record a few steps on 2 or more ranks.")
    steps = _steps(trace)
    first = min(min([c.span.began, *c.ready.values()]) for c in trace.collectives)
    last = max(c.span.ended for c in trace.collectives)
    spans = steps or [Span(first, math.nextafter(last + 1e-6, math.inf))]
    window, count = Span(spans[0].began, spans[-1].ended), len(spans)
    collectives = [c for c in trace.collectives if window.began <= c.span.began < window.ended]
    moving = _merged((c.span for c in collectives), window)
    ranks, loaders, unknown = [], [], []
    for rank in range(len(trace.hosts)):
        waits = _merged(trace.waits[rank], window)
        blocked, transfer = _covered([window], waits), _covered(waits, moving)
        activities = trace.activities[rank]
        loading = _merged((each.span for each in activities if each.is_data), window)
        # A sample stands for the time since the one before, in which the rank may have waited.
        data = max(0, _covered([window], loading) - _covered(loading, waits))
        compute = max(0, window.ended - window.began - blocked - data)
        seconds = (compute, transfer, max(0, blocked - transfer), data)
        ranks.append(RankTime(*(part / count for part in seconds)))
        loaders.append(_hotspot((each for each in activities if each.is_data), window, count))
        unknown.append(_hotspot((each for each in activities if not each.is_data), window, count))
    return Analysis(
        trace,
        len(steps),
        (window.ended - window.began) / count,
        sorted(spans, key=lambda span: span.ended - span.began)[count // 2],
        collectives,
        ranks,
        _covered([window], moving) / count,
        _traffic(collectives, count),
        _lateness(collectives),
        loaders,
        unknown,
    )


def advise(analysis: Analysis) -> str:
    """Names the largest loss, if there is one worth mending."""
    step, last, ranks = analysis.step_seconds, analysis.last_rank, analysis.ranks
    waiting = min(rank.transfer + rank.idle for rank in ranks)
    uneven = analysis.lost_to_last_rank
    worth = max(waiting, _WORTH_MENDING * step)
    # What every rank spends on data shows as nobody's lateness.
    usual = float(np.median([r.data for r in ranks if r is not ranks[last]] or [ranks[last].data]))
    if usual >= max(worth, uneven):
        place = analysis.loaders[max(range(len(ranks)), key=lambda rank: ranks[rank].data)].place
        return (
            f"Speed up the data loading: the ranks spend {units.seconds(usual)} "
            f"({usual / step:.0%} of a step) on it{_at(place)}. {_LOADING}"
        )
    if uneven >= worth and ranks[last].data - usual > uneven / 2:
        return (
            f"Speed up the data loading of rank {last} on {analysis.trace.hosts[last]}: it takes "
            f"{units.seconds(ranks[last].data)} of each step{_at(analysis.loaders[last].place)}, "
            "and the others wait. Look at that rank's storage, its share of the data and its "
            "loader's workers."
        )
    unknown = min(analysis.unknown, key=lambda hotspot: hotspot.seconds)
    if unknown.place and unknown.seconds > max(worth, uneven, step / 3):
        return (
            f"Look at {unknown.place}, which takes {unknown.seconds / step:.0%} of a step. If it "
            f"loads data: {_LOADING} If it runs the model: {_advise_on_communication(analysis)}"
        )
    return _advise_on_communication(analysis)


def _at(place: str) -> str:
    return place and f", mostly at {place}"


def _advise_on_communication(analysis: Analysis) -> str:
    trace, step, last = analysis.trace, analysis.step_seconds, analysis.last_rank
    small = sum(each.calls for each in analysis.traffic if each.nbytes < _SMALL_BYTES)
    waiting = min(rank.transfer + rank.idle for rank in analysis.ranks)
    uneven = analysis.lost_to_last_rank
    if max(waiting, uneven) < _WORTH_MENDING * step:
        return (
            "Communication costs little. What is left is compute; with PyTorch, "
            "shard_optimizer=True divides the optimizer's part among the ranks."
        )
    if uneven > waiting:
        return (
            f"Speed up rank {last} on {trace.hosts[last]}: the others wait {units.seconds(uneven)} "
            "for it in each step. Look for extra work there (logging, checkpoints, slower data "
            "loading), larger batches, or another process on its cores."
        )
    cost = f"{waiting / step:.0%} of a step"
    if analysis.exposed < waiting / 2 and small >= _MANY_CALLS:
        return (
            f"Combine small collectives: {small:.0f} of them take {cost}. Use grouped_allreduce, "
            "or start them all with allreduce_async before waiting for any."
        )
    if analysis.exposed < waiting / 2:
        return (
            f"Even out the work: the ranks take turns at being late, which costs {cost}. Give them "
            "batches of equal size or length in each step."
        )
    more = "more compute per step (a larger batch, or backward_passes_per_step)"
    if len(set(trace.hosts)) == 1:
        return f"Use {more}: copying gradients within the host takes {cost}."
    if any(
        each.compression not in ("none", "float16", "bfloat16") for each in analysis.collectives
    ):
        return f"Use {more}: the gradients are compressed already, and still take {cost}."
    speed = f" at {units.rate(analysis.bandwidth)}" if analysis.bandwidth else ""
    return (
        f"Send less: the link between hosts is the limit, and takes {cost}{speed}. Try "
        "compression=hvd.Compression.powersgd() or .fp16; `hvdp plan` predicts each from this file."
    )
