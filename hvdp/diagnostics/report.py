"""`hvdp report`: says where the time in a timeline went, in text and as a page."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from hvdp.diagnostics import report_page, units
from hvdp.diagnostics.analysis import Analysis, advise, analyse
from hvdp.diagnostics.trace import parse_trace, read_json

_MOST_ROWS = 40


def _findings(analysis: Analysis) -> list[str]:
    trace, step, last = analysis.trace, analysis.step_seconds, analysis.last_rank
    job = f"{len(trace.hosts)} ranks on {len(set(trace.hosts))} host(s), over {trace.transport}"
    length = (
        f"A step takes {units.seconds(step)} (the mean of {analysis.steps})."
        if analysis.steps
        else f"No steps were recorded, so the whole {units.seconds(step)} count as one."
    )
    return [
        f"{job}. {length}",
        f"Data moves for {units.seconds(analysis.transfer_seconds)} of it. "
        f"{analysis.overlapped:.0%} of that overlaps compute; {units.seconds(analysis.exposed)} "
        f"({analysis.exposed / step:.0%} of a step) is exposed.",
        f"The others wait most for rank {last} on {trace.hosts[last]}: it causes "
        f"{analysis.lateness.get(last, 0):.0%} of all lateness, and they are blocked "
        f"{units.seconds(analysis.lost_to_last_rank)} longer than it in each step.",
    ]


def _rank_rows(analysis: Analysis) -> list[list[str]]:
    rows = [
        [f"rank {rank} ({host})", *map(units.seconds, times)]
        for rank, (host, times) in enumerate(zip(analysis.trace.hosts, analysis.ranks, strict=True))
    ]
    return [["In one step", "compute", "exposed transfer", "waiting for ranks"], *rows]


def _traffic_rows(analysis: Analysis) -> list[list[str]]:
    costliest = sorted(analysis.traffic, key=lambda each: -each.calls * each.seconds)[:_MOST_ROWS]
    rows = [
        [
            each.name,
            f"{each.calls:.3g}",
            units.size(each.nbytes),
            units.seconds(each.seconds),
            units.rate(each.nbytes / each.seconds) if each.nbytes and each.seconds else "-",
        ]
        for each in analysis.traffic
        if each in costliest
    ]
    if hidden := len(analysis.traffic) - len(rows):
        rows.append([f"({hidden} that cost less)", "", "", "", ""])
    return [["Bucket or collective", "per step", "tensor bytes", "time", "bandwidth"], *rows]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="hvdp report", description=__doc__)
    parser.add_argument("timeline", type=Path, help="from horovodrun --timeline-filename")
    parser.add_argument("-o", "--html", type=Path, help="the page (default: TIMELINE.html)")
    options = parser.parse_args(argv)
    page = options.html or Path(f"{options.timeline}.html")
    try:
        if page.resolve() == options.timeline.resolve():
            raise ValueError("The page would overwrite the timeline. Give --html another path.")
        analysis = analyse(parse_trace(read_json(options.timeline), options.timeline))
        findings, advice = _findings(analysis), advise(analysis)
        ranks, traffic = _rank_rows(analysis), _traffic_rows(analysis)
        parts = ("\n".join(findings), units.table(ranks), units.table(traffic), advice)
        print(*parts, sep="\n\n")
        title = options.timeline.name
        html = report_page.render(title, analysis, findings, advice, ranks, traffic)
        page.write_text(html, encoding="utf-8")
    except (ValueError, OSError) as error:
        print(f"hvdp report: {error}", file=sys.stderr)
        return 1
    print(f"\nWrote {page}")
    return 0
