"""Error feedback around any codec."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from hvdp.compression.arrays import REAL_FLOATS, Tensor, ops_for
from hvdp.compression.codec import Codec, Gradient
from hvdp.compression.group import Group
from hvdp.compression.residuals import VERSION, Entry, Residuals
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.hook import CommHook, GradBucket
from hvdp.log import notice
from hvdp.transport.reduction import cast


def check_version(state: dict[str, Any]) -> None:
    if state.get("version") != VERSION:
        raise ValueError(
            f"The saved compression state has format {state.get('version')!r}, but this hvdp "
            f"reads format {VERSION}. Upgrade hvdp, or load the checkpoint without that state."
        )


class Users:
    """The hooks that have used a codec, in order, and saved states for those still to come.

    Tapes and optax transformations have no state of their own through which to reach them.
    """

    def __init__(self) -> None:
        self.pending: list[dict[str, Any]] = []
        self._hooks: list[weakref.ref[CodecHook]] = []

    @staticmethod
    def of(codec: Codec) -> Users:
        return vars(codec).setdefault("_users", Users())

    def add(self, hook: CodecHook) -> None:
        self._hooks = [*map(weakref.ref, self.live()), weakref.ref(hook)]
        if self.pending:
            hook.load_state_dict(self.pending.pop(0))

    def load(self, states: Iterable[dict[str, Any]]) -> None:
        """Give the live hooks their states in order, and keep the rest for hooks still to come."""
        self.pending = list(states)
        for hook in self.live():
            hook.load_state_dict(self.pending.pop(0) if self.pending else {})

    def live(self) -> list[CodecHook]:
        return [hook for reference in self._hooks if (hook := reference()) is not None]

    def __reduce__(self) -> Any:
        return Users, ()  # a copy of a codec has its settings only


class CodecHook(CommHook):
    """Adds what the codec left unsent to the next step's gradient.

    The thread that runs a bucket owns it during `reduce`, and the training thread between rounds.
    """

    keeps_state = True
    bucket_factor = 8
    suspended = False
    """Whether this rank asks all ranks to send the coming round dense."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.description = repr(codec)
        self.residuals = Residuals()
        self._accepted: dict[TensorSpec, bool] = {}
        self._loss_scale: Callable[[], float] = lambda: 1.0
        self._used = False

    def take_over(self, old: CodecHook) -> None:
        self.residuals = old.residuals

    def runs_on(self, device: Any) -> bool:
        return self.codec.on_device and device.xp is not None

    def compresses(self, spec: TensorSpec) -> bool:
        if spec not in self._accepted:
            fits = spec.dtype in REAL_FLOATS and spec.nbytes > 0
            self._accepted[spec] = fits and bool(self.codec.accepts(spec.name, spec.shape))
        return self._accepted[spec]

    def use_loss_scale(self, read: Callable[[], float]) -> None:
        self._loss_scale = read

    def metadata(self) -> object:
        if not self._used:
            self._used = True
            Users.of(self.codec).add(self)
        return self.residuals.steps, self.residuals.size, self._loss_scale(), self.suspended

    def reduce(self, bucket: GradBucket) -> None:
        transport, specs, _, outs, reduction, metadata = bucket
        residuals = self.residuals
        # Whatever decides which collectives follow comes from metadata that all ranks share.
        steps, sizes, scales, suspended = zip(*filter(None, metadata), strict=True)
        residuals.ops = ops_for(transport, outs[0], residuals.ops)
        if set(sizes) != {transport.size}:
            residuals.redistribute(transport, summing=reduction.divisor == 1)
        residuals.begin([spec.name for spec in specs], max(steps))
        scale = scales[0]
        if residuals.steps < self.codec.warmup_steps or any(suspended):
            super().reduce(bucket)
        else:
            residuals.keep_only_if(self._compress(bucket, scale))
        if metadata[transport.rank] is None:
            # A joined rank takes no steps, but must not send a residual twice.
            residuals.commit(scale)

    def _compress(self, bucket: GradBucket, scale: float) -> Tensor:
        """Returns whether all results are finite, which is the same on all ranks.

        On a GPU that flag and all others stay there, since reading one would make the host wait.
        """
        transport, specs, sources, outs, reduction, _ = bucket
        ops = self.residuals.ops
        given, results = list(map(ops.tensor, sources)), list(map(ops.tensor, outs))
        coded = [at for at, spec in enumerate(specs) if self.compresses(spec)]
        dense = [at for at, spec in enumerate(specs) if not self.compresses(spec)]
        piggybacked = [at for at in dense if specs[at].dtype == "float32"]
        bucket.allreduce([at for at in dense if specs[at].dtype != "float32"])

        gradients, squares = [], ops.empty([len(coded)])
        for index, at in enumerate(coded):
            gradients.append(self._prepare(specs[at], given[at], results[at], scale))
            value = gradients[-1].value.reshape(-1)
            squares[index] = value @ value
        # Signs and selections would hide an overflow from the other ranks; the squares show it.
        ops.fill_where(~ops.xp.isfinite(squares), [each.value for each in gradients], 0)
        group = Group(transport, ops, [*(given[at] for at in piggybacked), squares])
        if gradients:
            self.codec.exchange(gradients, group)
        *means, squares = group.finish()

        factor = reduction.prescale * reduction.postscale * transport.size / reduction.divisor
        for at, mean in zip(piggybacked, means, strict=True):
            ops.xp.multiply(mean, factor, out=results[at])
        ops.fill_where(~ops.xp.isfinite(squares), [each.out for each in gradients], math.nan)
        for at, gradient in zip(coded, gradients, strict=True):
            result = gradient.out.reshape(-1)
            if factor != 1:
                result *= factor
            if specs[at].dtype != "float32":
                cast(result, results[at])
            residual = gradient.value if self.codec.error_feedback else None
            entry = Entry(specs[at].shape, residual, gradient.state, scale)
            self.residuals.stage(specs[at].name, entry)
        unchecked = dense + [at for at in coded if specs[at].dtype == "float16"]
        return ops.all_finite([squares, *(results[at] for at in unchecked)])

    def _prepare(self, spec: TensorSpec, source: Tensor, out: Tensor, scale: float) -> Gradient:
        residuals, ops = self.residuals, self.residuals.ops
        entry = residuals.latest(spec.name, spec.shape)
        value = residuals.buffer(spec.name, spec.shape).reshape(-1)
        if spec.dtype != "float32":
            out = ops.empty([len(source)])
            cast(source, out)
            source = out
        if entry.residual is None or not self.codec.error_feedback:
            value[...] = source
        else:
            residual = ops.adopt(entry.residual).reshape(-1)
            if entry.scale != scale:
                residual = residual * (scale / entry.scale)
            ops.xp.add(source, residual, out=value)
        state = {key: copy.deepcopy(ops.adopt(item)) for key, item in entry.state.items()}
        return Gradient(spec.name, value.reshape(spec.shape), out.reshape(spec.shape), state)

    def commit(self) -> None:
        self.residuals.commit(self._loss_scale())

    def discard(self) -> None:
        self.residuals.discard()

    def forget(self, names: Iterable[str]) -> None:
        self.residuals.forget(names)

    def undo(self, names: Iterable[str]) -> None:
        self.residuals.undo(names)

    def state_dict(self) -> dict[str, Any]:
        return {"compression": self.description, **self.residuals.save()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            check_version(state)
        if state and state["compression"] != self.description:
            notice(
                f"The checkpoint was trained with {state['compression']}, not {self.description}, "
                "so error feedback starts afresh."
            )
            state = {**state, "size": 0, "ranks": {}}
        self.residuals.load(state or None)
