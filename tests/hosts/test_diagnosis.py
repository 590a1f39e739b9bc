"""Frozen ranks, held GILs and cut links on other hosts than the launcher's."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.diagnostics.support import QUICK, line_of, running
from tests.hosts.test_ssh import wait_until_empty

IMPATIENT = {**QUICK, "HVDP_SILENCE_SECONDS": "3"}


def under_mpirun(cluster, env):
    settings = {"plm_rsh_args": "-o StrictHostKeyChecking=accept-new"}
    settings |= dict.fromkeys(("oob_tcp_if_include", "btl_tcp_if_include"), "10.77.0.0/24")
    words = [Path(sys.executable).with_name("mpiexec"), "--allow-run-as-root", "--bind-to", "none"]
    words += [word for pair in settings.items() for word in ("--mca", *pair)]
    names = [*env, "RELEASE", *({"PYTHONPATH"} & os.environ.keys())]
    words += [word for name in names for word in ("-x", name)]
    return cluster.hosts[0].command(*words, "--host", "host0,host1", "-n", 2)


def test_a_held_gil_on_another_host_is_no_cut_link(cluster, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    env = {**IMPATIENT, "RELEASE": str(tmp_path / "pipe")}
    with running(under_mpirun(cluster, IMPATIENT), "slow", "gil", env=env) as run:
        run.wait_for("rank 1 on host1 is alive, in one long call that holds the GIL:")
        run.wait_for(f"line {line_of('holds the GIL')}, in slow")
        run.wait_for_stall(4)
        (tmp_path / "pipe").write_text("x")
        assert run.finish() == 0
    wait_until_empty(cluster)


def test_a_frozen_rank_on_another_host_is_named(cluster):
    command = cluster.horovodrun_command([1, 1, 0], "--mpi")
    with running(command, "slow", "stop", env=IMPATIENT) as run:
        output = run.wait_for("rank 1 on host1 is frozen")
        os.kill(int(re.search(r"process (\d+) is stopped", output)[1]), signal.SIGCONT)
        assert run.finish() == 0
    wait_until_empty(cluster)


@pytest.mark.parametrize("kind", ["horovodrun", "mpirun"])
def test_a_host_that_is_cut_off_ends_the_job(cluster, kind):
    command = cluster.horovodrun_command([1, 1, 0], "--mpi")
    command = under_mpirun(cluster, IMPATIENT) if kind == "mpirun" else command
    with running(command, "train", env=IMPATIENT) as run:
        run.wait_for("training")
        with cluster.hosts[1].firewall("drop"):
            run.wait_for("the job failed: host host1 (rank 1) has not answered for 3 s")
            assert kind == "mpirun" or run.finish() == 1
        assert run.finish() != 0
    wait_until_empty(cluster)


def test_a_cut_between_two_hosts_that_both_reach_the_launcher(cluster):
    """Under MPI. The elastic tests cut such a link under Gloo."""
    with running(cluster.horovodrun_command([0, 1, 1], "--mpi"), "train", env=IMPATIENT) as run:
        run.wait_for("training")
        with cluster.hosts[2].firewall(f"ip saddr {cluster.hosts[1].address} drop"):
            assert re.match("the link between host[12] and host[12] is cut", run.verdict()[0])
    wait_until_empty(cluster)
