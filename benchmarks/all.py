"""Reruns the benchmarks, and rewrites the tables of docs/performance.md and of the README.

Run it as root, with nothing else running. One run of all takes a quarter of an hour on two cores.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
PAGE = ROOT / "docs" / "performance.md"
README = ROOT / "README.md"

RUNS = {
    "allreduce": "allreduce",
    "wide": "training_step --models wide --turns 8",
    "deep": "training_step --models deep --turns 50",
    "transformer": "training_step --models transformer --turns 15",
    "distilgpt2": "training_step --models distilgpt2 --turns 4",
    "tensorflow": "tensorflow_step",
    "resources": "resources",
    "growth": "growth",
    "startup": "startup",
    "1gbit": "hosts --ddp 1 4 --turns 4",
    "1gbit-mpi": "hosts --mpi --options none shard_gradients --ddp 1 --turns 3",
    "8hosts": "hosts --hosts 8 --rate 500mbit --model sleeping --ddp 2 4 --turns 2 "
    "--options none shard_optimizer shard_gradients",
}

HEADINGS = {
    "alone_ms": "alone ms",
    "small": "small model",
    "small ms": "ms added",
    "large": "large model",
    "large ms": "ms added to it",
}

Row = dict[str, Any]
"""A figure is a list with one value for each run."""


def rows(*names: str) -> list[Row]:
    table = []
    for name in names:
        runs = json.loads((RESULTS / f"{name}.json").read_text())
        for same in zip(*runs, strict=True):
            figures = {k: [row[k] for row in same] for k, v in same[0].items() if type(v) is float}
            table.append({**same[0], **figures, "runs": len(runs)})
    return table


def prediction(row: Row) -> Row:
    errors = [100 * (p / m - 1) for p, m in zip(row["predicted"], row["hvdp"], strict=True)]
    kept = {key: row[key] for key in ("link", "compression", "hvdp", "predicted")}
    return {**kept, "error %": errors, "runs": row["runs"]}


def tables() -> dict[str, list[Row]]:
    return {
        "allreduce": rows("allreduce"),
        "training": rows("wide", "deep", "transformer", "distilgpt2"),
        "tensorflow": rows("tensorflow"),
        "two hosts": [{k: v for k, v in row.items() if k != "predicted"} for row in rows("1gbit")],
        "predictions": list(map(prediction, rows("100mbit", "1gbit", "5gbit"))),
        "growth": rows("growth"),
        "resources": rows("resources")[:1],
        "crowded": rows("resources")[1:],
    }


def headlines() -> list[Row]:
    (local,), (dense, _) = rows("transformer"), rows("1gbit")
    best = [min(run) for run in zip(*(v for k, v in dense.items() if "DDP" in k), strict=True)]
    figures = [
        ("One host", local["hvdp"], local["DDP"]),
        (
            "One host, optimizer sharded (DDP: ZeRO)",
            local["hvdp sharded"],
            local["DDP ZeRO"],
        ),
        ("Two hosts at 1 Gbit/s (DDP: its best bucket size)", dense["hvdp"], best),
    ]
    return [{"": name, "hvdp": ours, "PyTorch DDP": theirs} for name, ours, theirs in figures]


def markdown(table: list[Row]) -> str:
    def number(value: float) -> str:
        return f"{value:.0f}" if abs(value) >= 99.5 else f"{value:#.3g}"

    def cell(value: Any) -> str:
        if not isinstance(value, list):
            return str(value)
        return " to ".join(dict.fromkeys(map(number, (min(value), max(value)))))

    head = [HEADINGS.get(key, key) for key in table[0]]
    lines = [head, ["---"] * len(head), *(map(cell, row.values()) for row in table)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(table: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt

    colours = {
        "hvdp": "#0072b2",
        "hvdp sharded": "#56b4e9",
        "DDP": "#d55e00",
        "DDP ZeRO": "#f0b27a",
    }
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    for number, (kind, colour) in enumerate(colours.items()):
        places = [index + (number - 1.5) * 0.21 for index in range(len(table))]
        ratios = [statistics.median(row[kind]) for row in table]
        bars = axes.bar(
            places, [min(ratio, 1.7) for ratio in ratios], 0.2, label=kind, color=colour
        )
        axes.bar_label(bars, [f"{r:.2f}" + " ↑" * (r > 1.7) for r in ratios], fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_xticks(range(len(table)), [row["model"] for row in table])
    axes.set(ylim=(0, 1.85), ylabel="step time / no communication")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def write_tables(page: Path, found: dict[str, list[Row]]) -> None:
    text = page.read_text()
    for name, table in found.items():
        start, end = f"<!-- {name} -->\n", "<!-- end -->\n"
        before, _, rest = text.partition(start)
        text = f"{before}{start}\n{markdown(table)}\n{end}{rest.partition(end)[2]}"
    page.write_text(text)


def measure(name: str) -> list[Row]:
    module, *arguments = RUNS[name].split()
    with tempfile.NamedTemporaryFile("r") as file:
        command = ["-m", f"benchmarks.{module}", *arguments, "--json", file.name]
        subprocess.run([sys.executable, *command], cwd=ROOT, check=True)
        return json.load(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=RUNS, default=list(RUNS), help="rerun these")
    parser.add_argument("--runs", type=int, default=3, help="how often; tables give the range")
    args = parser.parse_args()
    results: dict[str, list[list[Row]]] = {name: [] for name in args.only}
    for _ in range(args.runs):  # in turns, so that a slow spell of the machine reaches them all
        for name, runs in results.items():
            runs.append(measure(name))
            (RESULTS / f"{name}.json").write_text(json.dumps(runs, indent=1) + "\n")
    write_tables(PAGE, tables())
    write_tables(README, {"headlines": headlines()})
    plot(tables()["training"], PAGE.with_suffix(".png"))


if __name__ == "__main__":
    main()
