"""Discovery, limits, and how an elastic job ends."""

import math
import os
import signal
import sys

import pytest
from horovod.runner.elastic.discovery import FixedHosts, HostDiscoveryScript
from hypothesis import given, settings
from hypothesis import strategies as st

import horovod
from hvdp.control.rank.elastic_client import NO_STATE
from hvdp.launch.elastic.slot_table import SlotTable, ban_seconds
from hvdp.launch.errors import LaunchError
from tests.elastic.support import Job, runs
from tests.launch.support import last_line, launch

PRELUDE = """
import numpy as np
from hvdp.core import calls, runtime as hvd
from hvdp.core.collectives import Allgather
from hvdp.elastic import ObjectState, run
from hvdp.errors import HorovodInternalError
hvd.init()
"""


@pytest.mark.quick
def test_a_script_as_people_write_it():
    script = r"printf '\357\273\277a:2\r\n\n  b \na:2\nc slots=3\n[::1]:1\nd:0'"
    found = HostDiscoveryScript(script, 4).find_available_hosts_and_slots()
    assert found == {"a": 2, "b": 4, "c": 3, "::1": 1, "d": 0}
    fixed = FixedHosts({"a": 1})
    fixed.set(found)
    assert fixed.find_available_hosts_and_slots() == found


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("echo a", "--slots-per-host"),
        ("echo a:many", "not a whole number"),
        ("echo -oProxyCommand=x:1", "a host name has only"),
        ("echo no quota >&2; exit 3", r"code 3 \(no quota\)"),
    ],
)
def test_a_bad_script(script, complaint):
    with pytest.raises(LaunchError, match=complaint):
        HostDiscoveryScript(script, None).find_available_hosts_and_slots()


def test_bans_double_up_to_the_limit():
    assert ban_seconds(1, None) == math.inf
    assert 20 <= ban_seconds(1, (10, 100)) <= 30 and 40 <= ban_seconds(2, (10, 100)) <= 50
    assert ban_seconds(4, (10, 100)) == ban_seconds(5000, (10, 100)) == 100


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.randoms(use_true_random=False))
def test_any_history_gives_sound_groups(rng):
    table, first_local_ranks = SlotTable(5, (1, 4)), {}
    for now in range(12):
        table.offered = {host: rng.randint(0, 3) for host in rng.sample("abc", 3)}
        for worker in [worker for worker in table.present if rng.random() < 0.2]:
            del table.workers[worker.number]
            table.ban((worker.host, worker.slot), now)
            assert (worker.host, worker.slot) not in table.vacancies(now)
        for slot in table.vacancies(now):
            table.add(slot)
        group = table.choose(table.present)
        newest = max((worker.commit for worker in table.present), default=NO_STATE)
        table.workers = {worker.number: worker for worker in group}
        places = table.admit(group)
        assert len(group) <= 5 and (group[0].commit if group else NO_STATE) == newest
        assert not any(map(table.is_leaving, group[1:]))
        assert [place.rank for place in places] == list(range(len(group)))
        for host in "abc":
            here = {w: place for w, place in zip(group, places, strict=True) if w.host == host}
            assert sorted(place.local_rank for place in here.values()) == list(range(len(here)))
            began = {first_local_ranks.setdefault(w, place.local_rank) for w, place in here.items()}
            assert len(began) == len(here)
        for worker in group:
            worker.commit = 2 * now + rng.randint(0, 1)


def test_discovery_starts_grows_shrinks_and_hands_over(tmp_path):
    flags = ["-np", 2, "--min-np", 1, "--max-np", 3]
    with Job(tmp_path, *flags, hosts="localhost:1") as job:
        job.until(lambda: "only 1 of the 2 slots to start with" in job.output)
        job.offer("localhost:2")
        first = job.settled(2)
        (tmp_path / "hosts").unlink()
        job.until(lambda: "the hosts stay as they are" in job.output)
        job.offer("localhost:5")
        assert job.settled(3)[:2] == first
        job.offer("localhost:1")
        assert job.settled(1) == first[:1]
        job.offer("")
        job.until(lambda: "only 0 of the 1 workers" in job.output)
        job.offer("127.0.0.1:1")  # only a worker that is to leave has the state
        job.until(lambda: not runs(first[0]))
        job.settled(1)
        job.check_replicas()


def test_too_few_ranks_for_too_long(tmp_path):
    flags = ["-np", 2, "--elastic-timeout", 1]
    with Job(tmp_path, *flags, hosts="localhost:1") as job:
        assert "only 1 of the 2 slots to start with are there, after 1 s" in job.cause()


def test_the_reset_limit(tmp_path):
    faults = [[0, 1, "compute", "SIGKILL"], [0, 3, "compute", "SIGKILL"]]
    with Job(tmp_path, "-np", 3, "--min-np", 1, "--reset-limit", 1, faults=faults) as job:
        assert "--reset-limit is 1. Before that, worker 1 (rank 0)" in job.cause()


def test_a_rank_that_exits_early_ends_the_job(tmp_path):
    with Job(tmp_path, "-np", 2, "--min-np", 1, faults=[[1, 1, "compute", "exit"]]) as job:
        assert "worker 1 (rank 1) on localhost exited with code 0, so" in job.cause()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("1 / 0", "no worker is left. Before that, worker"),
        (
            "calls.run(hvd.communicator(), Allgather([np.ones((1, 1 + hvd.rank()))]), "
            "'allgather', 'x')",
            "raised hvdp.errors.MismatchError",
        ),
        ("raise HorovodInternalError('again')", "HorovodInternalError: again"),
        ("hvd.rank() or calls.barrier()", "deadlock"),
    ],
)
def test_bugs_are_not_retried_for_ever(body, cause):
    script = f"{PRELUDE}\n@run\ndef train(state):\n    {body}\ntrain(ObjectState())"
    flags = ["-np", 2, "--min-np", 1, "--blacklist-cooldown-range", 1, 1]
    done = launch(*flags, sys.executable, "-c", script, env={"HVDP_SILENCE_SECONDS": "4"})
    assert done.returncode == 1
    assert cause in done.stderr.rpartition("horovodrun: the job failed")[2]


def test_a_failure_after_training_fails_the_job_but_stops_no_other_rank():
    script = f"{PRELUDE}\nrun(lambda state: 0)(ObjectState())\nprint(1 // hvd.rank())"
    done = launch("-np", 2, "--min-np", 1, sys.executable, "-c", script)
    assert (done.returncode, done.stdout) == (1, "[1]<stdout>:1\n")
    assert "worker 0 (rank 0) on localhost raised ZeroDivisionError" in last_line(done)


def test_commands_that_never_call_init():
    done = launch("--min-np", 2, "sh", "-c", "echo $HOROVOD_ELASTIC $HOROVOD_RANK $HOROVOD_SIZE")
    assert sorted(done.stdout.splitlines()) == ["[0]<stdout>:1 0 2", "[1]<stdout>:1 1 2"]
    assert done.returncode == 0
    assert "command not found: nothing" in last_line(launch("--min-np", 2, "nothing"))
    assert "exited with code 1" in last_line(
        launch("-np", 1, "--host-discovery-script=false", "ls")
    )


def test_run_returns_the_results_of_the_last_group():
    def work():
        from hvdp.core import calls, runtime
        from hvdp.elastic import ObjectState, run

        runtime.init()
        worker = runtime.rank()

        @run
        def train(state):
            if worker == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            calls.barrier()

        train(ObjectState())
        assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(runtime.rank()), "3")
        return worker, runtime.rank(), runtime.size(), os.environ["HOROVOD_SIZE"]

    script = "echo localhost"
    results = horovod.run(work, num_proc=4, min_num_proc=2, host_discovery_script=script, slots=4)
    assert results == [(1, 0, 3, "3"), (2, 1, 3, "3")]
    with pytest.raises(ValueError, match="LO and HI"):
        horovod.run(work, min_num_proc=1, cooldown_range=[0, 10])
