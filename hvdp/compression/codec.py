"""The interface of a compressor that keeps state and chooses its own collectives."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

from hvdp.compression.arrays import Tensor
from hvdp.compression.group import Group


@dataclass
class Gradient:
    """One tensor of a bucket. `value` and `out` are contiguous float32, in its shape."""

    name: str
    value: Tensor
    """This rank's gradient plus its residual; always finite. Leave in it what was not sent."""
    out: Tensor
    """Fill it with the estimate of the ranks' mean `value`, the same on all ranks."""
    state: dict[str, Any]
    """Arrays and plain values that the codec keeps for this tensor on this rank."""


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of {least} or more, not {value!r}.")
    return int(value)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows and columns for the cut between two axes that comes closest to a square.

    A convolution's output channels come first in PyTorch and last in Keras; this suits both.
    """
    cuts = [(math.prod(shape[:at]), math.prod(shape[at:])) for at in range(1, len(shape))]
    return min(cuts, key=sum, default=(1, math.prod(shape)))


class Codec:
    """Subclass this and write `exchange`. Keep only settings on it, since optimizers share it.

    Error feedback, overflow steps, loss scales and checkpoints are handled around it.
    """

    error_feedback = True
    warmup_steps = 0
    min_elements = 4096
    on_device = False
    """Whether `exchange` also takes torch tensors on a GPU. If not, it gets NumPy copies."""

    def __init__(
        self, *, error_feedback: bool = True, warmup_steps: int = 0, min_elements: int = 4096
    ) -> None:
        """The first `warmup_steps` steps go dense, as do tensors below `min_elements`."""
        self.error_feedback = bool(error_feedback)
        self.warmup_steps = whole_number("warmup_steps", warmup_steps, 0)
        self.min_elements = whole_number("min_elements", min_elements, 1)

    def accepts(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether to compress this tensor. The answer must be the same on all ranks."""
        return math.prod(shape) >= self.min_elements

    def exchange(self, gradients: list[Gradient], group: Group) -> None:
        """Fill each gradient's `out`. All ranks are here with the same names and shapes."""
        raise NotImplementedError(f"{type(self).__name__} must define exchange(gradients, group).")

    def bytes_sent(self, shape: tuple[int, ...], ranks: int) -> float:
        """What one of `ranks` ranks sends in a step for an accepted tensor. Optional."""
        raise NotImplementedError(f"{type(self).__name__} does not predict its bytes.")

    def __repr__(self) -> str:
        # Ranks compare this, so it holds only settings that print alike everywhere.
        settings = (
            f"{key}={value!r}"
            for key, value in vars(self).items()
            if not key.startswith("_") and isinstance(value, int | float | str)
        )
        return f"{type(self).__name__}({', '.join(settings)})"

    @classmethod
    def compress(cls, tensor: Any) -> Any:
        raise ValueError(
            f"{cls.__name__} keeps state from step to step, so it works in an optimizer or "
            "a gradient tape only. For one collective use Compression.fp16 or Compression.bf16."
        )
