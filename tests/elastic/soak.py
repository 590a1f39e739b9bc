"""Kills and adds the ranks of a running job at random, and checks that nothing is lost or leaked.

python -m tests.elastic.soak --kills 100
"""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tests.elastic.support import Job, runs
from tests.launch.support import is_gone, wait_until

SLOTS = 4
OTHER_SLOTS = (3, 5, 6)


def holdings(pid):
    """A process's descriptors, threads and shared segments."""
    process, maps = psutil.Process(pid), Path(f"/proc/{pid}/maps").read_text()
    return process.num_fds(), process.num_threads(), maps.count("/memfd:hvdp (deleted)")


def least_holdings(pid):
    """The launcher briefly holds more whenever it runs the discovery script."""
    samples = [time.sleep(0.05) or holdings(pid) for _ in range(5)]
    return list(map(min, zip(*samples, strict=True)))


def kill(job, victims, pause):
    """Returns the seconds until all survivors were back in the training function."""
    survivors = {event["pid"] for event in job.group()} - set(victims)
    for victim in victims:
        time.sleep(pause if victim != victims[0] else 0)
        death = time.time()
        os.kill(victim, signal.SIGKILL)
    job.until(lambda: not any(map(runs, victims)))

    def back():
        times = [e["time"] for e in job.group() if e["pid"] in survivors and e["time"] > death]
        return len(times) == len(survivors) and max(times)

    return job.until(back) - death


def soak(folder, kills, seed):
    """One worker is spared, since leaks would show in it. It is never rank 0 for long."""
    rng, shared_files = random.Random(seed), set(os.listdir("/dev/shm"))
    flags = ["-np", SLOTS, "--min-np", 1, "--blacklist-cooldown-range", 1, 1]
    with Job(folder, *flags, hosts=f"localhost:{SLOTS}", every=3) as job:
        pids = job.settled(SLOTS)
        (agent,) = {psutil.Process(pid).ppid() for pid in pids}
        watched = [job.launcher.pid, agent, pids[2]]
        before = list(map(least_holdings, watched))
        killed, slots, delays = 0, SLOTS, []
        while killed < kills:
            time.sleep(rng.uniform(0, 0.05))
            # The second death falls into the recovery from the first.
            count = min(rng.choice([1, 1, 2]), kills - killed)
            victims = rng.sample([pid for pid in pids if pid not in watched], count)
            delays.append(kill(job, victims, rng.uniform(0, 0.01)))
            killed += count
            if rng.random() < 0.2:
                slots = rng.choice(OTHER_SLOTS) if slots == SLOTS else SLOTS
                job.offer(f"localhost:{slots}")
            pids = job.settled(slots)
        job.offer(f"localhost:{SLOTS}")
        job.settled(SLOTS)
        after = list(map(least_holdings, watched))
        family = psutil.Process(job.launcher.pid).children(recursive=True)
        done = job.check_replicas()
        wait_until(lambda: all(map(is_gone, family)), 10)
        assert len(done) == SLOTS
        for had, has in zip(before, after, strict=True):
            assert all(now <= then for then, now in zip(had, has, strict=True)), (before, after)
        assert not [name for name in set(os.listdir("/dev/shm")) - shared_files if "hvdp" in name]
        return {
            "kills": killed,
            "joins": len(job.events("started")) - SLOTS,
            "steps": done[0]["step"],
            "median recovery (s)": round(statistics.median(delays), 3),
            "longest recovery (s)": round(max(delays), 3),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(soak(scratch, options.kills, options.seed))
