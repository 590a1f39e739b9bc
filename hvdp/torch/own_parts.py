"""Makes one rank's `optimizer.state_dict()` whole, from the shards and residuals of all ranks."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.optim import Optimizer

from hvdp.adapter import calls
from hvdp.compression.feedback import CodecHook
from hvdp.gradients.reducer import GradientReducer
from hvdp.log import notice
from hvdp.torch.sharding.update import Pieces, ShardedUpdate, assembled, spread_entries

_CANNOT_ASK = (
    "state_dict() could not get the other ranks' parts. They hand them over only to the training "
    "thread, while they are in the job and have not loaded another state since the last step. Call "
    "hvd.save(), or optimizer.consolidate_state_dict(), on every rank."
)


class _Part(NamedTuple):
    pieces: Pieces
    residuals: dict[str, Any]


class OwnParts:
    """What only this rank has of one optimizer's state."""

    def __init__(self, reducer: GradientReducer, update: ShardedUpdate | None) -> None:
        self._reducer, self._update = reducer, update
        self._residuals = reducer.hook.residuals if isinstance(reducer.hook, CodecHook) else None

    @property
    def _name(self) -> str:
        return f"{self._reducer.name}.state_dict"

    def _part(self) -> _Part:
        pieces = self._update.own_pieces() if self._update else {}
        return _Part(pieces, self._residuals.save(alone=True) if self._residuals else {})

    def offer(self) -> None:
        """The optimizer has stepped."""
        if (self._update or self._residuals) and (comm := self._reducer.comm):
            owner = weakref.ref(self)
            comm.parts.offers[self._name] = lambda: (alive := owner()) and alive._part()

    def __del__(self) -> None:
        """A rank may return from `main()` while another is still about to save."""
        comm = self._reducer.comm
        if comm is not None and self._name in comm.parts.offers and not comm.forked:
            comm.offer_for_now(self._name, self._part())

    @contextmanager
    def collected(self, optimizer: Optimizer) -> Iterator[None]:
        """Inside, the optimizer shows the state of all ranks."""
        comm, residuals, state = self._reducer.comm, self._residuals, optimizer.state
        spread = spread_entries(optimizer) if self._update else {}
        # The other ranks' checkpoints hold their own residuals, which together resume exactly too.
        lacks_residuals = comm and comm.rank == 0 and residuals and residuals.has_only_own
        if self._update and spread:
            self._update.wait_for_weights()
        answers = calls.collect(comm, self._name) if comm and (spread or lacks_residuals) else None
        parts: list[_Part] = [each or _Part({}, {}) for each in answers or ()]
        if residuals and lacks_residuals:
            saved = [part.residuals for part in parts]
            found = [(each.get("steps"), list(each.get("ranks", ()))) for each in saved]
            if found == [(residuals.steps, [rank]) for rank in range(residuals.size)]:
                residuals.hold_all(saved)
            elif comm and self._name in comm.parts.offers:
                notice(f"Error feedback will restart at zero from this checkpoint. {_CANNOT_ASK}")
        try:
            pieces = [part.pieces for part in parts]
            whole = {param: assembled(entry, pieces) for param, entry in spread.items()}
        except LookupError:
            raise RuntimeError(f"The optimizer is sharded, and {_CANNOT_ASK}") from None
        try:
            optimizer.state = {**state, **whole} if whole else state  # type: ignore[assignment]
            yield
        finally:
            optimizer.state = state
