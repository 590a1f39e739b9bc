"""Ranks that get into trouble. They load no framework; the first argument picks the trouble."""

import ctypes
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from hvdp.core import calls, ops, runtime
from hvdp.core.collectives import Allreduce
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.gradients.join import join


def allreduce(name=None, process_set=global_process_set, wait=True):
    comm = runtime.communicator(process_set)
    request = calls.start(comm, Allreduce(comm, [np.ones(4)], op=ops.Sum), "allreduce", name)
    return calls.wait(request)[0][0] if wait else request  # the wait


def start():
    runtime.init()
    calls.barrier()
    return runtime.rank(), runtime.rank() == runtime.size() - 1


def until_released():
    while not Path(os.environ["RELEASE"]).exists():
        time.sleep(0.02)


def say(text):
    sys.stdout.write(f"{text}\n")
    sys.stdout.flush()


def uneven(ending):
    """Three batches on rank 0 and five on the others."""
    rank, _ = start()
    for _ in range(5 if rank else 3):
        allreduce("gradient")
    if ending == "join":
        say(f"last {join()}, then {allreduce()}")
    elif ending == "evaluate":
        calls.allgather_object(0.5, "accuracy")  # the evaluation
    elif ending == "fail":
        sys.exit(3)
    elif ending == "vanish" and rank == 0:
        os._exit(0)


def crosswise():
    """Each rank waits in a process set that the next one has not come to, beside idle threads."""
    pairs = [ProcessSet([rank, (rank + 1) % 3]) for rank in range(3)]
    runtime.init(process_sets=pairs)
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    pool = ThreadPoolExecutor()
    pool.submit(int).result()
    allreduce("pair", pairs[runtime.rank()])


def rescued():
    """What the main threads wait for comes, late, from a second thread on each rank."""
    rank, _ = start()

    def rescue():
        until_released()
        allreduce(f"from{1 - rank}")

    threading.Thread(target=rescue, name="rescuer").start()
    say(f"sum {allreduce(f'from{rank}')}")


def skip():
    """The last rank leaves out one allreduce, and goes on with something else."""
    _, last = start()
    if not last:
        allreduce()
    time.sleep(600)  # something else


def slow(how):
    """The last rank is held up until the test releases it."""
    rank = int(os.environ.get("HOROVOD_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    if how == "init" and rank == 1:
        until_released()
    _, last = start()
    if last and how == "step":
        until_released()  # slow step
    elif last and how == "gil":
        pipe = os.open(os.environ["RELEASE"], os.O_RDWR)
        read, byte = ctypes.PyDLL(None).read, ctypes.create_string_buffer(1)
        assert read(pipe, byte, 1) == 1  # holds the GIL
    elif last and how == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    say(f"sum {allreduce('late')}")


def end(how):
    """The last rank ends while the others train."""
    _, last = start()
    if last and how == "raise":
        raise KeyError("no such sample")
    if how == "hook":  # as libraries for prettier tracebacks do
        sys.excepthook = traceback.print_exception
    if last and how in ("hook", "finally"):
        try:
            raise KeyError("no such sample")
        finally:
            if how == "finally":
                runtime.shutdown()
    if last and how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if last:
        try:
            sys.exit(4)
        except SystemExit:
            calls.barrier()  # an exit that is caught is none
        sys.exit("the disk is full")
    calls.barrier()
    time.sleep(600)


def train():
    start()
    for step in itertools.count():
        allreduce("gradient")
        if step == 20:
            say("training")
        time.sleep(0.05)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
