import json
import os
import random
import resource
import signal
import sys
import time
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest

from hvdp.adapter import basics as hvd
from hvdp.cli import main
from hvdp.core import calls, runtime, tracer
from hvdp.core.collectives import Allreduce
from hvdp.core.settings import Autotune
from hvdp.core.timeline import Timeline
from hvdp.diagnostics.json_files import read_json
from hvdp.diagnostics.trace import parse_groups
from hvdp.gradients.autotune import Autotuner
from tests.elastic.support import Job
from tests.harness import horovodrun, on_ranks, run_command

pytestmark = pytest.mark.xdist_group("torch")


def allreduce(name, process_set=hvd.global_process_set):
    comm = runtime.communicator(process_set)
    calls.run(comm, Allreduce(comm, [np.ones((5, 2), "float32")]), "allreduce", name)


def rows(path):
    events = json.loads(path.read_text())
    names = {e["pid"]: e["args"]["name"] for e in events if e.get("name") == "process_name"}
    result = defaultdict(list)
    for event in events:
        if event["ph"] != "M":
            result[names[event["pid"]]].append(event)
    return events[0], result


def test_every_rank_is_on_one_clock_even_if_its_own_is_hours_off(tmp_path):
    path = tmp_path / "new folder" / "timeline.json"

    def run():
        rank = int(os.environ["HOROVOD_RANK"])
        settings = {"HOROVOD_TIMELINE": str(path), "HOROVOD_TIMELINE_MARK_CYCLES": "1"}
        skewed = tracer._EPOCH + (0, 7200, -7200)[rank]
        with mock.patch.dict(os.environ, settings), mock.patch.object(tracer, "_EPOCH", skewed):
            hvd.init(process_sets=[pair := hvd.ProcessSet([1, 2])])
            for _ in range(20):
                calls.barrier()
            for _ in range(2):
                time.sleep(0.5 * (rank == 2))
                allreduce('late "one"')
            if pair.included():
                allreduce("pair", pair)
            for _ in range(2):
                calls.barrier()
            hvd.shutdown()

    on_ranks(3, run, init=False)
    header, found = rows(path)
    assert header["pid"] == 0 and header["args"]["hvdp_format"] == 2
    assert abs(header["args"]["start_time_since_epoch_in_micros"] / 1e6 - time.time()) < 120
    events = found['allreduce.late "one"']
    assert "".join(event["ph"] for event in events) == "BXXXEBBEE" * 2
    assert [event["ts"] for event in events] == sorted(event["ts"] for event in events)
    assert [events[n]["name"] for n in (0, 3, 5, 6)] == [
        *("NEGOTIATE_ALLREDUCE", "2", "ALLREDUCE", "SHARED_MEMORY_ALLREDUCE")
    ]
    assert 0.2e6 < events[3]["ts"] - events[2]["ts"] < 60e6
    assert events[8]["args"] == {"dtype": "float32", "shape": "[5, 2]", "bytes": 40, "ranks": 3}
    assert {e["name"] for e in found["allreduce.pair (set 1)"] if e["ph"] == "X"} == {"1", "2"}
    assert max(event["dur"] for event in found["rank 1"]) > 0.2e6
    assert {event["name"] for event in found["hvdp"]} == {"CYCLE_START"}


def test_a_name_that_a_quick_rank_submits_again_does_not_overlap_its_last_span(tmp_path):
    timeline = Timeline(str(path := tmp_path / "timeline.json"), 0.0, {}, False)
    timeline.collective("again", "ALLREDUCE", "MPI", {0: 1.0, 1: 2.0}, 3.0, 5.0, {})
    timeline.collective("again", "ALLREDUCE", "MPI", {0: 6.0, 1: 4.0}, 7.0, 8.0, {})
    timeline.collective("other", "ALLREDUCE", "MPI", {0: 6.0, 1: 4.0}, 8.0, 9.0, {})
    timeline.flush()
    timeline.close()
    seconds = {name: [e["ts"] / 1e6 for e in row] for name, row in rows(path)[1].items()}
    assert seconds["again"] == [1, 1, 2, 3, 3, 3, 5, 5, 5, 5, 6, 7, 7, 7, 8, 8]
    assert seconds["other"][:3] == [4, 4, 6]


def test_starting_and_stopping_on_rank_0_alone(tmp_path):
    def run():
        with pytest.raises(ValueError, match="HOROVOD_TIMELINE=DYNAMIC"):
            hvd.start_timeline(tmp_path / "never")
        assert runtime.engine().tracer is None
        hvd.shutdown()
        with mock.patch.dict(os.environ, HOROVOD_TIMELINE="DYNAMIC"):
            hvd.init()
        allreduce("before")
        if hvd.rank() == 0:
            with pytest.raises(ValueError, match="cannot be written"):
                hvd.start_timeline(tmp_path)
            hvd.start_timeline(tmp_path / "part.json")
        calls.barrier()
        allreduce("during")
        if hvd.rank() == 0:
            hvd.stop_timeline()
        allreduce("after")

    on_ranks(3, run)
    assert [path.name for path in tmp_path.iterdir()] == ["part.json"]
    found = rows(tmp_path / "part.json")[1]
    assert [name for name in found if name.startswith("allreduce")] == ["allreduce.during"]
    assert {e["name"] for e in found["allreduce.during"] if e["ph"] == "X"} == {"0", "1", "2"}


def test_the_file_of_a_killed_job_opens(tmp_path):
    script = (
        "import os; from hvdp.adapter import basics; from hvdp.core import calls; basics.init()\n"
        "for n in range(50): calls.barrier()\n"
        f"os.kill(os.getpid(), {signal.SIGKILL.value})"
    )
    path = tmp_path / "timeline.json"
    command = horovodrun("-np", 2, "--timeline-filename", path, sys.executable, "-c", script)
    assert run_command(command).returncode == 1
    assert "barrier.noname.45" in rows(path)[1]


@pytest.mark.parametrize("room", [0, 50, 5000])
def test_a_full_disk_ends_the_timeline_but_not_the_job(tmp_path, room, capsys):
    """A limit on the size of files gives the same short write."""
    path = tmp_path / "timeline.json"

    def run():
        with mock.patch.dict(os.environ, HOROVOD_TIMELINE="DYNAMIC"):
            hvd.init()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            hvd.start_timeline(path)
            for _ in range(40):
                allreduce("x")
            hvd.shutdown()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    on_ranks(3, run, init=False)
    assert capsys.readouterr().out.count("File too large") == 1
    if room:
        events = json.loads(path.read_text())
        assert len(events) > 5 or room < 5000


def test_a_later_group_goes_on_in_a_file_that_was_cut_anywhere(tmp_path):
    path = tmp_path / "timeline.json"

    def write(job, hosts, *names):
        timeline = Timeline(str(path), 0.0, {"hosts": hosts, "transport": "MPI"}, False, job)
        for at, name in enumerate(names):
            size = {"bytes": 4, "ranks": 1, "dtype": "float32"}
            timeline.collective(name, "ALLREDUCE", "MPI", {0: at}, at, at + 0.5, size)
        timeline.flush()
        return timeline

    def names():
        groups = parse_groups(json.loads(path.read_text()), path)
        return [(group.hosts, [each.name for each in group.collectives]) for group in groups]

    write("job", ["a"], "x", "y},\n", "x").close()
    whole = path.read_bytes()
    for end in (
        len(whole),
        *random.Random(0).sample(range(whole.index(b"},\n") + 3, len(whole)), 40),
    ):
        path.write_bytes(whole[:end])
        write("job", ["b", "c"], "z", "x").close()
        (_, kept), added = names()
        assert (
            kept
            == ["x", "y},\\n", "x"][: whole[:end].count(b'"float32"}},\n') + (end > len(whole) - 3)]
        )
        assert added == (["b", "c"], ["z", "x"])

    replaced = write("another job", ["a"], "x")
    write("another job", ["b"], "y").close()
    replaced.step(0, "woken up", 1.0)
    replaced.flush()
    replaced.close()
    assert names() == [(["a"], ["x"]), (["b"], ["y"])]


def test_an_elastic_job_has_one_timeline_although_rank_0_dies_and_ranks_join(tmp_path, capsys):
    path = tmp_path / "timeline.json"
    path.write_text("what an earlier job left")
    flags = ("-np", 2, "--min-np", 1, "--max-np", 3, "--timeline-filename", path)

    def training(job, size):
        """A group's first commit may come before its first gradient is in the file."""
        pids = job.settled(size)
        job.until(lambda: gradients_of(parse_groups(read_json(path), path)[-1]))
        return pids

    def gradients_of(group):
        return [each for each in group.collectives if each.name == "allgather.gradient"]

    with Job(tmp_path, *flags, hosts="localhost:2") as job:
        os.kill(training(job, 2)[0], signal.SIGKILL)
        job.settled(1)
        job.offer("localhost:4")
        training(job, 3)
        job.end()
    groups = parse_groups(read_json(path), path)
    sizes = [len(group.hosts) for group in groups]
    assert sizes[:2] == [2, 1] and sizes[-1] == 3
    for group in (groups[0], groups[-1]):
        assert set(gradients_of(group)[0].ready) == set(range(len(group.hosts)))
    assert main(["report", str(path), "--group", str(len(groups))]) == 0
    assert "3 ranks on 1 host" in capsys.readouterr().out
    assert main(["report", str(path), "--group", "0"]) == 1


def test_a_started_timeline_outlasts_a_regrouping(tmp_path):
    path = tmp_path / "timeline.json"

    def run():
        def regroup():
            hvd.shutdown()
            with mock.patch.dict(os.environ, HOROVOD_TIMELINE="DYNAMIC"):
                hvd.init()

        with mock.patch.object(tracer, "elastic_client"):
            tracer._earlier.target = None
            for name in ("started", "not started again", "started again"):
                regroup()
                if hvd.rank() == 0 and name.startswith("started"):
                    hvd.start_timeline(path)
                calls.barrier()
                allreduce(name)
            hvd.stop_timeline()
            regroup()
            allreduce("after the end")

    on_ranks(3, run)
    groups = parse_groups(read_json(path), path)
    assert [[c.name for c in group.collectives if c.kind == "ALLREDUCE"] for group in groups] == [
        ["allreduce.started"],
        ["allreduce.not started again"],
        ["allreduce.started again"],
    ]


@pytest.mark.parametrize("best", [256 << 10, 4 << 20, 64 << 20])
def test_the_autotuner_finds_the_fastest_size_through_drift(best, tmp_path):
    log = tmp_path / "tried.csv"
    tuner = Autotuner(Autotune(log_file=str(log)), 4 << 20, total_bytes=50 << 20)
    now, size = 0.0, tuner.choice
    for step in range(200):
        now += 1 + 0.001 * step + 0.05 * abs(np.log2(size / best))
        size = tuner.choice  # announced in this step's round, and used from the next
        tuner.stepped(size, now)
    sizes = [int(line.split(",")[0]) for line in log.read_text().splitlines()[1:]]
    assert tuner.choice == sizes[-1] == best and len(set(sizes)) == 5
