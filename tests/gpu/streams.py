"""The streams of a pretend GPU. They put work off, and then run it in the least kind order.

Work runs when something waits for it, or else once it is old. Whatever a stream waits for on other
streams runs before any of its own work, so a missing wait in either direction reads stale data.
"""

import atexit
import collections
import contextlib
import threading
import time
import weakref

PATIENCE_SECONDS = 0.05

_running = threading.RLock()
streams = {}
"""By handle."""
events = weakref.WeakValueDictionary()
"""Those whose handle has been asked for, by that."""
counts = collections.Counter()
"""What has happened, for tests to read."""
faults = []
"""Misuse that was noticed where no exception could be raised."""
uuid = bytes(16)


class _Thread(threading.local):
    stream = None
    selected = 0
    """How many times the GPU has been made current."""
    capture_mode = 0
    """CUDA's number for it: 0 is global, and with it other threads' captures count too."""
    is_capturing = False


thread = _Thread()


class Event:
    """A piece of work on a stream; with nothing to do, it is an event in CUDA's sense."""

    def __init__(self, stream, work=None, after=()):
        self.stream, self.work, self.after = stream, work, after
        self.born = time.monotonic()
        self.done = False
        stream.pending.append(self)

    @property
    def cuda_event(self):
        events[id(self)] = self
        return id(self)

    def query(self):
        counts["event queries"] += 1
        assert thread.capture_mode or not counts["captures"], "a query has broken a graph's capture"
        return self.done

    def synchronize(self):
        if self.done:
            return
        assert not counts["paused"] or threading.current_thread().name == "old", "the host waited"
        with _running:
            for step in list(self.stream.pending):
                for earlier in () if self.done else step.after:
                    earlier.synchronize()
                if step is self:
                    break
            while not self.done:
                step = self.stream.pending.popleft()
                try:
                    if step.work is not None:
                        step.work()
                except Exception as error:
                    faults.append(repr(error))
                step.work, step.after, step.done = None, (), True


class Stream:
    def __init__(self, device=None, priority=0):
        self.pending = collections.deque()
        self.cuda_stream = 0x7F00_0000_0000 + len(streams)  # needs all 64 bits
        streams[self.cuda_stream] = self

    def put(self, work, after=()):
        return Event(self, work, after)

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        Event(self, after=[event])

    def synchronize(self):
        Event(self).synchronize()


default = Stream()


def current_stream(device=None):
    return thread.stream or default


@contextlib.contextmanager
def paused():
    """No work runs, and it is an error to wait for any."""
    with _running:
        counts["paused"] += 1
        try:
            yield
        finally:
            counts["paused"] -= 1


@contextlib.contextmanager
def capturing():
    """As if this thread were capturing a graph in global mode, which `torch.cuda.graph` does."""
    counts["captures"] += 1
    thread.is_capturing = True
    try:
        yield
    finally:
        thread.is_capturing = False
        counts["captures"] -= 1


def is_capturing():
    return thread.is_capturing


def _run_old_work():
    while True:
        time.sleep(0.025)
        limit = time.monotonic() - PATIENCE_SECONDS
        for stream in reversed(list(streams.values())):
            old = [step for step in list(stream.pending) if step.born < limit]
            if old:
                old[-1].synchronize()
            del old


def start():
    threading.Thread(target=_run_old_work, name="old", daemon=True).start()
    atexit.register(_running.acquire)  # a thread that is inside PyTorch as Python ends aborts it
