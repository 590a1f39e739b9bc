"""Ranks that have nothing but environment variables, and processes that must not be alone."""

import contextlib
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hvdp.control.environment import Launcher, detect_launcher, get_env_rank_and_size
from hvdp.control.rank.job import join_job
from tests.harness import run_command
from tests.launch.support import RANK, hiding, last_line, listening_addresses, reports, wait_until

MASTER = "MASTER_ADDR=localhost MASTER_PORT=1"


def parse(variables):
    return dict(word.split("=") for word in variables.split())


@pytest.fixture
def set_variables(monkeypatch):
    return lambda variables: [monkeypatch.setenv(*pair) for pair in parse(variables).items()]


@pytest.fixture
def place():
    """Gives each rank's variables, for a port that is free."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return lambda rank, size: parse(
        f"RANK={rank} WORLD_SIZE={size} MASTER_ADDR=localhost MASTER_PORT={port}"
    )


def start(action, environments):
    def run(env):
        return run_command([sys.executable, RANK, *action.split()], env=env, timeout=100)

    with ThreadPoolExecutor(len(environments)) as pool:
        return list(pool.map(run, environments))


def reports_of(ranks):
    assert [done.returncode for done in ranks] == [0] * len(ranks), [d.stderr for d in ranks]
    return reports("".join(done.stdout for done in ranks))


@contextlib.contextmanager
def waiting_rank(variables):
    command, env = [sys.executable, RANK, "describe"], os.environ | variables
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("without_torch", [(0, 1, 2), (0,), (2,)], ids=str)
def test_rank_and_master_are_a_launcher(place, tmp_path, without_torch):
    bare = hiding(tmp_path, "torch", "mpi4py")
    ranks = start("reduce", [place(r, 3) | (bare if r in without_torch else {}) for r in range(3)])
    found = [(r["local_rank"], r["totals"], r["transport"]) for r in reports_of(ranks)]
    assert found == [(rank, [6], "shared memory") for rank in range(3)]


def test_a_child_neither_hangs_nor_trains_alone(place):
    for rank, report in enumerate(reports_of(start("parent", [place(r, 2) for r in range(2)]))):
        assert f"Rank {rank} is already taken" in report["again"]
        assert report["nested"] == 2


def test_a_death_ends_the_other_ranks(place):
    ranks = start("abandon", [place(rank, 3) for rank in range(3)])
    assert all(done.returncode == 1 and "no such sample" in done.stderr for done in ranks)


def test_rank_0_listens_on_loopback_and_a_wrong_size_is_named(place):
    with waiting_rank(place(0, 2)) as first:
        (wrong,) = start("describe", [place(1, 3)])
        assert "WORLD_SIZE is 3 on rank 1, but 2 on rank 0" in last_line(wrong)
        family = [psutil.Process(first.pid), *psutil.Process(first.pid).children()]
        assert wait_until(lambda: listening_addresses(family)) == {"127.0.0.1"}
        (twin,) = start("describe", [place(0, 2)])
        assert "cannot listen on MASTER_PORT" in last_line(twin)


def test_a_missing_rank_0_is_named(place):
    limit = {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "0.5"}
    (done,) = start("describe", [place(1, 2) | limit])
    assert done.returncode == 1 and done.stderr.count("for rank 0 to call hvd.init()") == 2


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("WORLD_SIZE=2", "without RANK and MASTER_ADDR and MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost", "without MASTER_PORT"),
        (f"RANK=2 WORLD_SIZE=2 {MASTER}", "not a rank and a size"),
        (f"RANK=0 WORLD_SIZE=two {MASTER}", "not a rank and a size"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=http", "not a port"),
        (f"RANK=1 {MASTER}", "RANK=1, this process is one of several"),
        ("RANK=0 WORLD_SIZE=2 PMI_RANK=0 PMI_SIZE=1", "cannot meet"),
        ("HOROVOD_RANK=1", "one of several"),
        ("OMPI_COMM_WORLD_RANK=1", "one of several"),
        ("PMI_RANK=1", "one of several"),
        ("MV2_COMM_WORLD_SIZE=2", "not a rank and a size"),
        ("SLURM_STEP_NUM_TASKS=2", "one of several"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2", "one of several"),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_STEP_ID=0", "SLURM_NTASKS=2"),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PALS_RANKID=1", "one of several"),
    ],
)
def test_half_a_launcher_is_an_error(set_variables, variables, message):
    set_variables(variables)
    with pytest.raises(ValueError, match=message):
        join_job()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", "do not match"),
        ("PALS_RANKID=1", "one of several"),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=2", "one of several"),
        ("ALPS_APP_PE=1", "one of several"),
    ],
)
def test_an_mpi_that_does_not_know_the_launcher_is_an_error(variables, message):
    (done,) = start("describe", [parse(variables)])
    assert message in done.stderr and done.returncode and reports(done.stdout) == []


@pytest.mark.parametrize(
    "variables",
    [
        "RANK=0 WORLD_SIZE=1",
        "RANK=-1 WORLD_SIZE=-1 LOCAL_RANK=-1",
        "RANK= WORLD_SIZE=",
        MASTER,
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8",
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=4294967290",
        "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1",
        "TORCHELASTIC_RUN_ID=x RANK=0 WORLD_SIZE=1 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4",
    ],
)
def test_a_single_process_is_a_job_of_one(set_variables, variables):
    set_variables(variables)
    assert join_job().size == 1


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", ("env://", 1, 4)),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", ("env://", 1, 4)),
        ("PALS_RANKID=1", ("env://", 1, 4)),
        ("SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=4", ("srun", 2, 4)),
        ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8", ("mpirun", 5, 8)),
    ],
)
def test_the_four_variables_yield_to_another_launchers_ranks(set_variables, variables, expected):
    set_variables(f"RANK=1 WORLD_SIZE=4 {MASTER} {variables}")
    assert detect_launcher() == Launcher(*expected)
    assert get_env_rank_and_size() == expected[1:]
