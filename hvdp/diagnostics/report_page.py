"""The report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterable, Sequence
from html import escape

from hvdp.diagnostics import units
from hvdp.diagnostics.analysis import Analysis
from hvdp.diagnostics.trace import Span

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
        return style, left, right, f"{tip}: {units.seconds(span.ended - span.began)}"

    for rank in range(len(analysis.ranks)):
        waits = (block("blocked", wait, "blocked") for wait in analysis.trace.waits[rank])
        loads = (each for each in analysis.trace.activities[rank] if each.is_data)
        data = (block("data", each.span, f"data at {each.place}") for each in loads)
        yield _bar(f"rank {rank}", [("compute", 0, 1, "compute"), *data, *waits])
    yield _bar("transfer", (block("moving", c.span, c.name) for c in analysis.collectives))
    yield _key(compute="compute", data="data", blocked="blocked", moving="a bucket or collective")


def render(
    title: str,
    analysis: Analysis,
    findings: Sequence[str],
    advice: str,
    ranks: Sequence[Sequence[str]],
    traffic: Sequence[Sequence[str]],
) -> str:
    typical = units.seconds(analysis.typical.ended - analysis.typical.began)
    parts = [
        '<!DOCTYPE html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>hvdp report: {escape(title)}</title><style>{_STYLE}</style>",
        f"<h1>Where the time went in {escape(title)}</h1>",
        f'<p class="advice"><b>Most likely to help.</b> {escape(advice)}</p>',
        *(f"<p>{escape(finding)}</p>" for finding in findings),
        "<h2>Compute against communication</h2>",
        *_shares(analysis),
        _table(ranks),
        f"<h2>A typical step, of {typical}</h2>",
        *_typical_step(analysis),
        "<h2>Bytes and bandwidth</h2>",
        _table(traffic),
        "</html>\n",
    ]
    return "\n".join(parts)
