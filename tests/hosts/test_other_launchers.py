"""Other launchers. They listen on every interface, so they run inside the namespaces."""

import os
import subprocess
import sys
from pathlib import Path

from tests.harness import horovodrun
from tests.launch.support import RANK, hiding, reports, wait_until

PYTHON = sys.executable


def test_torchrun_on_two_hosts(cluster):
    nodes = []
    for index, slots in enumerate([2, 1]):
        place = ["--nnodes", 2, "--node-rank", index, "--nproc-per-node", slots]
        words = [PYTHON, "-m", "torch.distributed.run", *place, "--master-addr", "host0"]
        command = cluster.hosts[index].command(*words, RANK, "describe")
        nodes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    found = reports("".join(node.communicate()[0] for node in nodes))
    assert [node.returncode for node in nodes] == [0, 0]
    assert [(r["local_size"], r["address"]) for r in found] == [
        (2, "10.77.0.1"),
        (2, "10.77.0.1"),
        (1, "10.77.0.2"),
    ]
    wait_until(lambda: not any(host.pids() for host in cluster.hosts))


def test_rank_and_master_variables_on_two_hosts(cluster):
    """As on Kubernetes, where each pod runs plain Python and none has LOCAL_RANK."""
    ranks = []
    for rank, host in enumerate([0, 1, 0]):
        place = [f"RANK={rank}", "WORLD_SIZE=3", "MASTER_ADDR=host0", "MASTER_PORT=29500"]
        command = cluster.hosts[host].command("env", *place, PYTHON, RANK, "reduce")
        ranks.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    found = reports("".join(rank.communicate()[0] for rank in ranks))
    assert [(r["local_rank"], r["totals"]) for r in found] == [(0, [6]), (0, [6]), (1, [6])]
    assert {r["transport"] for r in found} == {"shared memory + Gloo"}
    wait_until(lambda: not any(host.pids() for host in cluster.hosts))


def test_the_port_is_shared_with_torch_distributed(cluster):
    place = ["WORLD_SIZE=2", "MASTER_ADDR=localhost", "MASTER_PORT=29500", "GLOO_SOCKET_IFNAME=lo"]
    commands = (["env", f"RANK={rank}", *place, PYTHON, RANK, "beside_torch"] for rank in range(2))
    ranks = [
        subprocess.Popen(cluster.hosts[0].command(*words), stdout=subprocess.PIPE, text=True)
        for words in commands
    ]
    found = reports("".join(rank.communicate()[0] for rank in ranks))
    assert [(r["rank"], r["size"]) for r in found] == [(0, 2)] * 3 + [(1, 2)] * 3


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
