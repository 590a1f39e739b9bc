"""Reruns the benchmarks, and rewrites the tables and the plot of docs/performance.md.

Run it as root, with nothing else running; it takes about a quarter of an hour on two cores.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
PAGE = ROOT / "docs" / "performance.md"

RUNS = {
    "allreduce": ["allreduce"],
    "wide": ["training_step", "--models", "wide", "--turns", "20"],
    "deep": ["training_step", "--models", "deep", "--turns", "120"],
    "transformer": ["training_step", "--models", "transformer", "--turns", "40"],
    "distilgpt2": ["training_step", "--models", "distilgpt2", "--turns", "8"],
    "tensorflow": ["tensorflow_step"],
    "resources": ["resources"],
    "growth": ["growth"],
    "1gbit": ["two_hosts", "--rate", "1gbit", "--turns", "25"],
    "100mbit": ["two_hosts", "--rate", "100mbit", "--ddp", "--turns", "3"],
    "5gbit": ["two_hosts", "--rate", "5gbit", "--ddp", "--turns", "12"],
}

Row = dict[str, Any]


def rows(*runs: str) -> list[Row]:
    return [row for run in runs for row in json.loads((RESULTS / f"{run}.json").read_text())]


def only(table: list[Row], *columns: str) -> list[Row]:
    return [{column: row[column] for column in columns} for row in table]


def tables() -> dict[str, list[Row]]:
    links = only(rows("100mbit", "1gbit", "5gbit"), "link", "compression", "hvdp", "predicted")
    return {
        "allreduce": rows("allreduce"),
        "training": rows("wide", "deep", "transformer", "distilgpt2"),
        "tensorflow": rows("tensorflow"),
        "two hosts": [{k: v for k, v in row.items() if k != "predicted"} for row in rows("1gbit")],
        "predictions": [
            {**row, "error": f"{row['predicted'] / row['hvdp'] - 1:+.0%}"} for row in links
        ],
        "growth": rows("growth"),
        "resources": rows("resources")[:1],
        "crowded": rows("resources")[1:],
    }


def markdown(table: list[Row]) -> str:
    def cell(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value:.0f}" if abs(value) >= 99.5 else f"{value:#.3g}"

    lines = [list(table[0]), ["---"] * len(table[0]), *(map(cell, row.values()) for row in table)]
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
        ratios = [row[kind] for row in table]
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


def write_page() -> None:
    text, found = PAGE.read_text(), tables()
    for name, table in found.items():
        start, end = f"<!-- {name} -->\n", "<!-- end -->\n"
        before, _, rest = text.partition(start)
        text = f"{before}{start}\n{markdown(table)}\n{end}{rest.partition(end)[2]}"
    PAGE.write_text(text)
    plot(found["training"], PAGE.with_suffix(".png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=RUNS, default=list(RUNS), help="rerun these")
    for run in parser.parse_args().only:
        module, *arguments = RUNS[run]
        command = ["-m", f"benchmarks.{module}", *arguments, "--json", f"{RESULTS / run}.json"]
        subprocess.run([sys.executable, *command], cwd=ROOT, check=True)
    if all((RESULTS / f"{run}.json").exists() for run in RUNS):
        write_page()


if __name__ == "__main__":
    main()
