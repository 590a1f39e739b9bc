"""Other launchers. They listen on every interface, so they run inside the namespaces."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.harness import ROOT, horovodrun, run_command
from tests.launch.support import RANK, hiding, reports, wait_until

PYTHON = sys.executable
SECRET = "HVDP_SECRET=what only these ranks know"


FAILING_ONCE = """
import os, pathlib, sys, time
from tests.launch.rank import describe, join_job
marker = pathlib.Path(sys.argv[1])
if not marker.exists():
    if join_job().rank < 2:
        time.sleep(600)
    marker.touch()
    raise KeyError("no such sample")
describe(os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


def reports_of(cluster, *ranks):
    """Each of `ranks` is the number of a host, and then the words to run there."""
    commands = [cluster.hosts[host].command(*words, cwd=ROOT) for host, *words in ranks]
    with ThreadPoolExecutor(len(commands)) as pool:
        ended = list(pool.map(run_command, commands))
    assert not any(done.returncode for done in ended), [done.stderr for done in ended]
    return reports("".join(done.stdout for done in ended))


def test_torchrun_on_two_hosts_that_count_a_restart_differently(cluster, tmp_path):
    torchrun = ["env", SECRET, PYTHON, "-m", "torch.distributed.run"]
    torchrun += ["--nnodes", 2, "--max-restarts", 1]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "host0", "--no-python"]
    script = [PYTHON, "-c", FAILING_ONCE, tmp_path / "failed"]
    nodes = [(at, *torchrun, "--nproc-per-node", n, *script) for at, n in enumerate([2, 1])]
    found = reports_of(cluster, *nodes)
    assert [(r["local_size"], r["address"], *r["arguments"]) for r in found] == [
        (2, "10.77.0.1", "0"),
        (2, "10.77.0.1", "0"),
        (1, "10.77.0.2", "1"),
    ]
    wait_until(lambda: not any(host.pids() for host in cluster.hosts))


def test_rank_and_master_variables_on_two_hosts_share_the_port_with_torch(cluster):
    """As on Kubernetes, where each pod runs plain Python and none has LOCAL_RANK."""
    rest = [SECRET, PYTHON, RANK, "beside_torch"]
    ranks = [(host, *four_variables(rank, 3), *rest) for rank, host in enumerate([0, 1, 0])]
    found = reports_of(cluster, *ranks)
    assert [(r["local_rank"], r["size"]) for r in found] == [(0, 3)] * 6 + [(1, 3)] * 3
    sums = [(r["totals"], r["transport"]) for r in found if "totals" in r]
    assert sums == [([6], "shared memory + Gloo")] * 3
    wait_until(lambda: not any(host.pids() for host in cluster.hosts))


def named(name):
    return ["unshare", "--uts", "sh", "-c", f'hostname {name} && exec "$@"', "sh"]


def four_variables(rank, size, master="host0"):
    return ["env", f"RANK={rank}", f"WORLD_SIZE={size}", f"MASTER_ADDR={master}", "MASTER_PORT=295"]


@pytest.mark.parametrize(
    "launcher", [[], ["TORCHELASTIC_RUN_ID=7", "LOCAL_WORLD_SIZE=1"]], ids=["variables", "torchrun"]
)
def test_every_rank_on_two_hosts_refuses_to_start_without_a_secret(cluster, tmp_path, launcher):
    rest = [*launcher, f"HOME={tmp_path}", "HVDP_SECRET=", "HOROVOD_STALL_CHECK_TIME_SECONDS=2"]
    rest += [PYTHON, RANK, "describe"]
    commands = [cluster.hosts[rank].command(*four_variables(rank, 2), *rest) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(run_command, commands):
            assert done.returncode == 1 and reports(done.stdout) == []
            assert "several hosts need a secret" in done.stderr and "HVDP_SECRET" in done.stderr
    wait_until(lambda: not any(host.pids() for host in cluster.hosts))


def test_one_host_needs_no_secret_and_outlasts_a_process_from_another(cluster, tmp_path):
    def command(host, rank):
        rest = [f"HOME={tmp_path}", "HVDP_SECRET=", PYTHON, RANK, "describe"]
        return cluster.hosts[host].command(*four_variables(rank, 2), *rest)

    with subprocess.Popen(command(0, 0), stdout=subprocess.PIPE, text=True) as first:
        assert "several hosts need a secret" in run_command(command(1, 1)).stderr
        with pytest.raises(subprocess.TimeoutExpired):
            first.wait(4)
        said = run_command(command(0, 1)).stdout + first.stdout.read()
    assert [report["size"] for report in reports(said)] == [2, 2]


def test_two_hosts_with_one_name_are_two(cluster):
    ranks = [
        (host, *named("twin"), *four_variables(rank, 3), SECRET, PYTHON, RANK, "describe")
        for rank, host in enumerate([0, 1, 0])
    ]
    found = [(r["local_rank"], r["address"][-1]) for r in reports_of(cluster, *ranks)]
    assert found == [(0, "1"), (0, "2"), (1, "1")]


def test_slurm_tasks_with_names_of_their_own_share_their_node(cluster, tmp_path):
    step = ["env", "SLURM_STEP_NUM_TASKS=3", f"HVDP_RENDEZVOUS_DIR={tmp_path}"]
    ranks = [
        (host, *named(f"box{rank}"), *step, f"SLURM_PROCID={rank}", PYTHON, RANK, "describe")
        for rank, host in enumerate([0, 1, 1])
    ]
    found = [(r["local_rank"], r["local_size"]) for r in reports_of(cluster, *ranks)]
    assert found == [(0, 1), (0, 2), (1, 2)]


@pytest.mark.parametrize(
    ("variables", "master", "first"),
    [
        ([], "localhost", "10.88.0.1"),
        ([], "host0", "10.77.0.1"),
        (["GLOO_SOCKET_IFNAME=lo,nothing"], "host0", "10.77.0.1"),
        (["GLOO_SOCKET_IFNAME=docker0"], "host0", "10.88.0.1"),
        (["GLOO_SOCKET_IFNAME=docker0", "HOROVOD_GLOO_IFACE=link0"], "localhost", "10.77.0.1"),
    ],
)
def test_pytorchs_variables_choose_the_network(cluster, variables, master, first):
    code = "from hvdp.control.net.network import offered_addresses as find; print(find()[0])"
    done = cluster.hosts[0].run(*four_variables(0, 2, master), *variables, PYTHON, "-c", code)
    assert done.stdout == f"{first}\n", done.stderr


def test_a_host_without_proc_uses_what_is_installed(cluster, tmp_path, mpich_python):
    hide_proc = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
    # Open MPI's wheel and UCX need /proc themselves.
    job = horovodrun("-np", 2, mpich_python, RANK, "reduce", python=mpich_python)
    env = {**os.environ, "MPIR_CVAR_CH4_NETMOD": "ofi"}
    for missing, transport in (("mpi4py", "Gloo"), ("torch", "MPI")):
        done = cluster.hosts[0].run(*hide_proc, *job, env=env | hiding(tmp_path, missing))
        found = [(r["transport"], r["totals"]) for r in reports(done.stdout)]
        assert found == [(transport, [3])] * 2 and done.returncode == 0, done.stderr


def test_ray(cluster):
    env = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/dev/shm"}
    done = cluster.hosts[2].run(PYTHON, Path(__file__).with_name("on_ray.py"), env=env, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "all checks passed" in done.stdout
