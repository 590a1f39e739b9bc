"""`add_count`: how many samples or tokens lie behind an optimizer's gradients."""

from __future__ import annotations

from collections.abc import Callable

before_pass: list[Callable[[ItemCount], None]] = []
"""Each is called as a backward pass begins, and may change what is `pending` for it."""


class ItemCount:
    def __init__(self) -> None:
        self.count: float | None = None
        """This rank's, over the passes whose gradients are in `.grad`."""
        self.total: float | None = None
        """That of all ranks, once the gradients have been divided by it."""
        self.pending: float | None = None
        """What was added for the pass to come."""
        self._last_added: float | None = None
        self._may_be_stale = False
        """Whether `zero_grad()` came after `pending`, which may be for a batch that was dropped."""

    def add(self, count: float) -> None:
        earlier = 0 if self._may_be_stale else self.pending or 0
        if earlier and count:
            raise ValueError(
                "add_count() was called twice with no backward pass between. If both counts are "
                "for the next pass, give their sum in one call. If the first was for a batch that "
                "was dropped, call optimizer.zero_grad() when dropping it."
            )
        self.pending, self._may_be_stale = count + earlier, False

    def begin_pass(self) -> None:
        for tell in before_pass:
            tell(self)
        if self.pending is not None:
            self.count, self._last_added = (self.count or 0) + self.pending, self.pending
        self.pending, self._may_be_stale = None, False

    def begin_closing(self, is_reduced: bool, has_values: bool) -> None:
        """The script asks for the reduced gradients, outside a backward pass."""
        if is_reduced and self.pending and not self._may_be_stale:
            self.pending = None
            raise ValueError(
                "add_count() came after backward() had reduced the gradients. Call it before the "
                "backward pass of the loss that it counts."
            )
        if not is_reduced:
            self.pending = (
                0 if self._may_be_stale and self.pending and not has_values else self.pending
            )
            self.begin_pass()

    def cleared(self, after_failure: bool, is_now: bool) -> None:
        """A pass that raised may be tried again without a new count, so its own is kept.

        Unless `is_now`, the gradients were cleared at some earlier time.
        """
        self._may_be_stale |= is_now or self.pending is None
        if self.pending is None and after_failure:
            self.pending = self._last_added
        self.count = self.total = self._last_added = None

    def stepped(self) -> None:
        self.count = self.total = self.pending = self._last_added = None
        self._may_be_stale = False
