"""`hvdp report`: says where the time in a timeline went, in text and as a page."""

import argparse
import sys
from pathlib import Path

from hvdp.diagnostics import report_page, units
from hvdp.diagnostics.analysis import Analysis, advise, analyse
from hvdp.diagnostics.json_files import read_json
from hvdp.diagnostics.trace import Trace, main_group, parse_groups
from hvdp.log import printable

_MOST_ROWS = 40
_MOST_GROUPS = 8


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
        *_on_data(analysis),
    ]


def _on_data(analysis: Analysis) -> list[str]:
    if not analysis.trace.is_sampled:
        return [
            "Compute includes data loading, which the hvdp that wrote this could not tell apart."
        ]
    rank, (place, seconds) = max(enumerate(analysis.unknown), key=lambda each: each[1].seconds)
    lines = ["Loading inside a graph, as in Keras's fit() on TensorFlow, counts as compute."]
    if place and seconds > analysis.step_seconds / 10:
        lines.append(
            f"Of rank {rank}'s compute, {units.seconds(seconds)} is at {place}. hvdp cannot tell "
            "whether that line loads data, computes, or waits for a GPU or a compiled function."
        )
    return lines


def _on_groups(groups: list[Trace], chosen: Trace) -> list[str]:
    if len(groups) == 1:
        return []
    index = [group is chosen for group in groups].index(True)
    first = max(0, index - _MOST_GROUPS // 2)
    listed = [
        f"{number}: {len(group.hosts)} rank(s) for {units.seconds(group.seconds)}"
        for number, group in enumerate(groups[first : first + _MOST_GROUPS], first + 1)
    ]
    return [
        f"The job had {len(groups)} groups of ranks ({'; '.join(listed)}). This is group "
        f"{index + 1}; choose another with --group."
    ]


def _rank_rows(analysis: Analysis) -> list[list[str]]:
    rows = [
        [f"rank {rank} ({host})", *map(units.seconds, times)]
        for rank, (host, times) in enumerate(zip(analysis.trace.hosts, analysis.ranks, strict=True))
    ]
    titles = ["In one step", "compute", "exposed transfer", "waiting for ranks", "data"]
    return [row if analysis.trace.is_sampled else row[:-1] for row in (titles, *rows)]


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
    parser.add_argument(
        "--group", type=int, metavar="N", help="which group of ranks, if the job regrouped; from 1"
    )
    options = parser.parse_args(argv)
    page = options.html or Path(f"{options.timeline}.html")
    try:
        if page.resolve() == options.timeline.resolve():
            raise ValueError("The page would overwrite the timeline. Give --html another path.")
        groups = parse_groups(read_json(options.timeline), options.timeline)
        if options.group is not None and not 1 <= options.group <= len(groups):
            raise ValueError(f"--group must be from 1 to {len(groups)} for {options.timeline}.")
        analysis = analyse(groups[options.group - 1] if options.group else main_group(groups))
        findings = [*_on_groups(groups, analysis.trace), *_findings(analysis)]
        advice = advise(analysis)
        ranks, traffic = _rank_rows(analysis), _traffic_rows(analysis)
        parts = ("\n".join(findings), units.table(ranks), units.table(traffic), advice)
        print(*parts, sep="\n\n")
        title = printable(options.timeline.name)
        html = report_page.render(title, analysis, findings, advice, ranks, traffic)
        page.write_text(html, encoding="utf-8")
    except (ValueError, OSError) as error:
        print(printable(f"hvdp report: {error}"), file=sys.stderr)
        return 1
    print(f"\nWrote {printable(str(page))}")
    return 0
