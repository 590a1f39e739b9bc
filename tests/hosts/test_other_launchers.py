"""torchrun and Ray. Both listen on every interface, so they run inside the namespaces."""

import os
import subprocess
import sys
from pathlib import Path

from tests.launch.support import RANK, reports, wait_until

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


def test_ray(cluster):
    env = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/dev/shm"}
    done = cluster.hosts[2].run(PYTHON, Path(__file__).with_name("on_ray.py"), env=env, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "all checks passed" in done.stdout
