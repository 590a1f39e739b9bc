"""Whole jobs get SIGTERM, under each launcher, and must lose no step that they committed."""

import os
import signal
import subprocess

import numpy as np
import psutil
import pytest
import yaml

import hvdp
from ci.soak import soak_with_torch
from tests.elastic.forking import Server
from tests.elastic.support import Job, runs
from tests.harness import ROOT

# Slurm's part: it starts the tasks, and reports the highest exit code. SIGTERM makes it kill them.
SRUN = """#!/bin/bash
on_term='kill -KILL $first $second'
while [[ $1 == --* ]]; do
    [[ $1 == --version ]] && exit 0
    [[ $1 == --ignore-signals=TERM ]] && on_term='' && [[ $SRUN_IS_OLD ]] && exit 255
    shift
done
export SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NUM_TASKS=2
SLURM_PROCID=0 "$@" & first=$!
SLURM_PROCID=1 "$@" & second=$!
trap "$on_term" TERM
wait $second; code=$?
wait $first; other=$?
exit $((code > other ? code : other))
"""


@pytest.fixture
def rarely(tmp_path):
    """No write falls due, so whatever is in the folder is there because of the signal."""
    return {"commits": str(tmp_path / "commits"), "write_every": 10**6}


@pytest.fixture(scope="module")
def server():
    with Server() as running:
        yield running


@pytest.mark.parametrize("target", ["the launcher", "one rank", "every process under mpirun"])
def test_a_fixed_job_writes_its_newest_commit_and_exits(tmp_path, rarely, target):
    flags = ["-np", 2, "--mpi"] if "mpirun" in target else ["-np", 3]
    with Job(tmp_path, *flags, **rarely) as job:
        pids = job.settled(flags[1])
        if target == "the launcher":
            job.launcher.terminate()
        elif target == "one rank":
            os.kill(pids[2], signal.SIGTERM)
        else:
            job.signal_everything(signal.SIGTERM)
        step = job.check_stopped()["step"]
        assert job.output.count(f"After SIGTERM, commit {step} is in") == 1
        assert "failed" not in job.output


def test_some_ranks_retire_and_a_survivor_writes_what_a_dead_rank_0_has_not(tmp_path, rarely):
    flags = ["-np", 3, "--min-np", 2, "--blacklist-cooldown-range", 999, 999]
    with Job(tmp_path, *flags, **rarely) as job:
        first, *others = job.settled(3)
        os.kill(first, signal.SIGTERM)
        job.until(lambda: "worker 0 on localhost has left after SIGTERM" in job.output)
        assert job.settled(2) == others
        os.kill(others[0], signal.SIGKILL)
        job.until(lambda: "only 1 of the 2 workers" in job.output)
        os.kill(others[1], signal.SIGTERM)  # which is waiting for a new group
        job.check_stopped()
        assert job.events("written")[-1]["pid"] == others[1]


def test_the_slurm_example_requeues_and_resumes(tmp_path, rarely):
    for name, text in {"srun": SRUN, "scontrol": '#!/bin/sh\necho "scontrol $*"\n'}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HVDP_RENDEZVOUS_DIR": str(tmp_path)}
    env |= {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "1"}
    rarely |= {"env": env, "launcher": lambda *words: ["bash", "examples/slurm.sbatch", *words]}
    with Job(tmp_path / "first", **rarely) as job:
        for pid in job.settled(2):
            os.kill(pid, signal.SIGTERM)
        step = job.check_stopped()["step"]
        assert job.output.endswith("scontrol requeue 7\n")
    with Job(tmp_path / "cancelled", **rarely) as job:
        job.settled(2)
        job.signal_everything(signal.SIGTERM)
        step = job.check_stopped()["step"]
        assert "scontrol" not in job.output
    env["SRUN_IS_OLD"] = "1"
    with Job(tmp_path / "last", steps=step + 3, **rarely) as job:
        job.check_replicas()
        assert [event["step"] for event in job.events("resumed")] == [step] * 2
        assert "scontrol" not in job.output


def test_the_mpijobs_hook_holds_a_worker_until_its_ranks_have_saved(tmp_path, rarely):
    spec = yaml.safe_load((ROOT / "examples/mpijob.yaml").read_text())["spec"]
    (worker,) = spec["mpiReplicaSpecs"]["Worker"]["template"]["spec"]["containers"]
    *shell, script = worker["lifecycle"]["preStop"]["exec"]["command"]
    first_line, rest = script.split("\n", 1)
    assert first_line == "cd /proc" and "/proc" not in rest
    with Job(tmp_path, "-np", 2, **rarely) as job:
        ranks = job.settled(2)
        # A pod sees only its own processes, and so must the hook here.
        (pod := tmp_path / "proc").mkdir()
        for process in psutil.Process(job.launcher.pid).children(recursive=True):
            (pod / str(process.pid)).symlink_to(f"/proc/{process.pid}")
        subprocess.run([*shell, rest], cwd=pod, timeout=60, check=True)
        assert not any(map(runs, ranks))
        job.check_stopped()


def test_sharded_gradients_go_on_after_deaths_in_backward_and_in_the_update(tmp_path, server):
    from tests.elastic.on_shards import norms_in_one_process

    faults = [[1, 4, "backward", "SIGKILL"], [0, 9, "update", "SIGKILL"]]
    settings = {"worker": "on_shards", "server": server, "options": {"shard_gradients": True}}
    with Job(tmp_path, "-np", 4, "--min-np", 2, faults=faults, steps=14, **settings) as job:
        first, second = job.end()
        assert {(e["step"], e["size"]) for e in job.events("resumed")} == {(0, 4), (4, 3), (9, 2)}
    assert first["norm"] == second["norm"]
    expected = norms_in_one_process(bytes.fromhex(first["history"]))
    np.testing.assert_allclose(first["norm"], expected[13], rtol=1e-12)


def test_a_short_soak_with_signals_during_writes(tmp_path, server):
    events = [("pre-empt some", True, 1), ("kill", True, 2), ("pre-empt all", True, 3)]
    assert soak_with_torch(tmp_path, events, server, pause=0.02)["launches"] == 2


def test_ranks_that_stop_do_not_take_the_caller_of_run_with_them():
    with pytest.raises(RuntimeError, match="stopped by SIGTERM"):
        hvdp.run(lambda: os._exit(143), num_proc=1)


@pytest.mark.parametrize("flags", [(), ("--min-np", 1)])
def test_a_stop_whose_last_write_fails_fails_the_job(tmp_path, rarely, flags):
    with Job(tmp_path, "-np", 2, *flags, **rarely) as job:
        job.settled(2)
        os.rmdir(rarely["commits"])
        job.launcher.terminate()
        assert job.launcher.wait(150) == 1
        assert "The last commit could not be written" in job.output
