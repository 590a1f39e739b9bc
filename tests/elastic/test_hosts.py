"""Elastic jobs over real ssh and Gloo, between network namespaces."""

import os
import signal

from tests.elastic.support import Job, runs
from tests.hosts.conftest import cluster  # noqa: F401

QUICK = {"HVDP_SILENCE_SECONDS": "3"}


def test_hosts_join_lose_their_link_and_leave(tmp_path, cluster):  # noqa: F811
    launcher, second, third = cluster.hosts
    with Job(tmp_path, "-np", 1, hosts="host1:1", env=QUICK, on=launcher) as job:
        (oldest,) = job.settled(1)
        job.offer("host2:1\nhost1:1\nhost0:1\nnowhere:1")
        assert job.settled(3)[0] == oldest
        assert "host nowhere: ssh failed" in job.output
        survivors = {pid for pid in job.settled(3) if pid != oldest}
        with second.firewall("drop"):
            job.until(lambda: "going on with 2 ranks" in job.output.partition("host host1")[2])
            job.until(lambda: not runs(oldest))
            assert set(job.settled(2)) == survivors
        job.offer("host2:1")
        assert set(job.settled(1)) <= third.pids()
        job.check_replicas()


def test_deaths_while_gloo_connects_and_a_cut_between_two_workers(tmp_path, cluster):  # noqa: F811
    launcher, second, third = cluster.hosts
    flags = ["-np", 4, "--min-np", 1, "-H", "host1:1,host2:3"]
    faults = [[1, 0, "gloo", "SIGKILL"]]
    with Job(tmp_path, *flags, env=QUICK, faults=faults, on=launcher) as job:
        first, _, middle, last = job.settled(4)
        os.kill(last, signal.SIGKILL)
        job.until(lambda: job.events("fault"))
        assert job.settled(2) == [first, middle]
        with third.firewall(f"ip saddr {second.address} drop"):
            assert job.settled(1) == [first]
        assert "the link between host" in job.output
        job.check_replicas()
