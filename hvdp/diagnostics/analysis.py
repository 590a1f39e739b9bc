"""Where a job's time went, and the one change most likely to help."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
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

    place: str
    seconds: float  # in one step


class Traffic(NamedTuple):
    name: str
    calls: float
    """In one step."""
    nbytes: float
    """Of one call, before compression."""
    seconds: float
    """Of one call."""


class Analysis:
    """Its times are those of a mean step. If no optimizer stepped, the whole run counts as one."""

    def __init__(self, trace: Trace) -> None:
        if not (every := trace.collectives):
            raise ValueError(
                "The timeline holds no collective. Record a few steps on 2 or more ranks."
            )
        first = min(min([each.span.began, *each.ready.values()]) for each in every)
        end = math.nextafter(max(each.span.ended for each in every) + 1e-6, math.inf)
        steps = _steps(trace)
        spans = steps or [Span(first, end)]
        window, count = Span(spans[0].began, spans[-1].ended), len(spans)
        self.trace, self.steps, self.step_seconds = trace, len(steps), window.seconds / count
        self.typical = sorted(spans, key=lambda span: span.seconds)[count // 2]
        self.collectives = [c for c in every if window.began <= c.span.began < window.ended]
        moving, ranks = _merged((c.span for c in self.collectives), window), range(len(trace.hosts))
        self.transfer_seconds = _covered([window], moving) / count
        self.traffic = _traffic(self.collectives, count)
        self.ranks = [_rank_time(trace, rank, window, moving, count) for rank in ranks]
        self.loaders = [_hotspot(trace.loading[rank], window, count) for rank in ranks]
        self.unknown = [_hotspot(trace.scripting[rank], window, count) for rank in ranks]
        """For each rank, in the compute that was neither in the model nor in hvdp."""
        self.exposed = min(rank.transfer for rank in self.ranks)
        """The transfer that even the rank which waits least has to sit through."""
        self.overlapped = 1 - self.exposed / self.transfer_seconds if self.transfer_seconds else 0.0
        self.last_rank, self.its_share_of_lateness = _latest(self.collectives)
        blocked = [rank.transfer + rank.idle for rank in self.ranks]
        self.least_blocked, its = min(blocked), blocked.pop(self.last_rank)
        self.lost_to_last_rank = max(0.0, float(np.median(blocked or [its])) - its)
        """What the others are blocked for, beyond what it is."""

    @property
    def bandwidth(self) -> float | None:
        """Bytes per second from each rank, in the uncompressed all-reduces."""
        dense = [c for c in self.collectives if c.kind == "ALLREDUCE" and c.compression == "none"]
        sent = sum(2 * (c.ranks - 1) / c.ranks * c.nbytes for c in dense)
        busy = _merged((c.span for c in dense), Span(-np.inf, np.inf))  # buckets may share a link
        seconds = sum(span.seconds for span in busy)
        return sent / seconds if sent and seconds else None


def _covered(spans: Iterable[Span], by: Sequence[Span]) -> float:
    """The seconds of `spans` that lie inside `by`, which is sorted and has no overlaps."""
    if not by:
        return 0.0
    edges = np.ravel(by)
    so_far = np.repeat(np.cumsum([0, *(span.seconds for span in by)]), 2)[1:-1]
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
            sum(call.span.seconds for call in calls) / len(calls),
        )
        for name, calls in by_name.items()
    ]


def _latest(collectives: Iterable[RecordedCollective]) -> tuple[int, float]:
    """The rank with the largest share of the time by which the last to arrive was late."""
    late: dict[int, float] = defaultdict(float)
    for each in collectives:
        order = sorted(each.ready, key=each.ready.__getitem__)
        if len(order) > 1:
            late[order[-1]] += each.ready[order[-1]] - each.ready[order[0]]
    rank = max(late, key=late.__getitem__) if any(late.values()) else 0
    return rank, late[rank] and late[rank] / sum(late.values())


def _hotspot(activities: Iterable[Activity], window: Span, steps: int) -> Hotspot:
    seconds: dict[str, float] = defaultdict(float)
    for place, (began, ended) in activities:
        seconds[place] += max(0, min(ended, window.ended) - max(began, window.began)) / steps
    return Hotspot(*max(seconds.items(), key=lambda item: item[1], default=("", 0.0)))


def _rank_time(trace: Trace, rank: int, window: Span, moving: list[Span], steps: int) -> RankTime:
    waits = _merged(trace.waits[rank], window)
    blocked, transfer = _covered([window], waits), _covered(waits, moving)
    loading = _merged((each.span for each in trace.loading[rank]), window)
    # A sample stands for the time since the one before, in which the rank may have waited.
    data = max(0, _covered([window], loading) - _covered(loading, waits))
    parts = max(0, window.seconds - blocked - data), transfer, max(0, blocked - transfer), data
    return RankTime(*(part / steps for part in parts))


def advise(analysis: Analysis) -> str:
    """Names the largest loss, if there is one worth mending."""
    step, last, ranks = analysis.step_seconds, analysis.last_rank, analysis.ranks
    uneven = analysis.lost_to_last_rank
    worth = max(analysis.least_blocked, _WORTH_MENDING * step)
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
    waiting, uneven = analysis.least_blocked, analysis.lost_to_last_rank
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
    if {each.compression for each in analysis.collectives} - {"none", "float16", "bfloat16"}:
        return f"Use {more}: the gradients are compressed already, and still take {cost}."
    speed = f" at {units.rate(analysis.bandwidth)}" if analysis.bandwidth else ""
    return (
        f"Send less: the link between hosts is the limit, and takes {cost}{speed}. Try "
        "compression=hvd.Compression.powersgd() or .fp16; `hvdp plan` predicts each from this file."
    )
