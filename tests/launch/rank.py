"""A rank for the launcher's tests. It loads no framework; its first argument picks what it does."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

from hvdp.control.rank.job import join_job
from hvdp.errors import PeerError


def report(job, **more):
    names = ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size", "hosts")
    facts = {name: getattr(job, name) for name in (*names, "backend", "address")}
    sys.stdout.write(f"report {json.dumps({**facts, 'pid': os.getpid(), **more})} end\n")
    sys.stdout.flush()


def describe(*arguments):
    """Joins twice with the same keys, which must not carry over."""
    for turn in ("first", "second"):
        job = join_job()
        job.put(str(job.rank), turn.encode())
        assert [job.get(str(rank), rank) for rank in range(job.size)] == [turn.encode()] * job.size
        total = job.mpi_comm and job.mpi_comm.allreduce(job.rank + 1)
        job.close()
    cpus = len(os.sched_getaffinity(0))
    report(
        job, total=total, cpus=cpus, arguments=arguments, cwd=os.getcwd(), note=os.getenv("NOTE")
    )


def reduce(*ranks):
    import numpy as np

    from hvdp.core import calls, ops, runtime
    from hvdp.core.collectives import Allreduce

    runtime.init(ranks)
    engine = runtime.engine()
    comm = engine.communicators[0]
    values = np.full(1 << 20, engine.job.rank + 1, np.float32)
    (total,) = calls.run(comm, Allreduce(comm, [values], op=ops.Sum), "allreduce", "values")
    report(engine.job, totals=np.unique(total).tolist(), transport=comm.transport.name)


def reduce_on_four_and_on_three():
    """Each time rank 2, the first on its host, also says how much that host has sent."""
    import psutil

    from hvdp.core import runtime

    rank = int(os.environ["HOROVOD_RANK"])
    for size in (4, 3) if rank < 3 else (4,):
        before = psutil.net_io_counters(pernic=True)
        reduce(*range(size))
        runtime.engine().gather("all have received", None)
        if rank == 2:
            after = psutil.net_io_counters(pernic=True)
            print(f"sent {after['link1'].bytes_sent - before['link1'].bytes_sent} bytes")
        runtime.shutdown()


def beside_torch():
    """torch.distributed takes MASTER_PORT after hvdp has had it, before it, and gives it back."""
    import torch.distributed

    from hvdp.core import runtime

    reduce()
    runtime.shutdown()
    torch.distributed.init_process_group("gloo")
    describe()
    torch.distributed.destroy_process_group()
    describe()


def parent():
    """Children inherit the rank's variables. One of them starts a job of its own."""
    job = join_job()
    launcher = ["-m", "hvdp", "run", "-np", "2", sys.executable]
    again, nested = (
        subprocess.run([sys.executable, *words], capture_output=True, text=True)
        for words in ([__file__, "describe"], [*launcher, __file__, "describe"])
    )
    report(job, again=again.stderr.splitlines()[-1], nested=nested.stdout.count('"size": 2'))
    job.close()


def abandon():
    """Rank 1 fails while the others wait for it."""
    job = join_job()
    if job.rank == 1:
        raise KeyError("no such sample")
    job.get("never", 1)


def fail(how):
    """The last rank fails while the others are busy with something that never ends."""
    job = join_job()
    if job.rank < job.size - 1:
        job.put(f"ready{job.rank}", b"")
        if job.mpi_comm:
            job.mpi_comm.Barrier()
        time.sleep(600)
    for rank in range(job.size - 1):
        job.get(f"ready{rank}")
    if how == "raise":
        raise KeyError("no such sample")
    if how == "exit":
        sys.exit("the disk is full")
    os.kill(os.getpid(), signal.SIGKILL)


def desert():
    """Rank 1 ends without ever joining."""
    if os.environ["HOROVOD_RANK"] != "1":
        join_job()


def idle(stubborn=""):
    if stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    job = join_job()
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    secret = os.getenv("HOROVOD_SECRET_KEY")
    report(job, child=child.pid, secret=secret)
    time.sleep(600)


def save():
    """After SIGTERM or Ctrl-C it waits for the file RELEASE, and then still needs its peers."""
    heard = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: heard.append(signal.Signals(number).name))
    job = join_job()
    loader = subprocess.Popen(
        ["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    report(job, loader=loader.pid)
    while not ({"SIGTERM", "SIGINT"} & set(heard) and os.path.exists(os.environ["RELEASE"])):
        time.sleep(0.05)
    job.put(str(job.rank), b"")
    for rank in range(job.size):
        job.get(str(rank), rank)
    total = job.mpi_comm and job.mpi_comm.allreduce(1)
    report(job, heard=sorted(set(heard)), total=total, has_loader=loader.poll() is None)
    loader.kill()


def prefetch(how):
    """Every rank has a thread that is no daemon, and rank 1 ends its script in some way."""
    from hvdp.core import calls, runtime

    def late_barrier():
        time.sleep(4)
        calls.barrier()

    runtime.init()
    if how == "return":
        return threading.Thread(target=late_barrier).start() if runtime.rank() else calls.barrier()
    threading.Thread(target=threading.Event().wait, name="prefetch").start()
    if runtime.rank() != 1:
        calls.barrier()
    if how == "exit":
        sys.exit(3)
    raise SystemExit(3)


def debug(*ranks):
    from hvdp.core import calls, runtime

    runtime.init()
    secret = 100 + runtime.rank()
    if str(runtime.rank()) in ranks:
        breakpoint()
    secrets = calls.allgather_object(secret)
    print("gathered", *secrets)


def subset():
    rank = int(os.environ.get("HOROVOD_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    if "HOROVOD_RANK" not in os.environ:
        from mpi4py import MPI

        halves = join_job(MPI.COMM_WORLD.Split(rank % 2, -rank))
        assert (halves.rank, halves.size) == [(1, 2), (0, 1), (0, 2)][rank]
        halves.close()
    if rank != 1:
        job = join_job([2, 0])
        report(job, was=rank, total=job.mpi_comm and job.mpi_comm.allreduce(rank + 1))


def fork():
    """A child's exit is no goodbye, and a child that lives on does not hide its parent's death."""
    job = join_job()
    left, failed = [], threading.Event()
    job.on_leave(lambda rank, _: left.append(rank))
    job.on_failure(lambda text: failed.set())
    if job.rank == 0:
        job.put("listening", b"")
        try:
            job.get("never")
        except PeerError as error:
            assert failed.wait(60)
            report(job, left=left, error=str(error))
        return
    job.get("listening")
    if os.fork() == 0:
        job.close()
        sys.exit(0)
    os.wait()
    job.put("still a member", b"")
    if os.fork() == 0:
        os.setsid()
        os.closerange(0, 3)
        while os.path.exists(sys.argv[0]) and not os.path.exists(os.environ["DONE"]):
            time.sleep(0.05)
    os._exit(0)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
