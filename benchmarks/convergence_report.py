"""Turns the results of `compression` and `convergence` into the docs' tables and plot."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import matplotlib.pyplot as plt

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
PAGE = DOCS / "convergence.md"
LABELS = {
    "dense": "none",
    "fp16": "fp16",
    "bf16": "bf16",
    "int8": "int8()",
    "onebit": "onebit()",
    "topk": "topk(0.01)",
    "powersgd": "powersgd(rank=2)",
}
OPTIMIZERS = {
    "LAMB": "LAMB",
    "LARS": "LARS",
    "SGD sqrt": "SGD, square-root rule",
    "SGD linear": "SGD, linear rule",
}

Rows = list[dict[str, Any]]


def read(name: str) -> Rows:
    return json.loads((RESULTS / f"{name}.json").read_text())  # type: ignore[no-any-return]


def accuracies(runs: Rows, **wanted: Any) -> list[float]:
    return [run["accuracy"] for run in runs if {**wanted, "ranks": 2}.items() <= run.items()]


def cell(values: Sequence[float]) -> str:
    if not values:
        return "not run"
    if max(values) < 11:
        return "diverged"
    if len(values) == 1:
        return f"{values[0]:.1f} (one seed)"
    seeds = "" if len(values) == 3 else f", {len(values)} seeds"
    return f"{mean(values):.2f} ({min(values):.1f} to {max(values):.1f}{seeds})"


def write_table(rows: Sequence[Sequence[str]]) -> None:
    """Replace the table that has the same heading."""
    heading, *lines = ("| " + " | ".join(row) + " |\n" for row in rows)
    table = heading + "|---" * len(rows[0]) + "|\n" + "".join(lines)
    pattern = re.escape(heading) + r"(\|.*\n)*"
    text, found = re.subn(pattern, lambda _: table, PAGE.read_text())
    if found != 1:
        raise SystemExit(f"{PAGE.name} must have one table that begins with {heading}")
    PAGE.write_text(text)


def tables(slow: Rows, local: Rows, runs: Rows) -> None:
    on_one_host = {row["variant"]: f"{row['step / alone']:.2f}" for row in local}
    rows = [["Compression", "MB sent", "Times fewer", "Step at 1 Gbit/s", "Step on one host"]]
    for row in slow:
        name, sent = row["variant"], row["MB sent"]
        figures = f"{sent:.2f}", f"{slow[0]['MB sent'] / sent:.1f}", f"{row['step / alone']:.2f}"
        rows.append([LABELS.get(name, name), *figures, on_one_host.get(name, "")])
    write_table(rows)

    rows = [["Compression", "Momentum SGD", "Adam"]]
    for name, label in LABELS.items():
        wanted = {"study": "compression", "compression": name}
        rows.append(
            [label, *(cell(accuracies(runs, **wanted, optimizer=o)) for o in ("SGD", "Adam"))]
        )
    write_table(rows)

    rows = [["Batch", "Steps", *OPTIMIZERS.values()]]
    for batch in sorted({run["batch"] for run in runs if run["study"] == "batch"}):
        cells = [cell(accuracies(runs, batch=batch, optimizer=name)) for name in OPTIMIZERS]
        if baseline := accuracies(runs, batch=batch, optimizer="SGD"):
            cells = ["", "", cell(baseline), cell(baseline)]
        rows.append([f"{batch:,}", f"{20 * 60000 // batch:,}", *cells])
    write_table(rows)


def plot_compression(slow: Rows, runs: Rows) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    names = [LABELS.get(row["variant"], row["variant"]) for row in slow]
    colours = ["silver" if name.startswith("DDP") else "C0" for name in names]
    bars = left.barh(names, [row["step / alone"] for row in slow], color=colours)
    left.bar_label(bars, [f"{row['MB sent']:.1f} MB" for row in slow], padding=3)
    left.axvline(1, color="black", linewidth=0.8)
    left.margins(x=0.25)
    left.set(xlabel="Step time over a step without communication", title="Two hosts at 1 Gbit/s")
    for shift, optimizer, colour in ((-0.12, "SGD", "C0"), (0.12, "Adam", "C1")):
        for at, name in enumerate(LABELS):
            values = accuracies(runs, study="compression", compression=name, optimizer=optimizer)
            label = None if at else optimizer
            right.scatter(values, [at + shift] * len(values), 18, colour, label=label)
    right.set_yticks(range(len(LABELS)), list(LABELS.values()))
    right.set(xlabel="Test accuracy of each seed (%)", title="Fashion-MNIST")
    right.legend(loc="upper left")
    left.invert_yaxis()
    right.invert_yaxis()
    figure.savefig(DOCS / "compression.png", dpi=110)


def plot_batches(runs: Rows) -> None:
    figure, axes = plt.subplots(figsize=(6, 3.4), layout="constrained")
    baseline = mean(accuracies(runs, study="batch", optimizer="SGD"))
    axes.axhline(baseline, color="black", linewidth=0.8, label="SGD, batch 128")
    axes.axhspan(baseline - 1, baseline, color="0.9")
    batches = sorted({run["batch"] for run in runs if run["optimizer"] in OPTIMIZERS})
    for name, label in OPTIMIZERS.items():
        found = {f"{batch:,}": accuracies(runs, batch=batch, optimizer=name) for batch in batches}
        points = {
            batch: mean(values) for batch, values in found.items() if values and max(values) > 11
        }
        axes.plot(
            list(points), list(points.values()), "o-", label=label + " (diverged)" * (not points)
        )
    axes.set(xlabel="Batch size", ylabel="Test accuracy after 20 epochs (%)", title="Fashion-MNIST")
    axes.legend(loc="lower left")
    figure.savefig(DOCS / "large-batches.png", dpi=110)


def main() -> None:
    slow, runs = read("compression-1gbit"), read("convergence")
    tables(slow, read("compression-local"), runs)
    plot_compression(slow, runs)
    plot_batches(runs)


if __name__ == "__main__":
    main()
