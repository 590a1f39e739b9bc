"""The backend of torch.distributed across hosts."""

import re
import sys

from tests.harness import ROOT


def test_every_collective_on_two_hosts(cluster):
    done = cluster.horovodrun([2, 1, 0], sys.executable, "-m", "tests.hosts.on_backend", cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert sorted(re.findall("found (.*)", done.stdout)) == [
        f"{places} 10.77.0.1 shared memory + Gloo" for places in ("0 0 0", "1 1 0", "2 0 1")
    ]
