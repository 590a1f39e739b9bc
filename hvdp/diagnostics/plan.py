"""`hvdp plan`: predicts step time and scaling efficiency for each compressor."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvdp.diagnostics import check, units
from hvdp.diagnostics.analysis import Analysis
from hvdp.diagnostics.cost_model import COMPRESSORS, SHARDINGS, CostModel
from hvdp.diagnostics.json_files import number, read_json
from hvdp.diagnostics.trace import main_group, parse_groups

_SIZES = [2**n for n in range(1, 11)]
_ITEMSIZES = {"fp32": 4, "fp16": 2, "bf16": 2}
_FIRST_TABLE = ("none", "fp16", "onebit", "topk", "powersgd")  # all would not fit a terminal
_NEARLY_EXACT = ("none", "fp16", "int8")  # the others can cost as many steps as DiLoCo does
_FLAGS = {"parameters": "--parameters", "step_seconds": "--step-time", "bandwidth": "--bandwidth"}
_CHECK_FIGURES = (
    ("bandwidth", "bandwidth_bytes_per_second", 1),
    ("latency", "latency_seconds", 0),
    ("processor_seconds_per_byte", "processor_seconds_per_byte", 0),
)
"""The cost model's name for each, its key in the file, and its least value."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hvdp plan",
        description=__doc__,
        epilog="example: hvdp plan --parameters 350M --step-time 2s --bandwidth 25Gbit/s",
    )
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="a timeline, or `hvdp check --json`'s file, or both")
    add("--parameters", type=units.read_count, help="how many are trained, such as 350M or 7B")
    add("--dtype", choices=_ITEMSIZES, help="of the gradients (default: fp32)")
    add("--step-time", dest="step_seconds", type=units.read_seconds, help="of one rank alone")
    add("--bandwidth", type=units.read_rate, help="that each rank can send, such as 25Gbit/s")
    add("--latency", type=units.read_seconds, help="of a tiny all-reduce (default: 100us)")
    add(
        "--bucket-size",
        dest="bucket_sizes",
        type=units.read_size,
        nargs=1,
        metavar="SIZE",
        help="such as 4MiB (default: the best that --autotune could choose)",
    )
    add("--backward-share", type=float, help="the backward pass's part of a step (default: 0.67)")
    add("--sync-every", type=int, default=100, help="steps in a round of DiLoCo (default: 100)")
    add("--ranks", type=int, nargs="+", default=_SIZES, help="default: 2-1024")
    return parser


def _from_check(report: dict[str, Any], path: Path) -> dict[str, float]:
    """A figure is null, or missing in an edited file, if it was not measured."""
    try:
        if number(report, "version") <= check.FORMAT_VERSION:
            return {
                name: number(report, key, least)
                for name, key, least in _CHECK_FIGURES
                if report.get(key) is not None
            }
    except ValueError as error:
        raise ValueError(f"{path}: {error}. Correct it, or run `hvdp check` again.") from None
    raise ValueError(f"{path} was written by a newer hvdp. Upgrade to read it.")


def _from_file(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if isinstance(content, dict) and content.get("format") == "hvdp check":
        return _from_check(content, path)
    analysis = Analysis(main_group(parse_groups(content, path)))
    gradients = [each for each in analysis.collectives if each.name.startswith("gradients.")]
    if not analysis.steps or not any(each.nbytes for each in gradients):
        return {"bandwidth": analysis.bandwidth}
    itemsize = 2 if all(each.dtype in ("float16", "bfloat16") for each in gradients) else 4
    return {
        "parameters": sum(each.nbytes for each in gradients) / analysis.steps / itemsize,
        "itemsize": itemsize,
        "step_seconds": max(rank.compute + rank.data for rank in analysis.ranks) or None,
        "bandwidth": analysis.bandwidth,
    }


def _model(options: argparse.Namespace) -> CostModel:
    """Later files outrank earlier ones, and flags outrank files."""
    typed = {name: vars(options).get(name) for name in CostModel._fields}
    sources = [*map(_from_file, options.files), typed, {"itemsize": _ITEMSIZES.get(options.dtype)}]
    known = {name: value for each in sources for name, value in each.items() if value is not None}
    if missing := [flag for name, flag in _FLAGS.items() if name not in known]:
        raise ValueError(f"Give {' and '.join(missing)}, or a file that has them.")
    model = CostModel(**known)
    if min(options.ranks) < 2 or not 0 <= model.backward_share <= 1:
        raise ValueError("--ranks must be 2 or more, and --backward-share between 0 and 1.")
    if options.sync_every < 8:
        raise ValueError("--sync-every must be 8 or more.")
    return model


def _row(model: CostModel, ranks: int, steps: Sequence[float]) -> list[str]:
    cells = (f"{units.seconds(step)} {model.step_seconds / step:4.0%}" for step in steps)
    return [str(ranks), units.seconds(model.wire_seconds("none", ranks)), *cells]


def _table(model: CostModel, choices: Sequence[str], sizes: Sequence[int]) -> str:
    rows = (_row(model, ranks, [model.step(each, ranks) for each in choices]) for ranks in sizes)
    return units.table([["ranks", "all-reduce", *choices], *rows])


def _diloco_table(model: CostModel, every: int, sizes: Sequence[int]) -> str:
    rows = [["ranks", "all-reduce", "DiLoCo", "with int8", "streaming", "choose"]]
    for ranks in sizes:
        variants = ("none", 0), ("int8", 0), ("int8", 4)
        steps = [model.diloco_step(name, ranks, every, hidden) for name, hidden in variants]
        near = (each for each in _NEARLY_EXACT if model.step(each, ranks) <= 1.1 * steps[-1])
        rows.append([*_row(model, ranks, steps), next(near, "DiLoCo")])
    return units.table(rows)


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    model = _model(options)
    choices = (*COMPRESSORS, *SHARDINGS)
    print(
        f"Gradients of {units.size(model.parameters * model.itemsize)}, a step of "
        f"{units.seconds(model.step_seconds)} alone, and for each rank a link of "
        f"{units.rate(model.bandwidth)} and {units.seconds(model.latency)}.",
        "Predicted, not measured: the uncompressed all-reduce's time on the wire, then step time "
        "and scaling\nefficiency for each compressor (topk at 1%, powersgd at rank 2) and way of "
        "sharding,\nwithout the compressor's own arithmetic and what sharding saves of the step.\n",
        _table(model, _FIRST_TABLE, options.ranks) + "\n",
        _table(model, [each for each in choices if each not in _FIRST_TABLE], options.ranks),
        f"\nDiLoCo with sync_every={options.sync_every}; streaming adds fragments=4, delay=1. It "
        "needs more steps for the same\nloss, so none, fp16 or int8 is chosen wherever it is "
        "within 10% of its step.\n",
        _diloco_table(model, options.sync_every, options.ranks),
        sep="\n",
    )
    return 0
