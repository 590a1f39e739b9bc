"""Nameless shared memory and the semaphores in it. Both vanish with the last process."""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import time
from functools import partial

from hvdp import memfd

SEMAPHORE_BYTES = 128  # two cache lines, so that neighbours are not prefetched together
_TOKEN_BYTES = 16


class Segment:
    """An anonymous file that peers on the host open through the creator's /proc entry."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self._descriptor = descriptor
        self.memory = mmap.mmap(descriptor, nbytes + _TOKEN_BYTES)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    @classmethod
    def create(cls, nbytes: int) -> Segment:
        descriptor = memfd.create("hvdp")
        os.ftruncate(descriptor, nbytes + _TOKEN_BYTES)
        segment = cls(descriptor, nbytes)
        segment.memory[-_TOKEN_BYTES:] = os.urandom(_TOKEN_BYTES)
        return segment

    def ticket(self) -> bytes:
        """What `attach` needs. It is valid until `seal`."""
        path = memfd.path(os.getpid(), self._descriptor)
        token = self.memory[-_TOKEN_BYTES:].hex()
        return json.dumps([path, len(self.memory) - _TOKEN_BYTES, token]).encode()

    @classmethod
    def attach(cls, ticket: bytes) -> Segment:
        path, nbytes, token = json.loads(ticket)
        # In another PID namespace the same path means some other file.
        if not os.readlink(path).startswith("/memfd:hvdp"):
            raise OSError("the ranks are in different containers")
        descriptor = os.open(path, os.O_RDWR)
        if os.pread(descriptor, _TOKEN_BYTES, nbytes).hex() != token:
            os.close(descriptor)
            raise OSError("the ranks are in different containers")
        return cls(descriptor, nbytes)

    def seal(self) -> None:
        """Let nobody else attach. The mapping lasts until the last view of it is dropped."""
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


class Semaphore:
    """A POSIX semaphore at an address. Unlike a flag, it orders memory on every processor."""

    def __init__(self, address: int) -> None:
        self._pointer = ctypes.c_void_p(address)
        # PyDLL keeps the GIL, which a call that cannot block has no reason to hand over.
        quick = ctypes.PyDLL(None)
        self._timedwait = ctypes.CDLL(None).sem_timedwait
        self.post = partial(quick.sem_post, self._pointer)
        self.try_wait = partial(quick.sem_trywait, self._pointer)
        """Returns 0 when it took the semaphore."""

    def initialise(self) -> None:
        if ctypes.CDLL(None, use_errno=True).sem_init(self._pointer, 1, 0):
            raise OSError(ctypes.get_errno(), "sem_init failed")

    def wait(self, seconds: float) -> bool:
        whole, fraction = divmod(time.time() + seconds, 1)
        deadline = _Timespec(int(whole), int(fraction * 1e9))
        return bool(self._timedwait(self._pointer, ctypes.byref(deadline)) == 0)
