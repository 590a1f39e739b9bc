"""Real workers die at chosen points; the judge is one process that trains on the same samples."""

import os
import random
import re
import signal

import pytest

from ci.soak import soak
from tests.elastic.support import Job, runs

TRAINING = ["compute", "collective", "update", "save", "saved"]
RECOVERY = ["init", "restore", "sync"]
QUICK = {"HVDP_SILENCE_SECONDS": "2"}


def survive(tmp_path, size, faults, *flags, **settings):
    with Job(tmp_path, "-np", size, "--min-np", 1, *flags, faults=faults, **settings) as job:
        job.launcher.wait(120)
        done = job.check_replicas()
        assert len(job.events("fault")) == len(faults)
        assert [event["step"] for event in done] == [settings["steps"]] * (size - len(faults))
        assert len(job.events("started")) == size, "a survivor was restarted"
    return job


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.quick), 1])
def test_a_death_in_every_phase(tmp_path, rank):
    faults = [[rank, 3 + 3 * at, phase, "SIGKILL"] for at, phase in enumerate(TRAINING)]
    job = survive(tmp_path, 8, [*faults, [rank, 19, "finish", "SIGKILL"]], steps=20)
    assert f"(rank {rank}) on localhost was killed by SIGKILL" in job.output
    assert "going on with 7 ranks, from commit 3" in job.output


@pytest.mark.parametrize("phase", RECOVERY)
def test_a_second_death_during_recovery(tmp_path, phase):
    survive(tmp_path, 4, [[2, 4, "saved", "SIGKILL"], [0, 4, phase, "SIGKILL"]], steps=8)


@pytest.mark.parametrize("seed", range(3))
def test_a_seeded_schedule(tmp_path, seed):
    rng = random.Random(seed)
    faults = []
    for step in sorted(rng.sample(range(2, 30, 4), 2)):
        first, second = rng.sample(range(3), 2)
        how = rng.choice(["SIGKILL", "SIGSEGV", "SIGTERM"])
        faults.append([first, step, rng.choice(TRAINING), how])
        faults.append([second, step, rng.choice(RECOVERY), "SIGKILL"])
    survive(tmp_path, 6, faults, steps=36, every=rng.choice([1, 3]))


def test_an_exception_retires_one_worker(tmp_path):
    job = survive(tmp_path, 3, [[0, 2, "compute", "raise"]], steps=5)
    assert "worker 0 (rank 0) on localhost raised ZeroDivisionError: planned" in job.output
    assert job.output.count("Traceback") == 1


def test_frozen_ranks_are_retired_in_training_and_in_recovery(tmp_path):
    faults = [[0, 3, "collective", "SIGSTOP"], [2, 3, "restore", "SIGSTOP"]]
    faults += [[0, 6, "compute", "SIGKILL"]]
    job = survive(tmp_path, 5, faults, steps=9, env=QUICK)
    assert len(re.findall("horovodrun: .* is frozen", job.output)) == 2


def test_a_rank_that_freezes_while_the_others_wait_for_a_new_group(tmp_path):
    with Job(tmp_path, "-np", 3, "--min-np", 1, env=QUICK) as job:
        first, second, third = job.settled(3)
        os.kill(second, signal.SIGSTOP)
        os.kill(first, signal.SIGKILL)
        assert job.settled(1) == [third]
        job.check_replicas()
        assert "worker 1 (rank 1) on localhost is frozen" in job.output


def test_a_slot_comes_back_after_its_cooldown_with_the_same_local_rank(tmp_path):
    with Job(tmp_path, "-np", 3, "--min-np", 3, "--blacklist-cooldown-range", 1, 1) as job:
        first, *survivors = job.settled(3)
        os.kill(first, signal.SIGKILL)
        job.until(lambda: not runs(first))
        *kept, new = job.settled(3)
        assert kept == survivors
        # It would otherwise choose a GPU that a survivor has.
        assert [e["local"] for e in job.events("started") if e["pid"] == new] == [0]
        assert len(job.check_replicas()) == 3


def test_a_job_that_was_wholly_killed_resumes_from_its_folder(tmp_path):
    commits = tmp_path / "commits"
    settings = {"commits": str(commits), "steps": 12, "await_writes": True}
    faults = [[0, 3, "write", "SIGKILL"], [0, 7, "compute", "SIGKILL"]]
    with Job(tmp_path / "first", "-np", 3, "--min-np", 2, faults=faults, **settings) as job:
        assert "only 1 of the 2 workers" in job.cause()
    older, newest = sorted(commits.iterdir())
    assert (older.name, newest.name) == ("commit-000000006.hvdp", "commit-000000007.hvdp")
    newest.write_bytes(newest.read_bytes()[:-40])
    with Job(tmp_path / "second", "-np", 4, **settings) as job:  # not even elastic
        assert [event["step"] for event in job.check_replicas()] == [12] * 4
        assert [event["step"] for event in job.events("resumed")] == [6] * 4
        assert f"{newest} is torn or truncated, so the job falls back to {older.name}" in job.output


def test_a_short_soak(tmp_path):
    assert soak(tmp_path, kills=6, seed=1)["kills"] == 6
