"""Runs functions on real ranks, or on ranks that are threads.

`on_ranks(2, function)` reuses processes that `horovodrun` started for an earlier test, since
importing a framework takes seconds. Each call has an `init()` and a `shutdown()` of its own.
"""

import atexit
import os
import re
import runpy
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import Future
from contextlib import redirect_stdout
from io import StringIO
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path
from unittest import mock

import cloudpickle
import psutil

from hvdp.core import runtime
from hvdp.core.engine import Engine
from hvdp.errors import MismatchError, PeerError

ROOT = Path(__file__).resolve().parent.parent
_KEPT_POOLS = 10
_SPARE_BYTES = 4 << 30  # the next pool, and one in each other worker, must still fit
_END_OF_CALL = "(end of call)"
_pools = {}


def horovodrun(*arguments, python=sys.executable):
    return [str(python), "-m", "hvdp", "run", *map(str, arguments)]


def run_command(command, timeout=150, env=None, cwd=ROOT):
    """A finished process; one that overruns is ended, and fails the test with its output."""
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()
            raise AssertionError("Timed out:\n" + "".join(process.communicate())) from None
        except BaseException:
            process.terminate()
            raise
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def run_example(name, *arguments):
    """Runs an example in this process, which has its imports already, and returns its output."""
    words = [str(word) for word in (ROOT / "examples" / name, *arguments)]
    with mock.patch.object(sys, "argv", words), redirect_stdout(StringIO()) as out:
        runpy.run_path(words[0], run_name="__main__")
    return out.getvalue()


class Pool:
    def __init__(self, size, flags, env, python):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._read = 0
        self.links = []
        listener = Listener(f"{self._folder.name}/socket")
        worker = [python, "-m", "tests.harness", listener.address]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                horovodrun("-np", size, *flags, *worker, python=python),
                cwd=ROOT,
                env={**os.environ, **dict(env)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        with listener:
            while len(self.links) < size:
                assert self._process.poll() is None, self.output()
                if wait([listener._listener._socket], 0.2):
                    self.links.append(listener.accept())

    def output(self, calls=0):
        """What is new, once the launcher has passed on both streams of so many finished calls."""
        deadline = time.monotonic() + 5
        while True:
            data = self._log.read_bytes()[self._read :]
            if data.count(_END_OF_CALL.encode()) >= 2 * calls or time.monotonic() > deadline:
                break
            time.sleep(0.002)
        self._read += len(data)
        text = data.decode(errors="replace")
        return re.sub(rf"(\[\d+\]<std\w+>:)?{re.escape(_END_OF_CALL)}\r?\n", "", text)

    def run(self, call, timeout):
        for link in self.links:
            link.send_bytes(cloudpickle.dumps(call))
        deadline = time.monotonic() + timeout
        waiting, results, failures = set(self.links), {}, []
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for link in ready:
                waiting.remove(link)
                try:
                    rank, failure, result = cloudpickle.loads(link.recv_bytes())
                except (EOFError, OSError):
                    rank, failure, result = "?", "The process ended.", None
                results[rank] = result
                if failure:
                    failures.append(f"--- rank {rank} ---\n{failure}")
                    deadline = min(deadline, time.monotonic() + 5)
        print(self.output(len(results)), end="")
        if waiting:
            failures.append(f"{len(waiting)} rank(s) did not finish in time.")
        if failures:
            raise AssertionError("\n".join(failures))
        return [results[rank] for rank in sorted(results)]

    def hang_up(self):
        for link in self.links:
            link.close()

    def close(self, patience=20):
        self.hang_up()
        try:
            self._process.wait(patience)
        except subprocess.TimeoutExpired:
            self._process.terminate()
            self._process.wait()
        self._folder.cleanup()


def on_ranks(size, function, *args, flags=(), env=None, init=True, timeout=120, python=None):
    """`function(*args)` on each rank, in rank order. With `init=False` it calls `init()` itself."""
    key = (size, tuple(flags), tuple(sorted((env or {}).items())), str(python or sys.executable))
    pool = _pools.pop(key, None) or Pool(*key)
    try:
        results = pool.run((function, args, init, timeout), timeout)
    except BaseException:
        pool.close(patience=0)
        raise
    _pools[key] = pool
    while len(_pools) > (_KEPT_POOLS if psutil.virtual_memory().available > _SPARE_BYTES else 1):
        _pools.pop(next(iter(_pools))).close()
    return results


@atexit.register
def close_pools():
    for pool in _pools.values():
        pool.hang_up()
    while _pools:
        _pools.popitem()[1].close()


def _serve(address):
    import faulthandler

    from hvdp.control.environment import detect_launcher

    faulthandler.enable()
    rank = detect_launcher().rank
    link = Client(address)
    while True:
        try:
            message = link.recv_bytes()
        except EOFError:
            return
        failure = result = None
        try:
            function, args, init, timeout = cloudpickle.loads(message)
            faulthandler.dump_traceback_later(max(timeout - 2, 1))
            if init:
                runtime.init()
            result = function(*args)
        except BaseException:
            failure = traceback.format_exc()
        try:
            runtime.shutdown()
        except MismatchError:  # the replicas differ
            failure = failure or traceback.format_exc()
        faulthandler.cancel_dump_traceback_later()
        for stream in (sys.stdout, sys.stderr):
            print(_END_OF_CALL, file=stream, flush=True)
        link.send_bytes(cloudpickle.dumps((rank, failure, result)))


class ThreadJob:
    """A job whose ranks are threads of this process."""

    backend, mpi_comm, address, secret = "auto", None, "127.0.0.1", os.urandom(32)

    def __init__(self, rank, hosts, shared):
        self.rank, self.size, self.hosts = rank, len(hosts), hosts
        self.local_rank = hosts[:rank].count(hosts[rank])
        self.local_size = hosts.count(hosts[rank])
        self._changed, self._values, self._left, self._listeners = shared

    def put(self, key, value):
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def get(self, key, source=None):
        with self._changed:
            self._changed.wait_for(lambda: key in self._values or source in self._left)
            if key not in self._values:
                raise PeerError(f"Rank {source} has left.")
            return self._values[key]

    def on_failure(self, callback):
        pass

    def report_waits(self, sample):
        self.sample = sample

    def on_leave(self, callback):
        with self._changed:
            self._listeners[self.rank] = callback
            for rank, goodbye in self._left.items():
                callback(rank, goodbye)

    def note_loss(self, loss):
        pass

    def close(self, goodbye=None):
        with self._changed:
            self._left[self.rank] = goodbye
            self._listeners.pop(self.rank, None)
            self._changed.notify_all()
            for callback in self._listeners.values():
                callback(self.rank, goodbye)


def on_threads(size, function, settings=None, hosts=None, timeout=120):
    """`function(engine)` on ranks that are threads, each with an engine of its own."""
    shared = (threading.Condition(), {}, {}, {})
    futures = [Future() for _ in range(size)]

    def rank_main(rank):
        try:
            engine = Engine(ThreadJob(rank, hosts or ["host"] * size, shared), settings)
            try:
                result = function(engine)
            finally:
                engine.close()
            futures[rank].set_result(result)
        except BaseException as error:
            futures[rank].set_exception(error)

    for rank in range(size):
        threading.Thread(target=rank_main, args=(rank,), daemon=True).start()
    errors = [error for future in futures if (error := future.exception(timeout))]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, PeerError))
    return [future.result() for future in futures]


if __name__ == "__main__":
    _serve(sys.argv[1])
    # No test looks at this end, and Python takes seconds to take a framework's objects apart.
    # MPI must be finalised, which happens only in that.
    if "mpi4py.MPI" not in sys.modules:
        atexit._run_exitfuncs()
        os._exit(0)
