import json
import os
import re
import sys
from html.parser import HTMLParser

import pytest

from hvdp.cli import main
from hvdp.diagnostics import units
from hvdp.diagnostics.analysis import Analysis, advise
from hvdp.diagnostics.cost_model import COMPRESSORS, CostModel
from hvdp.diagnostics.json_files import read_json
from hvdp.diagnostics.trace import RecordedCollective, Span, Trace, parse_groups
from tests.harness import horovodrun, run_command
from tests.hosts.cluster import Cluster

HOSTILE = '<script>alert("x")</script>'
TRAINING = f"""
import sys, time, numpy as np
from hvdp.adapter import basics as hvd
from hvdp.core import calls
from hvdp.gradients.buckets import TensorSpec
from tests.core.rounds import Trainer
hvd.init()
specs = [TensorSpec("float32", (750_000,), str(n)) for n in range(2)]
trainer, gradients = Trainer(None, specs, 2, {HOSTILE!r}), [np.ones(750_000, "float32")] * 2
trainer.comm.transport.overlaps = True  # as on a network
trainer.step(gradients)
for step in range(4):
    opened = trainer.open(gradients, early=True)
    for number in range(2):
        time.sleep(0.2 if hvd.rank() == int(sys.argv[1]) else 0.02)
        opened.release(number)
    trainer.finish()
"""


@pytest.fixture(scope="module")
def straggling(tmp_path_factory):
    path = tmp_path_factory.mktemp("timeline") / "timeline.json"
    flags = ("-np", 3, "--timeline-filename", path)
    result = run_command(horovodrun(*flags, sys.executable, "-c", TRAINING, 1))
    assert result.returncode == 0, result.stderr
    return path


def test_the_report_finds_a_planted_straggler(straggling, capsys):
    assert main(["report", str(straggling)]) == 0
    text = capsys.readouterr().out
    assert "Speed up rank 1 on " in text and "wait most for rank 1" in text
    assert re.search(r"\.bucket1 +1 +3 MB", text)

    keys, words = [], []
    page = HTMLParser()
    page.handle_starttag = lambda tag, attributes: keys.append((tag, dict(attributes)))
    page.handle_data = words.append
    page.feed(straggling.with_name("timeline.json.html").read_text())
    assert HOSTILE in "".join(words) and "Speed up rank 1" in "".join(words)
    assert not [tag for tag, given in keys if tag == "script" or {"src", "href"} & set(given)]


@pytest.mark.skipif(os.geteuid() != 0 and "CI" not in os.environ, reason="namespaces need root")
def test_the_report_finds_a_planted_slow_link_and_plan_reads_it(tmp_path, capsys):
    path = tmp_path / "timeline.json"
    with Cluster(2, rate="100mbit") as cluster:
        words = ("--mpi", "--timeline-filename", str(path), sys.executable, "-c", TRAINING, "-1")
        result = cluster.horovodrun([1, 1], *words)
    assert result.returncode == 0, result.stderr
    analysis = Analysis(parse_groups(read_json(path), path)[0])
    assert "the link between hosts is the limit" in advise(analysis)
    assert analysis.bandwidth < 1.3 * 100e6 / 8
    assert main(["plan", str(path)]) == 0
    assert "Gradients of 6 MB" in capsys.readouterr().out


def made_up(waits, moving, hosts=("a", "a"), calls=1):
    """Three steps of a second; each rank is blocked at the end of each, while data moves."""
    trace = Trace(list(hosts), "shared memory")
    trace.steps["optimizer"] = [0, 1, 2, 3, 4]
    for end in (1, 2, 3, 4):
        for rank, seconds in enumerate(waits):
            trace.waits[rank].append(Span(end - seconds, end))
        ready = {rank: end - seconds for rank, seconds in enumerate(waits)}
        one = RecordedCollective(
            "x", ready, Span(end - moving, end), "ALLREDUCE", 1000, 2, "none", "float32"
        )
        trace.collectives += [one] * calls
    return Analysis(trace)


@pytest.mark.quick
def test_the_figures_and_each_kind_of_advice():
    analysis = made_up((0.05, 0.06), moving=0.2)
    assert analysis.ranks[1] == pytest.approx((0.94, 0.06, 0, 0))
    assert (analysis.steps, analysis.overlapped) == (3, pytest.approx(0.75))
    assert "costs little" in advise(analysis)
    assert made_up((0.5, 0.1), 0.1).ranks[0] == pytest.approx((0.5, 0.1, 0.4, 0))
    assert "Speed up rank 1" in advise(made_up((0.5, 0.1), 0.1))
    assert "within the host" in advise(made_up((0.3, 0.3), 0.3))
    assert "Send less" in advise(made_up((0.3, 0.3), 0.3, hosts="ab"))
    assert "Even out" in advise(made_up((0.3, 0.3), 0.01))
    assert "Combine small" in advise(made_up((0.3, 0.3), 0.01, calls=50))


def test_timelines_that_were_cut_or_saved_again_are_read(straggling, tmp_path):
    data = straggling.read_bytes()
    whole = parse_groups(json.loads(data), straggling)[0]
    wrapped = json.dumps({"traceEvents": json.loads(data)}, indent=1)
    path = tmp_path / "copy.json"
    for content in (
        data[:-30],
        data.replace(b"\n", b"\r\n")[:-30],
        wrapped.encode("utf-8-sig"),
        wrapped.encode("utf-16"),
    ):
        path.write_bytes(content)
        assert parse_groups(read_json(path), path)[0].collectives[:8] == whole.collectives[:8]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot be read"),
        ("hello", "is not JSON"),
        ('[\n"café"]', ":2: this line is not Unicode text; save it as UTF-8"),
        ('[{"ph": "M", "args": {}}]', "is not a timeline from hvdp"),
        ('[{"args": {"hvdp_format": 99}}]', "newer hvdp"),
    ],
)
def test_other_files_get_one_clear_line(content, words, tmp_path, capsys):
    path = tmp_path / "file.json"
    if content:
        path.write_text(content, "cp1252")
    for command in ("report", "plan"):
        assert main([command, str(path)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert str(path) in line and words in line


@pytest.mark.quick
def test_seven_billion_parameters_in_fp16_at_200_gigabits_take_about_1_1_seconds(capsys):
    flags = "--parameters 7B --dtype fp16 --step-time 2s --bandwidth 200Gbit/s --latency 5us"
    assert main(["plan", *flags.split()]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-10:]]
    assert [int(row[0]) for row in rows] == [2**n for n in range(1, 11)]
    assert (rows[0][1:3], rows[-1][1:3]) == (["560", "ms"], ["1.12", "s"])


def test_plan_takes_the_link_from_hvdp_check_and_says_what_is_missing(tmp_path, capsys):
    path = tmp_path / "check.json"
    check = [sys.executable, "-m", "hvdp", "check", "--megabytes", 1, "--json", path]
    result = run_command(horovodrun("-np", 2, *check))
    assert result.returncode == 0, result.stderr
    assert main(["plan", str(path)]) == 1
    assert "Give --parameters and --step-time" in capsys.readouterr().err
    assert main(["plan", str(path), "--parameters", "1M", "--step-time", "10ms"]) == 0
    assert (
        units.rate(json.loads(path.read_text())["bandwidth_bytes_per_second"])
        in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("link", "choice"),
    [("100Gbit/s", "none"), ("2Gbit/s", "int8"), ("50Mbit/s", "DiLoCo")],
)
def test_plan_chooses_diloco_only_where_no_compressor_comes_near(link, choice, capsys):
    flags = f"--parameters 124M --step-time 2s --bandwidth {link} --ranks 8"
    assert main(["plan", *flags.split()]) == 0
    assert capsys.readouterr().out.split()[-1] == choice


def test_diloco_pays_for_one_all_reduce_in_a_round_less_what_its_delay_hides():
    model = CostModel(parameters=1e6, step_seconds=1, bandwidth=4e5, latency=0)
    steps = [model.diloco_step("none", 2, 50, hidden) for hidden in (0, 4, 20)]
    assert steps == pytest.approx([1 + 10 / 50, 1 + 6 / 50, 1])


def test_predictions_keep_to_their_bounds():
    model = CostModel(parameters=1e8, step_seconds=1, bandwidth=1e8)
    for compressor in COMPRESSORS:
        steps = [model.step(compressor, 2**n) for n in range(1, 11)]
        assert steps == sorted(steps) and steps[0] > max(1, model.wire_seconds(compressor, 2))
    assert model.step("topk", 2) < model.step("none", 2)
    assert model.step("topk", 1024) > model.step("none", 1024) > model.step("onebit", 1024)


@pytest.mark.parametrize("text", ["8Gbit/s", "8 Gbps", "8gbit", "8Gb/s", "1GB/s", "1e3 MB/s"])
def test_bandwidth_in_bits_and_in_bytes(text):
    assert units.read_rate(text) == 1e9


def test_processor_time_shows_on_a_fast_link_and_hides_behind_a_slow_one():
    def step(bandwidth, cost):
        return CostModel(25e6, 0.5, bandwidth, 0, cost, bucket_sizes=[1e6]).step("none", 2)

    assert step(1e12, 1e-9) - step(1e12, 0) == pytest.approx(0.1)
    assert step(1e7, 1e-9) == pytest.approx(step(1e7, 0), rel=1e-3)
