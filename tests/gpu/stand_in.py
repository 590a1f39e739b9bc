"""Stands in for libnccl and libcuda, on host memory. Ranks meet in a folder that the id names.

It holds callers to NVIDIA's rules: a call reaches its stream only after the communicator has been
polled, ranks must make the same calls in the same order, and one thread is inside at a time.
Destroying or aborting a communicator waits until every living peer has done so too.
"""

import collections
import ctypes
import functools
import itertools
import os
import pickle
import subprocess
import tempfile
import threading
import time
import traceback
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil

from tests.gpu import streams

SUCCESS, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 0, 5, 6, 7
OUT_OF_MEMORY, NOT_READY = 2, 600
_TYPES = [
    *map(np.dtype, ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16])
]
OPS = [np.add, np.multiply, np.maximum, np.minimum, np.add]
_AVERAGE = 4
_LIBRARIES = {"libnccl.so.2": "-DNCCL", "libcuda.so.1": "-DCUDA"}
_CONTEXT = 0x7E00_0000_0000

version = 22707
communicators = {}
"""The open ones, by handle."""
_handles = itertools.count(0x7D00_0000_0000)
_allocations = []
_events = {}
_group = threading.local()


def build(folder):
    source = Path(__file__).with_suffix(".c")
    for name, flag in _LIBRARIES.items():
        options = ["-shared", "-fPIC", flag, f"-Wl,-soname,{name},-Bsymbolic"]
        subprocess.run(["gcc", *options, source, "-o", Path(folder, name)], check=True)


@functools.cache
def load():
    """Loaders prefer a library that is in the process already, so these are the ones found."""
    for name in _LIBRARIES:
        library = ctypes.CDLL(Path(os.environ["HVDP_TEST_STAND_IN"], name))
        ctypes.c_void_p.in_dll(library, "hook").value = ctypes.cast(_hook, ctypes.c_void_p).value
    streams.start()


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(ctypes.c_uint64))
def _hook(name, count, values):
    name, arguments = name.decode(), values[:count]
    streams.counts[name] += 1
    try:
        if hasattr(Communicator, name):
            return communicators[arguments[0]].call(name, arguments[1:]) or SUCCESS
        return globals()[name](*arguments) or SUCCESS
    except Exception:
        streams.faults.append(traceback.format_exc())
        return INVALID_USAGE


def memory(address, count, dtype):
    dtype = np.dtype(dtype)
    assert address and count and address % dtype.itemsize == 0, (address, count, dtype)
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype)


class Aborted(Exception):
    pass


class Communicator:
    def __init__(self, folder, rank, size, blocking):
        self.folder, self.rank, self.size, self.blocking = folder, rank, size, blocking
        self.error = SUCCESS
        """Set by a test: from then on nothing arrives, as after a network failure."""
        self.aborted = False
        self.issuing = []
        self._polls = 0
        self._inside = threading.Lock()
        self._sent, self._received = collections.Counter(), collections.Counter()
        self._connected = False
        self._last = None
        self._processes = []
        for peer in range(size):
            self._send(peer, "init", (os.getpid(), (streams.uuid, os.environ.get("NCCL_HOSTID"))))

    def call(self, name, arguments):
        assert self._inside.acquire(blocking=False), "two threads are inside one communicator"
        try:
            return getattr(self, name)(*arguments)
        finally:
            self._inside.release()

    def _send(self, peer, what, data):
        self._sent[peer] += 1
        path = self.folder / f"{self.rank}-{peer}-{self._sent[peer]}"
        if not self.error:
            path.with_suffix(".part").write_bytes(pickle.dumps((what, data)))
            path.with_suffix(".part").rename(path)

    def _receive(self, peer, what):
        self._received[peer] += 1
        path = self.folder / f"{peer}-{self.rank}-{self._received[peer]}"
        while self.error or not path.exists():
            if self.aborted:
                raise Aborted
            # Sockets tell of a peer that has gone. NVLink and shared memory do not.
            if "NCCL_HOSTID" in os.environ and self._is_gone(peer) and not path.exists():
                self.error = REMOTE_ERROR
            time.sleep(0.0002)
        theirs, data = pickle.loads(path.read_bytes())
        path.unlink()
        assert theirs == what, f"rank {peer} called {theirs}, and rank {self.rank} {what}"
        return data

    def _is_gone(self, peer):
        has_left = (self.folder / f"{peer}-left").exists()
        return has_left or not psutil.pid_exists(self._processes[peer])

    def ncclCommGetAsyncError(self, address):
        memory(address, 1, "i4")[0] = self._poll()

    def end_call(self):
        """What a call returns, which for a blocking communicator is its outcome."""
        state = IN_PROGRESS
        while self.blocking and (state := self._poll()) == IN_PROGRESS:
            time.sleep(0.0002)
        return state

    def _poll(self):
        state = self.error
        if not self._connected:
            state = IN_PROGRESS
            if all((self.folder / f"{peer}-{self.rank}-1").exists() for peer in range(self.size)):
                peers = [self._receive(peer, "init") for peer in range(self.size)]
                self._processes, gpus = [pid for pid, _ in peers], {gpu for _, gpu in peers}
                self._connected = True
                state = self.error = SUCCESS if len(gpus) == self.size else INVALID_USAGE
        elif self.issuing and not state:
            self._polls += 1
            if self._polls % 2:
                state = IN_PROGRESS
            else:
                steps, self.issuing = self.issuing, []
                (stream,) = {stream for stream, _ in steps}
                self._last = streams.streams[stream].put(lambda: self._run(steps))
        return state

    def _run(self, steps):
        try:
            for _ in range(2):  # all that send, then all that receive
                for _, step in steps:
                    next(step, None)
        except Aborted:
            pass

    def _add(self, stream, step):
        assert self._connected and not self.issuing, "the last call is still in progress"
        if version < 22700 and not self.blocking:
            earlier, _group.unfinished = getattr(_group, "unfinished", self), self
            assert earlier is self or earlier not in communicators.values(), "segmentation fault"
        _group.steps.append((self, stream, step))

    def _collective(self, what, sent, deliver):
        for peer in range(self.size):
            self._send(peer, what, sent(peer))
        yield
        deliver([self._receive(peer, what) for peer in range(self.size)])

    def _reducing(self, stream, what, sent, out, op):
        def deliver(parts):
            if out is not None:
                if op == _AVERAGE:  # as NCCL does it, in the arrays' own precision
                    parts = [part * out.dtype.type(1 / self.size) for part in parts]
                with np.errstate(all="ignore"):
                    out[...] = functools.reduce(OPS[op], parts)

        self._add(stream, self._collective(what, sent, deliver))

    def ncclAllReduce(self, stream, source, out, count, kind, op):
        source, out = (memory(address, count, _TYPES[kind]) for address in (source, out))
        self._reducing(stream, ("allreduce", count, kind, op), lambda _: source, out, op)

    def ncclReduce(self, stream, source, out, count, kind, op, root):
        source = memory(source, count, _TYPES[kind])
        out = memory(out, count, _TYPES[kind]) if root == self.rank else None
        what = ("reduce", count, kind, op, root)
        self._reducing(stream, what, lambda peer: source if peer == root else None, out, op)

    def ncclReduceScatter(self, stream, source, out, each, kind, op):
        parts = memory(source, each * self.size, _TYPES[kind]).reshape(self.size, each)
        out = memory(out, each, _TYPES[kind])
        self._reducing(stream, ("reducescatter", each, kind, op), parts.__getitem__, out, op)

    def ncclBroadcast(self, stream, source, out, count, kind, root):
        source = memory(source, count, _TYPES[kind]) if root == self.rank else None
        out = memory(out, count, _TYPES[kind])
        what = ("broadcast", count, kind, root)
        self._add(
            stream, self._collective(what, lambda _: source, lambda p: np.copyto(out, p[root]))
        )

    def ncclAllGather(self, stream, source, out, each, kind):
        source, out = (
            memory(source, each, _TYPES[kind]),
            memory(out, each * self.size, _TYPES[kind]),
        )
        join = functools.partial(np.concatenate, out=out)
        self._add(stream, self._collective(("allgather", each, kind), lambda _: source, join))

    def ncclSend(self, stream, source, count, kind, peer):
        def step():
            yield self._send(peer, ("send", count, kind), memory(source, count, _TYPES[kind]))

        self._add(stream, step())

    def ncclRecv(self, stream, out, count, kind, peer):
        def step():
            yield
            memory(out, count, _TYPES[kind])[...] = self._receive(peer, ("send", count, kind))

        self._add(stream, step())

    def ncclCommFinalize(self):
        assert self._last is None or self._last.done, "finalized with work in its stream"
        return self.end_call()

    def ncclCommDestroy(self):
        (self.folder / f"{self.rank}-left").touch()
        while not all(map(self._is_gone, range(len(self._processes)))):
            time.sleep(0.001)
        (handle,) = [handle for handle, comm in list(communicators.items()) if comm is self]
        del communicators[handle]

    def ncclCommAbort(self):
        self.aborted = True
        self.ncclCommDestroy()


def ncclGetVersion(address):
    memory(address, 1, "i4")[0] = version


def ncclGetUniqueId(address):
    name = Path(tempfile.mkdtemp(dir=os.environ["HVDP_TEST_STAND_IN"])).name.encode()
    ctypes.memmove(address, name.rjust(128, b"\0"), 128)


def ncclCommInitRankConfig(address, size, identifier, rank, config):
    assert streams.thread.selected, "no GPU is current"
    magic, _, blocking = memory(config + 8, 3, "u4")
    assert magic == 0xCAFEBEEF and blocking in (0, 1)
    name = ctypes.string_at(identifier, 128).lstrip(b"\0").decode()
    handle = memory(address, 1, "u8")[0] = next(_handles)
    folder = Path(os.environ["HVDP_TEST_STAND_IN"], name)
    comm = Communicator(folder, rank, size, bool(blocking))
    state = comm.end_call()
    if state in (SUCCESS, IN_PROGRESS):
        communicators[handle] = comm
    return state


def ncclGroupStart():
    _group.steps = []


def ncclGroupEnd():
    steps = vars(_group).pop("steps")
    for comm, stream, step in steps:
        comm.issuing.append((stream, step))
    return steps[0][0].end_call() if steps else SUCCESS


def cuInit(flags):
    assert flags == 0


def cuDeviceGetCount(address):
    memory(address, 1, "i4")[0] = 1


def cuDeviceGet(address, ordinal):
    memory(address, 1, "i4")[0] = 0
    return 101 if ordinal else SUCCESS


def cuDeviceGetName(address, length, device):
    ctypes.memmove(address, b"Stand-in\0", min(length, 9))


def cuDeviceGetUuid_v2(address, device):
    ctypes.memmove(address, streams.uuid, 16)


def cuPointerGetAttribute(address, attribute, pointer):
    assert attribute == 9 and pointer  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    memory(address, 1, "i4")[0] = 0


def cuDevicePrimaryCtxRetain(address, device):
    memory(address, 1, "u8")[0] = _CONTEXT


def cuCtxPushCurrent_v2(context):
    assert context == _CONTEXT
    streams.thread.selected += 1


def cuCtxPopCurrent_v2(address):
    assert streams.thread.selected
    streams.thread.selected -= 1


def _stream(handle):
    assert streams.thread.selected, "no context is current"
    return streams.streams[handle]


def cuThreadExchangeStreamCaptureMode(address):
    mode = memory(address, 1, "i4")
    assert mode[0] in (0, 1, 2)
    streams.thread.capture_mode, mode[0] = int(mode[0]), streams.thread.capture_mode


def cuMemAlloc_v2(address, nbytes):
    assert streams.thread.selected and nbytes
    if nbytes > 1 << 30:
        return OUT_OF_MEMORY
    _allocations.append(np.full(nbytes, 0x7F, np.uint8))
    memory(address, 1, "u8")[0] = _allocations[-1].ctypes.data


def cuStreamCreate(address, flags):
    assert streams.thread.selected and flags == 1  # CU_STREAM_NON_BLOCKING
    memory(address, 1, "u8")[0] = streams.Stream().cuda_stream


def cuStreamSynchronize(stream):
    _stream(stream).synchronize()


def cuStreamWaitEvent(stream, event, flags):
    assert flags == 0
    _stream(stream).wait_event(_events[event])


def cuEventCreate(address, flags):
    assert streams.thread.selected and flags == 2  # CU_EVENT_DISABLE_TIMING
    handle = memory(address, 1, "u8")[0] = next(_handles)
    _events[handle] = None


def cuEventRecord(event, stream):
    assert event in _events
    _events[event] = _stream(stream).record_event()


def cuEventQuery(event):
    return SUCCESS if (_events.get(event) or streams.events[event]).query() else NOT_READY


def cuEventSynchronize(event):
    _events[event].synchronize()


def cuMemcpyAsync(out, source, nbytes, stream):
    _stream(stream).put(lambda: ctypes.memmove(out, source, nbytes))


def cuMemsetD8Async(out, value, nbytes, stream):
    _stream(stream).put(lambda: ctypes.memset(out, value, nbytes))
