"""What the workers of these tests share: a diary of events, and faults that strike once."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import hvdp.core.engine
from hvdp.control.rank.job import JoinedJob
from hvdp.core import runtime

FOLDER = Path(os.environ["TEST_FOLDER"])
SETTINGS = json.loads(os.environ["TEST_SETTINGS"])
_diary = os.open(FOLDER / f"diary.{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
_place = {"rank": None, "step": -1}


def note(kind, **fields):
    event = {"kind": kind, "pid": os.getpid(), "time": time.time(), **fields}
    os.write(_diary, json.dumps(event).encode() + b"\n")


def reach(step):
    _place.update(rank=runtime.rank(), step=step)


def phase(name):
    """A fault is [rank, step, phase, how]. In recovery, rank and step are those from before it."""
    for index, (rank, step, its_phase, how) in enumerate(SETTINGS.get("faults", ())):
        if (its_phase, rank) == (name, _place["rank"]) and _place["step"] >= step:
            try:
                (FOLDER / f"fault.{index}").touch(exist_ok=False)
            except FileExistsError:
                continue
            note("fault", index=index)
            if how == "raise":
                raise ZeroDivisionError("planned")
            if how == "exit":
                sys.exit(0)
            os.kill(os.getpid(), signal.Signals[how])


def before(owner, method, name):
    original = getattr(owner, method)

    def hooked(*args, **kwargs):
        phase(name)
        return original(*args, **kwargs)

    setattr(owner, method, hooked)


def resumed(step):
    note("resumed", step=step, rank=runtime.rank(), size=runtime.size(), local=runtime.local_rank())


def pause_if_planned(step, state):
    """`pauses` has pairs of a step and a size: there the job waits until it has that many ranks."""
    while [at for at, size in SETTINGS.get("pauses", ()) if at == step and size != runtime.size()]:
        note("paused", step=step)
        time.sleep(0.1)
        state.check_host_updates()


def commit_as_planned(state):
    """While the file `hold` exists, a write stops short of giving its draft a name."""
    if "commits" not in SETTINGS:
        return
    state.commit_to(SETTINGS["commits"], SETTINGS.get("write_every", 1))
    replace = os.replace

    def held_up(draft, path):
        phase("write")
        if (FOLDER / "hold").exists():
            note("writing")
            while (FOLDER / "hold").exists():
                time.sleep(0.02)
        replace(draft, path)
        note("written", number=int(path.stem.removeprefix("commit-")))

    os.replace = held_up


def may_stop(step):
    """With `steps` unset, a job runs until the test says so. All ranks call."""
    if "steps" in SETTINGS:
        return step >= SETTINGS["steps"]
    time.sleep(0.01)
    return any(runtime.engine().gather("stop", (FOLDER / "stop").exists()))


before(hvdp.core.engine, "connect_with_tree", "init")
# Its address is out, and the others are about to wait for its connection.
_get = JoinedJob.get
JoinedJob.get = lambda job, key, *rest: ("/gloo/" in key and phase("gloo")) or _get(job, key, *rest)
