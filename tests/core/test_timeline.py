import json
import os
import signal
import sys
import time
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest

from hvdp.adapter import basics as hvd
from hvdp.core import calls, ops, runtime, tracer
from hvdp.core.collectives import Allreduce
from hvdp.core.settings import Autotune
from hvdp.core.timeline import Timeline
from hvdp.gradients.autotune import Autotuner
from tests.gpu import ranks, stand_in
from tests.harness import horovodrun, on_ranks, run_command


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
    assert header["pid"] == 0 and header["args"]["hvdp_format"] == 1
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


@pytest.mark.parametrize(("no_nccl", "route"), [("0", "NCCL"), ("1", "SHARED_MEMORY")])
def test_nccl_is_named_only_where_it_carried_the_tensor(tmp_path_factory, no_nccl, route):
    folder = tmp_path_factory.getbasetemp() / "timeline-stand-in"
    if not folder.exists():
        folder.mkdir()
        stand_in.build(folder)
    path = folder / f"{route}.json"

    def run():
        runtime.shutdown()
        with mock.patch.dict(os.environ, HOROVOD_TIMELINE=str(path), HVDP_NO_NCCL=no_nccl):
            runtime.init()
            comm, gpu = runtime.communicator(), ranks.driver_gpu()
            for name in ("Sum", "Adasum"):
                array = ranks.put(gpu, np.ones(5, "float32"))
                request = Allreduce(comm, [array], [array], getattr(ops, name))
                calls.run(comm, request, "allreduce", name)
            calls.barrier()

    ranks.on_pretend_gpus(folder, 2, run, torch=False)
    _, found = rows(path)
    assert f"{route}_ALLREDUCE" in [event.get("name") for event in found["allreduce.Sum"]]
    assert "SHARED_MEMORY_ADASUM" in [event.get("name") for event in found["allreduce.Adasum"]]
