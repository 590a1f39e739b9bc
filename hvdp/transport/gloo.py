"""Gloo through PyTorch's binding. Importing this module loads torch, so only `connect` does."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hvdp.errors import PeerError
from hvdp.threads import in_background
from hvdp.transport.base import SLICE_SECONDS, as_bytes, split
from hvdp.transport.network import NetworkTransport
from hvdp.transport.reduction import Array, Reduction, is_full_float, scale
from hvdp.transport.scheduling import take_short_turns
from hvdp.transport.store import Membership

# A late rank is no failure. Deaths are reported by the job, which aborts the wait.
_NEVER = timedelta(days=20)
_SLICE = timedelta(seconds=SLICE_SECONDS)
_AT_ONCE = timedelta(milliseconds=1)
_TAG = 0
_DIRECT_BYTES = 64 << 10
"""For less to each peer, one call of Gloo's is quicker than sends and receives from Python."""
_PIECE_BYTES = 256 << 10
_POLL_SECONDS = 0.02
_AWAIT_CAUSE_SECONDS = 3.0
# A small group connects every pair at once, so that a blocked link fails in init(). A large one
# would run out of descriptors that way, though its rings and trees need only a few.
_LARGEST_MESH = 8
_CAN_CONNECT_ON_USE = "lazy_init" in (dist.ProcessGroupGloo.create_device.__doc__ or "")
# PyTorch is renaming these two, and has deprecated the old names.
_ALLGATHER, _ALLTOALL = (
    new if hasattr(dist.ProcessGroupGloo, new) else old
    for new, old in [
        ("all_gather_single", "_allgather_base"),
        ("all_to_all_single", "alltoall_base"),
    ]
)

# A thread that comes back from Gloo's destructor while Python is ending aborts the process.
_dropping = threading.Lock()
atexit.register(_dropping.acquire, timeout=10)


class _TorchStore(dist.Store):
    """Lets Gloo meet through the job's authenticated store."""

    def __init__(self, store: Membership, prefix: str) -> None:
        super().__init__()
        self._store = store
        self._prefix = prefix
        self._known: dict[str, bytes] = {}  # Gloo waits for a key, and then gets it

    def set(self, key: str, value: Any) -> None:
        self._store.put(f"{self._prefix}/{key}", bytes(value))

    def get(self, key: str) -> bytes:
        if key not in self._known:
            self._known[key] = self._store.get(f"{self._prefix}/{key}")
        return self._known[key]

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def _post(call: Callable[..., dist.Work], array: Array, peer: int) -> dist.Work | None:
    return call([_tensor(as_bytes(array))], peer, _TAG) if len(array) else None


def _wait_for(*posted: dist.Work | None) -> None:
    for work in filter(None, posted):
        work.wait()


def _drop_when_done(held: list[Any]) -> None:
    """Destroying a group waits for its work, which may never end if a peer is frozen."""
    while not held[0].is_completed():
        time.sleep(_POLL_SECONDS)
    with _dropping:
        held.clear()


def _unless_job_fails(job: Membership, connect: Callable[[], Any]) -> Any:
    """Gloo waits for ever for a peer that died after giving its address, so a thread waits."""
    failure: Future[Any] = Future()
    job.on_failure(lambda reason: failure.set_exception(PeerError(reason)))
    outcome = in_background("hvdp-gloo", connect)
    wait([outcome, failure], return_when=FIRST_COMPLETED)
    return (failure if failure.done() else outcome).result()


class GlooTransport(NetworkTransport):
    name = "Gloo"
    sum_bytes = 1 << 30  # it needs no scratch buffer, and the link idles between two calls

    def __init__(
        self, rank: int, size: int, job: Membership, key: str, mesh: timedelta | None = None
    ) -> None:
        """With a timeout as `mesh`, every pair connects at once, and `group` has that limit.

        The backend of torch.distributed sends and receives on such a group of its own.
        """
        super().__init__(rank, size)
        self.connects_on_use = _CAN_CONNECT_ON_USE and size > _LARGEST_MESH and not mesh
        # Packing costs two copies, and saves only hops, which count where the pieces are small.
        self.pack_below = min(size * _PIECE_BYTES, self.pack_below)
        self._has_neighbours = not self.connects_on_use
        self._store = _TorchStore(job, key)
        self._work: Any = None
        self._previous, self._next, self._is_direct = (rank - 1) % size, (rank + 1) % size, False
        try:
            self.group = _unless_job_fails(job, lambda: self._connect(job.address, mesh or _NEVER))
        except PeerError:
            raise
        except RuntimeError as error:
            raise PeerError(
                f"Gloo could not connect from {job.address}: {error}\n"
                "Choose an interface that all hosts reach with --network-interface."
            ) from error

    def _connect(self, address: str, timeout: timedelta) -> Any:
        """Runs on a thread of its own, from which Gloo's threads inherit their scheduling."""
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = timeout
        options._threads = 1
        # The device's thread spins on a lock, for a whole time slice if it displaced the holder.
        take_short_turns(preempt=False)
        lazily = {"lazy_init": self.connects_on_use} if _CAN_CONNECT_ON_USE else {}
        options._devices = [gloo.create_device(hostname=address, **lazily)]
        take_short_turns()
        return gloo(self._store, self.rank, self.size, options)

    def _run(self, start: Callable[..., Any], *arguments: Any) -> None:
        work = self._work = start(*arguments)
        while True:
            finished = work.is_completed()
            try:
                work.wait(_SLICE)
                break
            except RuntimeError as error:
                # A slice that runs out raises too, and leaves the work running.
                if finished:
                    raise PeerError(self._cause(error)) from None
            self.still_waiting()
        self._work = None

    def _cause(self, error: RuntimeError) -> str:
        """A closed socket is noticed first, but the job soon tells who left and why."""
        deadline = time.monotonic() + _AWAIT_CAUSE_SECONDS
        while self._aborted is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return self._aborted or f"A Gloo connection broke: {error}"

    def _gather_equal(self, source: Array, out: Array) -> None:
        self._run(getattr(self.group, _ALLGATHER), _tensor(out), _tensor(source))

    def _broadcast(self, data: Array, root: int) -> None:
        self._run(self.group.broadcast, _tensor(data), root)

    def _alltoall(self, source: Array, sent: list[int], out: Array, received: list[int]) -> None:
        self._run(getattr(self.group, _ALLTOALL), _tensor(out), _tensor(source), received, sent)

    def _sum(self, array: Array) -> None:
        self._run(self.group.allreduce, _tensor(array))

    def allgather(self, source: Array, out: Array, counts: Sequence[int]) -> None:
        if max(counts) * out.itemsize < _DIRECT_BYTES:
            return super().allgather(source, out, counts)
        parts = split(out, counts)
        parts[self.rank][...] = source
        self._go_around(parts[self.rank], [parts[self.rank - hop] for hop in range(1, self.size)])

    def alltoall(self, source: Array, out: Array, counts: Sequence[Sequence[int]]) -> None:
        if self.connects_on_use or max(map(max, counts)) * out.itemsize < _DIRECT_BYTES:
            return super().alltoall(source, out, counts)
        received = split(out, [row[self.rank] for row in counts])
        self._directly(self._trade, split(source, counts[self.rank]), received)

    def _scatter(self, source: Array, pieces: list[Array], counts: list[int]) -> list[Array]:
        """Large pieces come only from `reducescatter`, where all ranks have the same lengths."""
        if self.connects_on_use or max(piece.nbytes for piece in pieces) < _DIRECT_BYTES:
            return super()._scatter(source, pieces, counts)
        received = split(self.scratch("receive", sum(counts), source.dtype), counts)
        self._directly(self._trade, pieces, received)
        return received

    def ring_reducescatter(
        self, source: Array, out: Array, counts: Sequence[int], reduction: Reduction
    ) -> None:
        """In an all-to-all, many ranks send to one at once, and a switch drops their packets."""
        if not is_full_float(source.dtype) or reduction.prescale != 1.0:
            self.reducescatter(source, out, counts, reduction)  # a ring would round at every hop
            return
        parts = split(source, counts)
        terms = [parts[self.rank - hop] for hop in range(2, self.size)] + [parts[self.rank]]
        lengths = list(map(len, terms[:-1]))
        totals = [*split(self.scratch("ring", sum(lengths), source.dtype), lengths), out]
        self._go_around(parts[self.rank - 1], totals, terms)
        scale(out, reduction.postscale, reduction.divisor)

    def _go_around(
        self, first: Array, places: Sequence[Array], terms: Sequence[Array] = ()
    ) -> None:
        """Receive into each place, add its term, and pass it on."""

        def hops() -> None:
            receives = [_post(self.group.recv, place, self._previous) for place in places]
            sends = []
            for hop, (place, receive) in enumerate(zip(places, receives, strict=True)):
                sends.append(_post(self.group.send, places[hop - 1] if hop else first, self._next))
                _wait_for(receive)
                if terms:
                    place += terms[hop]
            _wait_for(*sends)

        if not self._has_neighbours:
            # A send would wait for ever to connect to a dead rank. This ring can be given up.
            self.exchange(b"")
            self._has_neighbours = True
        self._directly(hops)

    def _trade(self, sent: Sequence[Array], received: Sequence[Array]) -> None:
        """Send each rank its array, and receive that rank's."""
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        posted = [_post(self.group.recv, received[peer], peer) for peer in peers]
        posted += [_post(self.group.send, sent[peer], peer) for peer in peers]
        received[self.rank][...] = sent[self.rank]
        _wait_for(*posted)

    def _directly(self, move: Callable[..., None], *arguments: Sequence[Array]) -> None:
        """Run sends and receives of our own, where `move` posts all receives first.

        Gloo sends only once it has heard that the peer is ready. In its all-gather and all-to-all
        that word queues behind the peer's data, so the two directions of a link take turns.
        """
        self._is_direct = True
        try:
            self.still_waiting()
            if self._on_slow is None:  # as on a sender's thread, whose waits only `abort` ends
                return move(*arguments)
            # These waits cannot be cut into slices, so this thread watches another that waits.
            moved = in_background("hvdp-gloo", move, *arguments)
            try:
                while not wait([moved], SLICE_SECONDS).done:
                    self.still_waiting()
            except BaseException:
                self._break_connections()
                wait([moved])
                raise
            moved.result()
        except PeerError:
            raise
        except RuntimeError as error:
            raise PeerError(self._cause(error)) from None
        finally:
            self._is_direct = False

    def abort(self, reason: str) -> None:
        is_first = self._aborted is None
        super().abort(reason)
        if is_first and self._is_direct and self._on_slow is None:
            in_background("hvdp-gloo", self._break_unless_exiting)

    def _break_unless_exiting(self) -> None:
        with _dropping:
            self._break_connections()

    def _break_connections(self) -> None:
        """Gloo cannot cancel a send or a receive, but it fails them all when one times out."""
        peers = {self._previous, self._next} if self.connects_on_use else {*range(self.size)}
        for peer in peers - {self.rank}:
            with contextlib.suppress(RuntimeError):  # a dead peer's fails with no timeout
                self.group.recv([torch.empty(1)], peer, _TAG + 1).wait(_AT_ONCE)

    def close(self) -> None:
        if self._work is not None and not self._work.is_completed():
            held = [self._work, self.group, self._store]
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))  # so that exit does not destroy it
            with contextlib.suppress(RuntimeError):  # Python 3.12.0 to 3.12.2 start none at exit
                threading.Thread(target=_drop_when_done, args=(held,), daemon=True).start()
        self._work = self.group = None
        super().close()
