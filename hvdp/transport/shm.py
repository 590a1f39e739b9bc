"""Collectives between the ranks of one host, through a small shared segment.

Everything is built from one move: write to your own outbox, meet the others, read theirs. Each
rank has two outboxes and uses them in turn, so one meeting per move is enough. They are small
enough to stay in cache, and tensors of any size pass through them in pieces.
"""

from __future__ import annotations

import ctypes
import json
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter, time

import numpy as np

from hvdp import memfd
from hvdp.transport.base import SLICE_SECONDS, ScatteringTransport, as_bytes, even_counts, split
from hvdp.transport.reduction import Array, Reduction, fold

_CALLER_SPIN_SECONDS = 1e-3
_BACKGROUND_SPIN_SECONDS = 50e-6
_SEMAPHORE_BYTES = 128  # two cache lines, so that neighbours are not prefetched together
_TOKEN_BYTES = 16
_CACHED_BYTES = 512 << 10


class Semaphore:
    """A POSIX semaphore at an address. Unlike a flag, it orders memory on every processor."""

    def __init__(self, address: int, is_new: bool) -> None:
        self._pointer = ctypes.c_void_p(address)
        # PyDLL keeps the GIL, which a call that cannot block has no reason to hand over.
        quick = ctypes.PyDLL(None)
        self._timedwait = ctypes.CDLL(None).sem_timedwait
        self.post = partial(quick.sem_post, self._pointer)
        self.try_wait = partial(quick.sem_trywait, self._pointer)
        """Returns 0 when it took the semaphore."""
        if is_new and ctypes.CDLL(None, use_errno=True).sem_init(self._pointer, 1, 0):
            raise OSError(ctypes.get_errno(), "sem_init failed")

    def wait(self, seconds: float) -> bool:
        whole, fraction = divmod(time() + seconds, 1)
        timespec = (ctypes.c_long * 2)(int(whole), int(fraction * 1e9))
        return bool(self._timedwait(self._pointer, timespec) == 0)


class Segment:
    """The semaphores and outboxes of `size` ranks, in a file that vanishes with the last process.

    The file has no name, so peers open it through its creator's /proc entry. It ends in a random
    token, by which they know that they have opened the right one.
    """

    def __init__(self, size: int, ticket: bytes | None = None, room: int = 0) -> None:
        """Creates it, or attaches by its `ticket()`. `room` bytes take the outboxes' place."""
        self.piece_bytes = max(16 << 10, (1 << 20) // size // 4096 * 4096)
        """What one rank sends to one peer in a move."""
        self.first_box = -(-size * _SEMAPHORE_BYTES // 4096) * 4096
        end = self.first_box + (room or 2 * size * size * self.piece_bytes)
        if ticket is None:
            self._descriptor = memfd.create("hvdp")
            os.pwrite(self._descriptor, os.urandom(_TOKEN_BYTES), end)
        else:
            self._descriptor = self._open(ticket, end)
        self.memory = mmap.mmap(self._descriptor, end + _TOKEN_BYTES)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        addresses = (start + rank * _SEMAPHORE_BYTES for rank in range(size))
        self.semaphores = [Semaphore(address, is_new=ticket is None) for address in addresses]

    @staticmethod
    def _open(ticket: bytes, token_offset: int) -> int:
        path, token = json.loads(ticket)
        # In another PID namespace the same path means some other file.
        if os.readlink(path).startswith("/memfd:hvdp"):
            descriptor = os.open(path, os.O_RDWR)
            if os.pread(descriptor, _TOKEN_BYTES, token_offset).hex() == token:
                return descriptor
            os.close(descriptor)
        raise OSError("the ranks are in different containers")

    def ticket(self) -> bytes:
        """What a peer needs in order to attach. It is valid until `seal`."""
        path = memfd.path(os.getpid(), self._descriptor)
        return json.dumps([path, self.memory[-_TOKEN_BYTES:].hex()]).encode()

    def seal(self) -> None:
        """Let nobody else attach. The mapping lasts until the last view of it is dropped."""
        os.close(self._descriptor)


class SharedMemoryTransport(ScatteringTransport):
    """Sums are taken in rank order by one owner, so they are the same everywhere, every time."""

    name = "shared memory"
    processor_bound = True

    def __init__(self, rank: int, size: int, segment: Segment) -> None:
        super().__init__(rank, size)
        self._memory = segment.memory
        self._words = memoryview(self._memory).cast("q")
        self._peers = [peer for peer in range(size) if peer != rank]
        self._semaphore = segment.semaphores[rank]
        self._posts = [segment.semaphores[peer].post for peer in self._peers]
        self._piece = segment.piece_bytes
        self._box = box = self._piece * size
        first = segment.first_box
        self._starts = [[first + (2 * r + turn) * box for r in range(size)] for turn in (0, 1)]
        whole = np.frombuffer(self._memory, np.uint8)
        self._boxes = [[whole[at : at + box] for at in starts] for starts in self._starts]
        self._turn = 0

    def _meet(self) -> int:
        """Wait for all ranks, and return which outboxes they have just written.

        A fast rank's post for the next meeting may be counted in this one. That is safe, for
        it has seen every rank arrive here.
        """
        for post in self._posts:
            post()
        try_wait = self._semaphore.try_wait
        for _ in self._posts:
            if try_wait():
                self._wait()
        if self._aborted is not None:
            self.still_waiting()
        turn = self._turn
        self._turn = turn ^ 1
        return turn

    def _wait(self) -> None:
        try_wait = self._semaphore.try_wait
        spin_seconds = _CALLER_SPIN_SECONDS if self._spin_wait else _BACKGROUND_SPIN_SECONDS
        give_up = perf_counter() + spin_seconds
        while perf_counter() < give_up and self._spin():
            if not try_wait():
                return
        while not self._semaphore.wait(SLICE_SECONDS):
            self.still_waiting()

    def abort(self, reason: str) -> None:
        if self._aborted is None:
            super().abort(reason)
            for _ in self._peers:
                self._semaphore.post()

    def close(self) -> None:
        self.abort("The transport was closed.")  # so that nothing touches the semaphores again
        del self._memory, self._words, self._boxes
        super().close()

    def exchange(self, message: bytes) -> list[bytes]:
        """An outbox holds the message's length, and then as much of it as fits."""
        memory, words, room = self._memory, self._words, self._box - 8
        at, head = self._starts[self._turn][self.rank], message[:room]
        words[at >> 3] = len(message)
        memory[at + 8 : at + 8 + len(head)] = head
        messages, starts = [], self._starts[self._meet()]
        for at in starts:
            if (length := words[at >> 3]) > room:
                return self._exchange_long(message, [words[at >> 3] for at in starts])
            messages.append(memory[at + 8 : at + 8 + length])
        return messages

    def broadcast(self, array: Array, root: int) -> None:
        data = as_bytes(array)
        for start in range(0, len(data), self._box):
            piece = data[start : start + self._box]
            if self.rank == root:
                self._boxes[self._turn][root][: len(piece)] = piece
                self._meet()
            else:
                piece[...] = self._boxes[self._meet()][root][: len(piece)]

    def allgather(self, source: Array, out: Array, counts: Sequence[int]) -> None:
        parts = [as_bytes(part) for part in split(out, counts)]
        mine = as_bytes(source)
        parts[self.rank][...] = mine
        for start in range(0, max(map(len, parts)), self._box):
            piece = mine[start : start + self._box]
            self._boxes[self._turn][self.rank][: len(piece)] = piece
            boxes = self._boxes[self._meet()]
            for peer in self._peers:
                piece = parts[peer][start : start + self._box]
                piece[...] = boxes[peer][: len(piece)]

    def _step(self, array: Array) -> int:
        return self._piece // array.itemsize

    def _scatter(self, source: Array, pieces: list[Array], counts: list[int]) -> list[Array]:
        rank, dtype = self.rank, source.dtype
        outbox = self._boxes[self._turn][rank]
        for peer in self._peers:
            piece = pieces[peer]
            at = peer * self._piece
            outbox[at : at + piece.nbytes].view(dtype)[...] = piece
        at, boxes, received = rank * self._piece, self._boxes[self._meet()], pieces.copy()
        for peer in self._peers:
            received[peer] = boxes[peer][at : at + counts[peer] * dtype.itemsize].view(dtype)
        return received

    def share(self, nbytes: int) -> list[Array]:
        """Bytes for each rank, which all ranks see. All call, and get none if one cannot."""
        segment, room = None, -(-nbytes // 4096) * 4096
        with suppress(OSError):
            segment = None if self.rank else Segment(self.size, None, room * self.size)
        ticket = self.exchange(segment.ticket() if segment else b"")[0]
        with suppress(OSError):
            segment = (
                Segment(self.size, ticket, room * self.size) if self.rank and ticket else segment
            )
        all_have_it = all(self.exchange(b"!" if segment else b""))
        if segment is None:
            return []
        segment.seal()
        rows = np.frombuffer(segment.memory, np.uint8, room * self.size, segment.first_box)
        return list(rows.reshape(self.size, room)[:, :nbytes]) if all_have_it else []

    def allreduce_shared(self, arrays: Sequence[Array], reduction: Reduction) -> None:
        """Reduce the arrays from `share` where they lie. All ranks must have filled theirs."""
        counts, step = even_counts(len(arrays[0]), self.size), _CACHED_BYTES // arrays[0].itemsize
        parts = [split(array, counts)[self.rank] for array in arrays]
        for start in range(0, counts[self.rank], step):
            pieces = [part[start : start + step] for part in parts]
            fold(pieces, pieces[0], reduction)
            for piece in pieces[1:]:
                piece[...] = pieces[0]
        self._meet()

    def _allreduce(self, source: Array, out: Array, reduction: Reduction, ordered: bool) -> None:
        rank, dtype = self.rank, source.dtype
        counts = even_counts(len(source), self.size)
        parts, targets = split(source, counts), split(out, counts)
        step = self._piece // source.itemsize
        for start in range(0, counts[0], step):
            end = start + step
            mine = targets[rank][start:end]
            pieces = [part[start:end] for part in parts]
            terms = self._scatter(source, pieces, [len(mine)] * self.size)
            total = self._boxes[self._turn][rank][: mine.nbytes].view(dtype)
            # Adding in place is quicker, and keeps the order only for the first two terms.
            first, second = (mine, total) if rank < 2 else (total, mine)
            fold(terms, first, reduction)
            second[...] = first
            boxes = self._boxes[self._meet()]
            for peer in self._peers:
                target = targets[peer][start:end]
                target[...] = boxes[peer][: target.nbytes].view(dtype)
