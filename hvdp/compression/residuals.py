"""What a codec's hook remembers: staged by a round, committed by a step, saved by name.

An array that was saved or loaded is never written to again, so a checkpoint needs no copies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hvdp.compression.arrays import HOST, HostOps, Tensor
from hvdp.log import notice
from hvdp.transport.base import Transport

VERSION = 1
_FEW_STEPS = 10

Part = dict[str, dict[str, Any]]
"""One rank's saved entries, by tensor name."""


class Entry(NamedTuple):
    shape: Sequence[int]
    residual: Tensor | None
    state: dict[str, Any]
    scale: float = 1.0
    """The loss scale that the residual is multiplied by."""


class _Holding(NamedTuple):
    """Whose residuals a rank holds. `steps` is -1 unless they come from a checkpoint."""

    steps: int
    size: int
    ranks: tuple[int, ...]


_NOTHING = _Holding(-1, 0, ())


def _entries(part: Part) -> dict[str, Entry]:
    return {name: Entry(**saved) for name, saved in part.items()}


def _pooled(parts: Iterable[Part], factor: float) -> dict[str, Entry]:
    """`factor` times the sum of the ranks' residuals. The codec's own state starts afresh."""
    pooled: dict[str, Entry] = {}
    for part in parts:
        for name, (shape, residual, _, scale) in _entries(part).items():
            if residual is not None:
                _, total, _, unit = pooled.get(name, Entry(shape, 0.0, {}, scale))
                pooled[name] = Entry(shape, total + residual * (factor * unit / scale), {}, unit)
    return pooled


def _broadcast(transport: Transport, value: Any, root: int, ops: HostOps) -> Any:
    data = bytearray(transport.signer.dumps(value) if transport.rank == root else 0)
    length = int(transport.exchange(str(len(data)).encode())[root])
    tensor = ops.adopt(np.frombuffer(data or bytearray(length), np.uint8))
    transport.broadcast(ops.array(tensor), root)
    return value if transport.rank == root else transport.signer.loads(ops.to_host(tensor).data)


class Residuals:
    def __init__(self) -> None:
        self.steps = 0
        self.ops = HOST
        """Computes where the last bucket lay."""
        self.size = 0
        """The number of ranks that the entries suit; 0 until `redistribute` has run."""
        self._committed: dict[str, Entry] = {}
        self._staged: dict[str, Entry] = {}
        self._holding = _NOTHING
        self._parts: dict[int, Part] = {}
        """All ranks' entries, from `load` or `hold_all`, until the next step."""
        self._private: set[str] = set()
        """The committed residuals that no checkpoint refers to, whose memory may be reused."""
        self._spares: dict[str, Tensor] = {}
        self._seen: set[str] = set()
        """The tensors that were reduced since the last step."""
        self._earlier: dict[str, Entry | None] = {}
        """What `undo` puts back."""
        self._finite: dict[HostOps, Tensor] = {}
        """Whether all results since the last step were, as a flag where they were computed."""
        self._gathered_at: list[int] = []
        """The steps of the first three `hold_all`s, for the notice about frequent ones."""

    def begin(self, names: Sequence[str], steps: int) -> None:
        """These tensors are about to be reduced, and the ranks agree to have taken `steps`."""
        self.steps = steps
        if not self._seen.isdisjoint(names) and self._is_spoiled():
            self.discard()  # a loss scaler skipped the last step, and nothing told us
        self._seen.update(names)
        self._earlier.update(zip(names, map(self._staged.get, names), strict=True))

    def latest(self, name: str, shape: tuple[int, ...]) -> Entry:
        """A gradient that is reduced twice before a step goes on from its staged entry."""
        entry = self._staged.get(name) or self._committed.get(name)
        return entry if entry and tuple(entry.shape) == shape else Entry(shape, None, {})

    def stage(self, name: str, entry: Entry) -> None:
        self._staged[name] = entry

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._staged.pop(name, None)

    def undo(self, names: Iterable[str]) -> None:
        """Put back what was staged for these tensors before their last reduction."""
        for name in names:
            self._staged.pop(name, None)
            if (entry := self._earlier.pop(name, None)) is not None:
                self._staged[name] = entry

    def buffer(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Room for a tensor's next residual. New pages would cost as much as a codec's work."""
        spare = self._spares.pop(name, None)
        if isinstance(spare, np.ndarray) and spare.shape == shape and self.ops is HOST:
            return spare
        return self.ops.empty(shape)

    def keep_only_if(self, is_finite: Tensor) -> None:
        """If a result was not finite, nothing of this round may be kept."""
        earlier = self._finite.get(self.ops)
        self._finite[self.ops] = is_finite if earlier is None else is_finite & earlier

    def _is_spoiled(self) -> bool:
        """It waits for a GPU."""
        return not all(ops.to_host(flag) for ops, flag in self._finite.items())

    def commit(self, scale: float) -> None:
        if self._seen and not self._is_spoiled():
            self.steps += 1
            self._parts = {}
            for name, entry in self._staged.items():
                if name in self._private and self.ops is HOST:
                    self._spares[name] = self._committed[name].residual
                self._committed[name] = entry._replace(scale=scale)
            self._private.update(self._staged)
        elif not self.size:
            self.load(None)  # a rank that trains alone has left its checkpoint behind
        self.discard()

    def undo_for_commit(self) -> Callable[[], None]:
        """Call before `commit`. The result takes it back, as long as nothing was reduced since."""
        steps, committed = self.steps, dict(self._committed)

        def undo() -> None:
            self.steps, self._committed, self._spares, self._private = steps, committed, {}, set()

        return undo

    def discard(self) -> None:
        self._staged, self._earlier, self._seen, self._finite = {}, {}, set(), {}

    def redistribute(self, transport: Transport, summing: bool) -> None:
        """Make the ranks' entries one whole, after a start, a load or a change of ranks.

        Only the sum of all ranks' residuals is an update that the weights lack. Some alone would
        act as a false gradient, so an incomplete set is dropped.
        """
        messages = transport.exchange(bytes(transport.signer.dumps(tuple(self._holding))))
        holdings = [_Holding(*transport.signer.loads(message)) for message in messages]
        held = [holding for holding in holdings if holding.ranks]
        whole = [rank for rank, h in enumerate(holdings) if 0 < h.size == len(h.ranks)]
        before = held[0].size if held else 0
        owners = sorted(rank for holding in held for rank in holding.ranks)
        if whole and holdings[whole[0]].steps >= 0:
            if len(whole) < transport.size or len(set(holdings)) > 1:
                self._parts = _broadcast(transport, self._parts, whole[0], self.ops)
            if len(self._parts) == transport.size:
                self._committed = _entries(self._parts[transport.rank])
            else:
                factor = 1 / (transport.size if summing else len(self._parts))
                self._committed = _pooled(self._parts.values(), factor)
        elif len({h[:2] for h in held}) != 1 or owners != list(range(before)):
            self._committed = {}
        elif before != transport.size:
            factor = 1.0 if summing else transport.size / before
            self._committed = _pooled([self.own_part()], factor)
        self.size, self._parts, self._private = transport.size, {}, set()
        self._holding = _Holding(-1, transport.size, (transport.rank,))

    def own_part(self) -> Part:
        """This rank's entries, on the host."""
        part, to_host, self._private = {}, self.ops.to_host, set()
        for name, entry in self._committed.items():
            state = {key: to_host(value) for key, value in entry.state.items()}
            part[name] = entry._replace(residual=to_host(entry.residual), state=state)._asdict()
        return part

    def save(self, alone: bool = False) -> dict[str, Any]:
        """`alone` leaves out what `hold_all` added."""
        parts = self._parts
        if self.size and (alone or not parts):
            parts = {self._holding.ranks[0]: self.own_part()}
        return {"version": VERSION, "steps": self.steps, "size": self._holding.size, "ranks": parts}

    @property
    def has_only_own(self) -> bool:
        return self.size > 1 and not self._parts

    def is_scaled(self) -> bool:
        """Whether what was loaded comes from training with a loss scale."""
        return any(saved["scale"] != 1 for part in self._parts.values() for saved in part.values())

    def hold_all(self, saved: Sequence[dict[str, Any]]) -> None:
        """Until the next step, `save` gives what all ranks' `save` gave."""
        steps = self._gathered_at
        if saved and len(steps) < 3 and self.steps not in steps:
            steps.append(self.steps)
            if len(steps) == 3 and steps[2] - steps[1] < _FEW_STEPS and self._holding.ranks == (0,):
                notice(
                    "A commit or an exact checkpoint gathers every rank's error feedback, which "
                    "is more bytes than a step without compression. Make one less often, such as "
                    "every 100 steps."
                )
        self._parts = {rank: part for each in saved for rank, part in each["ranks"].items()}

    def load(self, saved: dict[str, Any] | None) -> None:
        """None starts afresh."""
        self.discard()
        self.size, self._committed, self._private = 0, {}, set()
        if saved is None:
            self.steps, self._parts, self._holding = 0, {}, _NOTHING
            return
        self.steps, self._parts = saved["steps"], dict(saved["ranks"])
        self._holding = _Holding(self.steps, saved["size"], tuple(sorted(self._parts)))
        if len(self._parts) == 1:
            self._committed = _entries(*self._parts.values())
