"""Error feedback for a gradient tape, which cannot see what becomes of its results.

The weights show it afterwards. A gradient counts as applied once they have moved, and until then
its commit can be taken back. A further gradient at the same weights may be added to the first or
may replace it, so it travels dense: that owes nothing, and is right in both cases.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hvdp.compression.codec import Codec
from hvdp.compression.feedback import CodecHook
from hvdp.core import runtime
from hvdp.core.arrays import Array
from hvdp.gradients.hook import GradBucket
from hvdp.log import notice

_SAMPLED = 2048  # values of each tensor

Sample = dict[str, Array]
"""By name, every `stride`-th value of each tensor that the codec compresses."""


def stride(size: int) -> int:
    """Odd, so that a sample does not follow a few columns of a matrix."""
    return size // _SAMPLED | 1


def _joined(sample: Sample, like: Sample) -> Array:
    parts = [sample.get(name, np.zeros(len(each))) for name, each in like.items()]
    return np.nan_to_num(np.concatenate([np.zeros(0), *parts]), posinf=0, neginf=0)


@dataclass
class _Window:
    """The gradients that were taken at one value of the weights."""

    weights: Sample = field(default_factory=dict)
    move: Sample = field(default_factory=dict)
    """The change that led to those weights."""
    follows_several: bool = False
    results: list[Array] = field(default_factory=list)
    """The first reduced gradient, the sum of those in the middle, and the last."""
    undo: Callable[[], None] | None = None
    """Takes back the commit of the first gradient, which is the only one that may be coded."""

    def has_ended(self, weights: Sample) -> bool:
        return not self.weights or any(
            each.tobytes() != self.weights[name].tobytes() for name, each in weights.items()
        )

    def move_to(self, weights: Sample) -> Sample:
        with np.errstate(all="ignore"):
            return {name: weights[name] - each for name, each in self.weights.items()}

    def applied_first(self, weights: Sample) -> bool:
        """Whether the first gradient has had a part in taking the model to `weights`."""
        if not self.has_ended(weights):
            return False
        if len(self.results) < 2:
            return True
        first, *rest = self.results
        move = _joined(self.move_to(weights), weights)
        momentum, decay = _joined(self.move, weights), _joined(weights, weights)

        def misfit(gradient: Array) -> float:
            # The signs are for Adam and its relatives, which level the gradient's entries.
            terms = np.stack([gradient, np.sign(gradient), momentum, decay], axis=1)
            terms /= np.abs(terms).max(axis=0) + 1e-300
            return float(np.linalg.norm(terms @ np.linalg.lstsq(terms, move, None)[0] - move))

        with_it = min(misfit(first), misfit(first + sum(rest)))
        return with_it < min(misfit(rest[-1]), misfit(sum(rest[1:], rest[0])))


class TapeHook(CodecHook):
    """The adapter calls `observe` before each pass."""

    def __init__(self, codec: Codec) -> None:
        super().__init__(codec)
        self._window = _Window()
        self._result: Sample = {}
        self._read: Callable[[], Sample | None] = lambda: None
        self._warned = False

    def take_over(self, old: CodecHook) -> None:
        super().take_over(old)
        if isinstance(old, TapeHook):
            self._window, self._warned = old._window, old._warned

    def observe(self, weights: Sample, read: Callable[[], Sample | None]) -> None:
        """`read` samples the weights for a checkpoint, or gives None if it cannot."""
        window, self._read, self._result = self._window, read, {}
        if window.has_ended(weights):
            if window.undo is not None and not window.applied_first(weights):
                window.undo()
            window = self._window = _Window(
                weights, window.move_to(weights), follows_several=len(window.results) > 1
            )
        # In a loop that always takes several, no step should rest on the fit in `applied_first`.
        self.suspended = window.follows_several or bool(window.results)
        if window.follows_several and window.results and not self._warned:
            self._warned = True
            if runtime.rank() == 0:
                notice(
                    f"A tape with {type(self.codec).__name__} takes several gradients in each "
                    "step, and cannot know which will be applied, so it sends them uncompressed. "
                    "To log a gradient, use a tape without the codec. To add gradients up, use "
                    "plain tapes and DistributedOptimizer(compression=..., "
                    "backward_passes_per_step=...)."
                )

    def reduce(self, bucket: GradBucket) -> None:
        if bucket.metadata[bucket.transport.rank] is None:
            self._window = _Window()  # a rank in join() commits for good
        super().reduce(bucket)
        for spec, out in zip(bucket.specs, bucket.outs, strict=True):
            if spec.name in self._window.weights:
                self._result[spec.name] = out[:: stride(len(out))].astype(np.float64)

    def commit(self) -> None:
        window = self._window
        if window.results:
            self.discard()
        else:
            steps, undo = self.residuals.steps, self.residuals.undo_for_commit()
            super().commit()
            if self.residuals.steps == steps:
                return  # it has overflowed, so a loss scaler skips it
            window.undo = undo
        window.results.append(_joined(self._result, window.weights))
        if len(window.results) > 3:
            window.results[1] += window.results.pop(2)

    def state_dict(self) -> dict[str, Any]:
        window = self._window
        weights = window.undo and self._read()
        if not window.undo or not weights or window.applied_first(weights):
            return super().state_dict()
        redo = self.residuals.undo_for_commit()  # the script may yet apply the gradient
        window.undo()
        state = super().state_dict()
        redo()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A saved state may arrive with the first bucket, after `observe`.
        self._window = _Window(self._window.weights)
        super().load_state_dict(state)
