"""`hvdp report`: says where the time in a timeline went, in text and as a page."""

import argparse
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from hvdp.diagnostics import units
from hvdp.diagnostics.analysis import Analysis, advise
from hvdp.diagnostics.json_files import read_json
from hvdp.diagnostics.trace import Span, Trace, main_group, parse_groups
from hvdp.log import printable

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem;
       color: #1c2330; background: #fff }
h1 { font-size: 1.4rem; overflow-wrap: anywhere } h2 { font-size: 1.05rem; margin: 2rem 0 .5rem }
.advice { background: #fff4dc; border-left: 4px solid #e69f00; padding: .7rem 1rem }
table { border-collapse: collapse; width: 100% }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #e3e6ec }
th:first-child, td:first-child { text-align: left; padding-left: 0; overflow-wrap: anywhere }
.row { display: grid; grid-template-columns: 7rem 1fr; align-items: center; margin: 3px 0 }
.bar { position: relative; height: 1.3rem; background: #eef0f4 }
.bar i { position: absolute; top: 0; bottom: 0; min-width: 1px }
.key i { display: inline-block; width: .8rem; height: .8rem; margin: 0 .3rem 0 1rem }
.key { text-align: right; margin: .3rem 0 1rem }
.compute { background: #0072b2 } .transfer { background: #d55e00 } .idle { background: #f0c75e }
.data { background: #009e73 }
.blocked { background: #cfd4dd } .moving { background: #d55e00; box-shadow: inset 1px 0 #fff }
"""

Block = tuple[str, float, float, str]
"""A style, where it begins and ends between 0 and 1, and its tooltip."""
_MOST_ROWS = 40
_MOST_GROUPS = 8


def _bar(name: str, blocks: Iterable[Block]) -> str:
    inner = "".join(
        f'<i class="{style}" style="left:{left:.3%};width:{right - left:.3%}" '
        f'title="{escape(tip)}"></i>'
        for style, left, right, tip in blocks
        if right > left
    )
    return f'<div class="row"><span>{escape(name)}</span><div class="bar">{inner}</div></div>'


def _key(**styles: str) -> str:
    entries = "".join(f'<i class="{style}"></i>{text}' for style, text in styles.items())
    return f'<p class="key">{entries}</p>'


def _table(rows: Sequence[Sequence[str]]) -> str:
    def cells(tag: str, row: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"

    return f"<table>{cells('th', rows[0])}{''.join(cells('td', row) for row in rows[1:])}</table>"


def _shares(analysis: Analysis) -> Iterable[str]:
    for rank, times in enumerate(analysis.ranks):
        blocks, left = [], 0.0
        for style, seconds in times._asdict().items():
            right = left + seconds / analysis.step_seconds
            blocks.append((style, left, right, units.seconds(seconds)))
            left = right
        yield _bar(f"rank {rank}", blocks)
    yield _key(
        compute="compute", transfer="exposed transfer", idle="waiting for ranks", data="data"
    )


def _typical_step(analysis: Analysis) -> Iterable[str]:
    began, ended = analysis.typical

    def block(style: str, span: Span, tip: str) -> Block:
        left, right = (min(max((when - began) / (ended - began), 0), 1) for when in span)
        return style, left, right, f"{tip}: {units.seconds(span.seconds)}"

    for rank in range(len(analysis.ranks)):
        waits = (block("blocked", wait, "blocked") for wait in analysis.trace.waits[rank])
        data = (
            block("data", each.span, f"data at {each.place}")
            for each in analysis.trace.loading[rank]
        )
        yield _bar(f"rank {rank}", [("compute", 0, 1, "compute"), *data, *waits])
    yield _bar("transfer", (block("moving", c.span, c.name) for c in analysis.collectives))
    yield _key(compute="compute", data="data", blocked="blocked", moving="a bucket or collective")


def _page(title: str, analysis: Analysis, findings: Sequence[str], advice: str) -> str:
    """It has no script, and nothing to fetch."""
    parts = [
        '<!DOCTYPE html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>hvdp report: {escape(title)}</title><style>{_STYLE}</style>",
        f"<h1>Where the time went in {escape(title)}</h1>",
        f'<p class="advice"><b>Most likely to help.</b> {escape(advice)}</p>',
        *(f"<p>{escape(finding)}</p>" for finding in findings),
        "<h2>Compute against communication</h2>",
        *_shares(analysis),
        _table(_rank_rows(analysis)),
        f"<h2>A typical step, of {units.seconds(analysis.typical.seconds)}</h2>",
        *_typical_step(analysis),
        "<h2>Bytes and bandwidth</h2>",
        _table(_traffic_rows(analysis)),
        "</html>\n",
    ]
    return "\n".join(parts)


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
        f"{analysis.its_share_of_lateness:.0%} of all lateness, and they are blocked "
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
    index = groups.index(chosen)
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
    if page.resolve() == options.timeline.resolve():
        raise ValueError("The page would overwrite the timeline. Give --html another path.")
    groups = parse_groups(read_json(options.timeline), options.timeline)
    if options.group is not None and not 1 <= options.group <= len(groups):
        raise ValueError(f"--group must be from 1 to {len(groups)} for {options.timeline}.")
    analysis = Analysis(groups[options.group - 1] if options.group else main_group(groups))
    findings = [*_on_groups(groups, analysis.trace), *_findings(analysis)]
    advice = advise(analysis)
    tables = (units.table(rows(analysis)) for rows in (_rank_rows, _traffic_rows))
    print("\n".join(findings), *tables, advice, sep="\n\n")
    page.write_text(_page(printable(options.timeline.name), analysis, findings, advice), "utf-8")
    print(f"\nWrote {printable(str(page))}")
    return 0
