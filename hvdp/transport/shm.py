"""Collectives between the ranks of one host, through a small shared segment.

Everything is built from one move: write to your own outbox, meet the others, read theirs. Each
rank has two outboxes and uses them in turn, so one meeting per move is enough. They are small
enough to stay in cache, and tensors of any size pass through them in pieces.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from time import perf_counter

import numpy as np

from hvdp.transport.base import SLICE_SECONDS, Transport, as_bytes, even_counts, split
from hvdp.transport.reduction import Array, Reduction, fold
from hvdp.transport.segment import SEMAPHORE_BYTES, Segment, Semaphore

_LENGTH = struct.Struct("q")
_URGENT_SPIN_SECONDS = 1e-3
_BACKGROUND_SPIN_SECONDS = 50e-6


def _piece_bytes(size: int) -> int:
    """What one rank sends to one peer in a move."""
    return max(16 << 10, (1 << 20) // size // 4096 * 4096)


def _header_bytes(size: int) -> int:
    return -(-size * SEMAPHORE_BYTES // 4096) * 4096


def create_segment(size: int) -> Segment:
    segment = Segment.create(_header_bytes(size) + 2 * size * size * _piece_bytes(size))
    for rank in range(size):
        Semaphore(segment.address + rank * SEMAPHORE_BYTES).initialise()
    return segment


class SharedMemoryTransport(Transport):
    """Sums are taken in rank order by one owner, so they are the same everywhere, every time."""

    name = "shared memory"
    processor_bound = True

    def __init__(self, rank: int, size: int, segment: Segment) -> None:
        super().__init__(rank, size)
        self._memory = segment.memory
        self._peers = [peer for peer in range(size) if peer != rank]
        semaphores = [Semaphore(segment.address + r * SEMAPHORE_BYTES) for r in range(size)]
        self._semaphore = semaphores[rank]
        self._posts = [semaphores[peer].post for peer in self._peers]
        self._piece = _piece_bytes(size)
        self._box = box = self._piece * size
        first = _header_bytes(size)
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
            self._still_waiting()
        turn = self._turn
        self._turn = turn ^ 1
        return turn

    def _wait(self) -> None:
        try_wait = self._semaphore.try_wait
        give_up = perf_counter() + (
            _URGENT_SPIN_SECONDS if self.spin_wait else _BACKGROUND_SPIN_SECONDS
        )
        while perf_counter() < give_up and self._spin():
            if not try_wait():
                return
        while not self._semaphore.wait(SLICE_SECONDS):
            self._still_waiting()

    def abort(self, reason: str) -> None:
        if self._aborted is None:
            super().abort(reason)
            for _ in self._peers:
                self._semaphore.post()

    def close(self) -> None:
        self.abort("The transport was closed.")  # so that nothing touches the semaphores again
        del self._memory, self._boxes
        super().close()

    def exchange(self, message: bytes) -> list[bytes]:
        memory, room = self._memory, self._box - 8
        at = self._starts[self._turn][self.rank]
        head = _LENGTH.pack(len(message)) + message[:room]
        memory[at : at + len(head)] = head
        messages, lengths = [], []
        for at in self._starts[self._meet()]:
            (length,) = _LENGTH.unpack_from(memory, at)
            lengths.append(length)
            messages.append(memory[at + 8 : at + 8 + min(length, room)])
        if max(lengths) <= room:
            return messages
        joined = np.empty(sum(lengths), np.uint8)
        self.allgather(np.frombuffer(message, np.uint8), joined, lengths)
        return [part.tobytes() for part in split(joined, lengths)]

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

    def alltoall(self, source: Array, out: Array, counts: Sequence[Sequence[int]]) -> None:
        sent = split(source, counts[self.rank])
        received = split(out, [row[self.rank] for row in counts])
        step = self._piece // source.itemsize
        for start in range(0, max(map(max, counts)), step):
            targets = [part[start : start + step] for part in received]
            pieces = self._scatter([part[start : start + step] for part in sent])
            for target, piece in zip(targets, pieces, strict=True):
                target[...] = piece[: len(target)]

    def _scatter(self, pieces: list[Array]) -> list[Array]:
        """Send piece j to rank j. Returns views that begin with what each rank sent here."""
        rank, piece_bytes, dtype = self.rank, self._piece, pieces[0].dtype
        outbox = self._boxes[self._turn][rank]
        for peer in self._peers:
            piece = pieces[peer]
            at = peer * piece_bytes
            outbox[at : at + piece.nbytes].view(dtype)[...] = piece
        at = rank * piece_bytes
        received = [box[at : at + piece_bytes].view(dtype) for box in self._boxes[self._meet()]]
        received[rank] = pieces[rank]
        return received

    def reducescatter(
        self, source: Array, out: Array, counts: Sequence[int], reduction: Reduction
    ) -> None:
        parts = split(source, counts)
        step = self._piece // source.itemsize
        for start in range(0, max(counts), step):
            target = out[start : start + step]
            pieces = self._scatter([part[start : start + step] for part in parts])
            fold([piece[: len(target)] for piece in pieces], target, reduction)

    def _allreduce(self, source: Array, out: Array, reduction: Reduction, ordered: bool) -> None:
        rank, dtype = self.rank, source.dtype
        counts = even_counts(len(source), self.size)
        parts, targets = split(source, counts), split(out, counts)
        step = self._piece // source.itemsize
        for start in range(0, counts[0], step):
            end = start + step
            pieces = self._scatter([part[start:end] for part in parts])
            mine = targets[rank][start:end]
            total = self._boxes[self._turn][rank][: mine.nbytes].view(dtype)
            # Adding in place is quicker, and keeps the order only for the first two terms.
            first, second = (mine, total) if rank < 2 else (total, mine)
            fold([piece[: len(mine)] for piece in pieces], first, reduction)
            second[...] = first
            boxes = self._boxes[self._meet()]
            for peer in self._peers:
                target = targets[peer][start:end]
                target[...] = boxes[peer][: target.nbytes].view(dtype)
