"""Reruns the benchmarks, and rewrites the tables of docs/performance.md and of the README.

Run it as root, with nothing else running. One run of all takes about half an hour on two cores.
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
    "wide": "training_step --models wide --turns 6",
    "deep": "training_step --models deep --turns 50",
    "transformer": "training_step --models transformer --turns 10",
    "distilgpt2": "training_step --models distilgpt2 --turns 3",
    "interfaces": "interfaces",
    "loops": "training_step --models deep --loops clipping fused --variants hvdp DDP",
    "resources": "resources",
    "features": "features",
    "features-hosts": "features --rate 10gbit",
    "collectives-tensorflow": "collectives TensorFlow",
    "collectives-jax": "collectives JAX",
    "trainers": "trainers",
    "compiled": "hosts --options compiled --ddp 4 --turns 10",
    "balance": "balance",
    "growth": "growth",
    "slow-link": "slow_link",
    "backend-ddp": "ddp_backend --kinds DDP",
    "backend-fsdp2": "ddp_backend --kinds FSDP2 --models wide transformer",
    "backend-hosts": "ddp_backend --rate 1gbit --models transformer --turns 20",
    "1gbit": "hosts --ddp 1 4 --turns 10",
    "1gbit-mpi": "hosts --mpi --options none shard_gradients --ddp 1 --turns 3",
    "8hosts": "hosts --hosts 8 --rate 500mbit --model sleeping --ddp 2 4 --turns 2 "
    "--options none shard_optimizer shard_gradients",
}

HEADINGS = {
    "alone_ms": "alone ms",
    "ratio": "hvdp",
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


def columns(table: list[Row], keys: str) -> list[Row]:
    return [{key: row[key] for key in keys.split(", ")} for row in table]


def prediction(row: Row) -> Row:
    errors = [100 * (p / m - 1) for p, m in zip(row["predicted"], row["hvdp"], strict=True)]
    return {**row, "error %": errors}


def tables() -> dict[str, list[Row]]:
    beside_ddp = "option, alone ms, hvdp, DDP, hvdp / DDP, bytes / DDP's, runs"
    predicted = list(map(prediction, rows("1gbit", "8hosts")))
    return {
        "allreduce": rows("allreduce"),
        "training": rows("wide", "deep", "transformer", "distilgpt2"),
        "loops": rows("loops"),
        "interfaces": rows("interfaces"),
        "two hosts": columns(rows("1gbit", "compiled", "1gbit-mpi"), f"transport, {beside_ddp}"),
        "eight hosts": columns(rows("8hosts"), beside_ddp),
        "predictions": columns(predicted, "hosts, option, predicted, error %, runs"),
        "features": rows("features"),
        "features on two hosts": rows("features-hosts"),
        "collectives": rows(*sorted(path.stem for path in RESULTS.glob("collectives-*.json"))),
        "trainers": rows("trainers"),
        "growth": rows("growth"),
        "resources": rows("resources")[:1],
        "crowded": rows("resources")[1:],
    }


def headlines() -> list[Row]:
    (local,) = rows("transformer")
    hosts = {(row["hosts"], row["option"]): row for row in rows("1gbit", "8hosts")}
    figures = [("One host", local["hvdp"], local["hvdp scattered"], local["DDP"])]
    for count, name in ((2, "2 hosts at 1 Gbit/s"), (8, "8 hosts at 500 Mbit/s")):
        plain, scattered = hosts[count, "none"], hosts[count, "shard_gradients"]
        figures.append((name, plain["hvdp"], scattered["hvdp"], plain["DDP"]))
    heads = ("", "hvdp", "with `shard_gradients=True`", "PyTorch DDP")
    return [dict(zip(heads, row, strict=True)) for row in figures]


def frameworks() -> list[Row]:
    found: dict[str, Row] = {}
    for row in (row for row in rows("interfaces") if row["hosts"] == 1):
        line = found.setdefault(row["interface"], {"One host": row["interface"]})
        line |= {f"{row['model']}: hvdp": row["ratio"], f"{row['model']}: own": row["its own"]}
    return list(found.values())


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
        "hvdp scattered": "#009e73",
        "DDP": "#d55e00",
        "DDP ZeRO": "#f0b27a",
    }
    figure, axes = plt.subplots(figsize=(9, 3.4), layout="constrained")
    for number, (kind, colour) in enumerate(colours.items()):
        places = [index + (number - 2) * 0.18 for index in range(len(table))]
        ratios = [statistics.median(row[kind]) for row in table]
        bars = axes.bar(
            places, [min(ratio, 1.7) for ratio in ratios], 0.17, label=kind, color=colour
        )
        axes.bar_label(bars, [f"{r:.2f}" + " ↑" * (r > 1.7) for r in ratios], fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_xticks(range(len(table)), [row["model"] for row in table])
    axes.set(ylim=(0, 1.85), ylabel="step time / no communication")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def write_tables(page: Path, found: dict[str, list[Row]]) -> None:
    text = page.read_text()
    for name, table in filter(all, found.items()):  # a table with no rows has not been timed
        start, end = f"<!-- {name} -->\n", "<!-- end -->\n"
        before, _, rest = text.partition(start)
        text = f"{before}{start}\n{markdown(table)}\n{end}{rest.partition(end)[2]}"
    page.write_text(text)


def write_slow_links() -> None:
    from benchmarks import slow_link

    timed, page = RESULTS / "slow-link.json", PAGE.with_name("slow-links.md")
    runs = json.loads(timed.read_text()) if timed.exists() else []
    write_tables(page, slow_link.tables(runs))
    slow_link.plot(runs, page.with_suffix(".png"))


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
    slow, equal = rows("balance")
    write_tables(PAGE.with_name("data-and-metrics.md"), {"slow": [slow], "equal": [equal]})
    write_tables(README, {"headlines": headlines(), "frameworks": frameworks()})
    plot(tables()["training"], PAGE.with_suffix(".png"))
    write_slow_links()
    timed = [path.stem for path in RESULTS.glob("backend-*.json")]
    write_tables(PAGE.with_name("backend.md"), {name: rows(name) for name in timed})


if __name__ == "__main__":
    main()
