"""Troubles a running job at random, and checks that nothing is lost or leaked.

python -m ci.soak --events 1000   PyTorch ranks, and every kind of trouble
python -m ci.soak --kills 100     NumPy ranks in one job: recovery times, and leaks
"""

import argparse
import collections
import os
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from hvdp.elastic.folder import CommitFolder
from tests.elastic.forking import Server
from tests.elastic.on_numpy import RECORD
from tests.elastic.support import Job, runs
from tests.launch.support import is_gone, wait_until

SLOTS = 4
OTHER_SLOTS = (3, 5, 6)
# How often each is drawn. The job goes on after the first kinds, and is started anew after these.
TROUBLES = {"kill": 28, "kill two": 10, "freeze": 8, "resize": 14, "pre-empt some": 28}
ENDINGS = {"pre-empt launcher": 3, "pre-empt ranks": 3, "pre-empt all": 4, "kill all": 2}
OPTIONS = ({}, {"shard_optimizer": True}, {"shard_gradients": True})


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


def show_progress(count):
    if count % 25 == 0:
        print(f"{time.strftime('%X')} {count} events", flush=True)


def draw_events(count, seed):
    """Each is a kind, whether it strikes during a write, and a seed for its details."""
    rng, weights = random.Random(seed), TROUBLES | ENDINGS
    kinds = rng.choices(list(weights), list(weights.values()), k=count)
    return [(kind, rng.random() < 0.25, rng.getrandbits(32)) for kind in kinds]


def strike(job, kind, in_write, rng):
    """Replacements for earlier victims may still be starting. One holder of the state is spared."""
    if kind == "pre-empt ranks":  # a newcomer would take over from them
        pids = job.settled(int((job.folder / "hosts").read_text().partition(":")[2]))
    else:
        pids = job.settled(*range(3, max(OTHER_SLOTS) + 1))
    victims = rng.sample(pids, rng.choice([1, 2]) if kind == "pre-empt some" else 2)
    if in_write:
        writer = job.hold_a_write()
        victims = [writer, *(pid for pid in victims[1:] if pid != writer)]
    time.sleep(rng.uniform(0, 0.1))
    stand_ins = {event["pid"]: event["stand_in"] for event in job.events("started")}
    if kind in ("kill", "kill two", "pre-empt some"):
        victims = victims[:1] if kind == "kill" else victims
        for victim in victims:
            os.kill(victim, signal.SIGTERM if kind == "pre-empt some" else signal.SIGKILL)
            time.sleep(rng.uniform(0, 0.02))  # the second falls into the recovery from the first
    elif kind == "freeze":
        victims = victims[:1]
        for pid in (victims[0], stand_ins[victims[0]]):
            os.kill(pid, signal.SIGSTOP)
    elif kind == "resize":
        slots = rng.choice([each for each in (SLOTS, *OTHER_SLOTS) if each != len(pids)])
        job.offer(f"localhost:{slots}")
    elif kind == "pre-empt launcher":
        job.launcher.terminate()
    elif kind == "pre-empt ranks":
        # One after the other, so that the later signals fall into a regrouping.
        for pid in rng.sample(pids, len(pids)):
            os.kill(pid, signal.SIGTERM)
            time.sleep(rng.uniform(0, 0.05))
    else:
        job.signal_everything(signal.SIGKILL if kind == "kill all" else signal.SIGTERM)
    time.sleep(rng.uniform(0, 0.3) * in_write)
    (job.folder / "hold").unlink(missing_ok=True)
    if kind == "resize":
        job.settled(slots)
    elif kind in TROUBLES:
        job.until(lambda: not any(map(runs, victims)))


def check_ending(job, kind, commits):
    """Returns the commits that count: SIGKILL to everything may lose those not yet written."""
    if kind != "kill all":
        job.check_stopped()
        return job.events("committed")
    job.launcher.wait()
    wait_until(lambda: not any(runs(event["pid"]) for event in job.events("started")))
    number, _ = CommitFolder(commits).read() or (0, None)
    assert all(event["number"] <= number for event in job.events("written"))
    return [event for event in job.events("committed") if event["step"] <= number]


def soak_with_torch(folder, events, server, pause=0.1, progress=lambda count: None):
    """One training run, over many launches. Each shards its optimizer in another way."""
    from tests.elastic.on_shards import norms_in_one_process

    commits, left, committed, done = Path(folder, "commits"), events[::-1], [], None
    tally = collections.Counter()
    flags = ["-np", SLOTS, "--min-np", 2, "--blacklist-cooldown-range", 1, 1]
    settings = {"worker": "on_shards", "server": server, "hosts": f"localhost:{SLOTS}"}
    settings |= {"commits": str(commits), "write_every": 4, "pause": pause}
    settings["env"] = {"HVDP_SILENCE_SECONDS": "2"}
    while not done:
        tally["launches"] += 1
        options = OPTIONS[-tally["launches"] % len(OPTIONS)]
        with Job(Path(folder, str(tally["launches"])), *flags, options=options, **settings) as job:
            kind = None
            while left and kind not in ENDINGS:
                kind, in_write, seed = left.pop()
                strike(job, kind, in_write, random.Random(seed))
                tally.update({kind: 1, "during a write": in_write})
                progress(len(events) - len(left))
            if kind in ENDINGS:
                committed += check_ending(job, kind, commits)
            else:
                job.settled(*range(2, max(OTHER_SLOTS) + 1))
                done = job.end()
                committed += job.events("committed")
            assert not any(runs(event["pid"]) for event in job.events("started"))
            assert "[E hvdp]" not in job.output and " E hvdp]" not in job.output
            tally["joins"] += len(job.events("started")) - SLOTS
    assert len({(event["norm"], event["history"]) for event in done}) == 1
    assert sorted(path.suffix for path in commits.iterdir()) == [".hvdp", ".hvdp"]
    history = bytes.fromhex(done[0]["history"])
    norms, worst = norms_in_one_process(history), 0.0
    assert len({(commit["step"], commit["norm"]) for commit in committed}) == len(
        {commit["step"] for commit in committed}
    ), "replicas differ"
    for commit in committed:
        end = commit["step"] * RECORD.size
        assert history[end - RECORD.size : end].hex() == commit["record"], "a commit was lost"
        worst = max(worst, abs(commit["norm"] / norms[commit["step"] - 1] - 1))
    np.testing.assert_array_less(worst, 1e-10)
    return {**tally, "steps": len(norms), "largest relative error": worst}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument("--events", type=int)
    size.add_argument("--kills", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.kills:
            print(soak(scratch, options.kills, options.seed))
        else:
            with Server() as forker:
                drawn = draw_events(options.events, options.seed)
                print(soak_with_torch(scratch, drawn, forker, progress=show_progress))
