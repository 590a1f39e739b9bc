"""Gradient tapes whose gradients are reduced over the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import tensorflow as tf

from hvdp.adapter import Adasum, Average, ProcessSet, Sum, global_process_set
from hvdp.adapter.collectives import Allgather, Allreduce
from hvdp.adapter.stores import reducer_options
from hvdp.compression import Compression
from hvdp.compression.applied import TapeHook
from hvdp.compression.feedback import CodecHook
from hvdp.gradients.arguments import checked_count
from hvdp.gradients.functional import ReducerOptions, weights_of
from hvdp.tensorflow import compat, gradients
from hvdp.tensorflow.bridge import unconverted
from hvdp.tensorflow.collectives import reduce_any, size_op
from hvdp.tensorflow.operations import FRAMEWORK, Tensors, call_named, tie
from hvdp.tensorflow.variables import is_variable, key_of, unwrapped

__all__ = ["DistributedGradientTape", "PartialDistributedGradientTape"]


Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


def _values(gradient: Gradient) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _total(options: ReducerOptions, count: Any) -> tf.Tensor:
    """The divisor for gradients that do not travel in a bucket, which would bring it along."""
    checked = tf.debugging.assert_non_negative(count, "A count must be 0 or more.")
    with tf.control_dependencies([] if checked is None else [checked]):
        total = tf.cast(count, tf.float64)
        if options.process_set.included():
            call = call_named("tape.count", None, options.process_set)
            (total,) = FRAMEWORK.apply(call, Allreduce(Sum), [total])
        return tf.where(total > 0, total, 1)


def _differentiable(
    options: ReducerOptions, local: Sequence[Gradient], reduced: Sequence[Gradient], count: Any
) -> list[Gradient]:
    """`reduced`, through which an outer tape reaches the `local` gradients that went into it."""

    def rule(grads: Tensors, which: list[int]) -> Tensors:
        is_member = options.process_set.included()
        call = call_named("tape.grad", None, options.process_set)
        collective = Allreduce(options.op if count is None else Sum)
        results = list(FRAMEWORK.apply(call, collective, grads) if is_member else grads)
        if count is not None:
            total = _total(options, count)
            results = [FRAMEWORK.scale(each, 1 / total) for each in results]
        for index, at in enumerate(which):
            is_gathered = isinstance(reduced[at], tf.IndexedSlices)
            if is_gathered and is_member:
                # The gathered rows are in rank order, so label them to find this rank's own.
                me = options.process_set.rank()
                labels = tf.fill(tf.shape(local[at].indices), me)
                rows = call_named("tape.rows", None, options.process_set)
                (labels,) = FRAMEWORK.apply(rows, Allgather(), [labels])
                results[index] = tf.gather(results[index], tf.where(tf.equal(labels, me))[:, 0])
            elif isinstance(local[at], tf.IndexedSlices) and not is_gathered:
                results[index] = tf.gather(results[index], local[at].indices)
        return results

    tied = tie(list(map(_values, local)), list(map(_values, reduced)), rule)
    return [
        tf.IndexedSlices(values, each.indices, each.dense_shape)
        if isinstance(each, tf.IndexedSlices)
        else values
        for each, values in zip(reduced, tied, strict=True)
    ]


class _DistributedTape(tf.GradientTape):
    """Shares its state with the tape that it wraps, so either may be entered or watch."""

    __slots__ = ("_count", "_op", "_wrapped", "distribution")

    def __init__(self, tape: tf.GradientTape, options: ReducerOptions, op: int, count: Any):
        compat.share_state(self, tape)
        self._wrapped, self.distribution, self._op, self._count = tape, options, op, count

    def register_local_source(self, var: Any) -> None:
        """Leave this variable's gradient unreduced."""
        self.distribution.keep_local(key_of(var))

    def _is_local(self, source: Any) -> bool:
        return is_variable(source) and key_of(source) in self.distribution.local

    def _fusable(self, source: Any) -> bool:
        fixed = is_variable(source) and unwrapped(source).shape.is_fully_defined()
        return fixed and self._op in (Average, Sum)

    @unconverted
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        *,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
        count: Any = None,
    ) -> Any:
        """The reduced gradients, in the structure of `sources`. All members call.

        With a `count`, `target` is a sum over so many items, and the result is the gradient of the
        mean over the items of all ranks.
        """
        count = self._checked(self._count if count is None else count)
        leaves = tf.nest.flatten(sources)
        results = self._wrapped.gradient(target, leaves, output_gradients, unconnected_gradients)
        fused = [at for at, source in enumerate(leaves) if self._fusable(source)]
        if fused:
            variables, local = [leaves[at] for at in fused], [results[at] for at in fused]
            reduced = self._fuse(local, variables, use_generic_names, count)
            for at, gradient in zip(fused, reduced, strict=True):
                results[at] = gradient
        for at in sorted(set(range(len(leaves))) - set(fused)):
            if results[at] is not None:
                results[at] = self._reduce_alone(results[at], leaves[at], at, count)
        gradients.mark_reduced(self.distribution, results)
        return tf.nest.pack_sequence_as(sources, results)

    @unconverted
    def jacobian(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        """Reduced as by `gradient`, but once, since a collective cannot be vectorised."""
        leaves = tf.nest.flatten(sources)
        results = self._wrapped.jacobian(target, list(map(unwrapped, leaves)), *args, **kwargs)
        count = self._checked(self._count)
        reduced = [
            None if result is None else self._reduce_alone(result, leaf, at, count)
            for at, (result, leaf) in enumerate(zip(results, leaves, strict=True))
        ]
        return tf.nest.pack_sequence_as(sources, reduced)

    def batch_jacobian(self, *args: Any, **kwargs: Any) -> Any:
        """Local, since each of its rows belongs to one of this rank's samples."""
        return self._wrapped.batch_jacobian(*args, **kwargs)

    def _checked(self, count: Any) -> tf.Tensor | None:
        if count is None:
            return None
        if self._op != Average:
            raise ValueError("A count makes the gradient a mean, so it needs op=Average.")
        return tf.stop_gradient(count if tf.is_tensor(count) else checked_count(count))

    def _fuse(
        self, local: Sequence[Any], variables: Sequence[Any], generic: bool, count: Any
    ) -> list[Any]:
        options = self.distribution
        # A tape lasts for one step, so its first variable keeps the stores for the next tape.
        options.share_stores_of(key_of(variables[0]))
        results, _ = gradients.reduce_gradients(
            options, local, variables, False, generic, count=count
        )
        shared = [
            at
            for at, (before, after) in enumerate(zip(local, results, strict=True))
            if before is not None and after is not before and not self._is_local(variables[at])
        ]
        tied = _differentiable(
            options, [local[at] for at in shared], [results[at] for at in shared], count
        )
        for at, gradient in zip(shared, tied, strict=True):
            results[at] = gradient
        return results

    def _reduce_alone(self, gradient: Any, source: Any, position: int, count: Any) -> Any:
        options = self.distribution
        is_member, is_local = options.process_set.included(), self._is_local(source)
        if count is not None and (not is_member or (is_local and not options.scale_local)):
            return FRAMEWORK.scale(gradient, 1 / tf.where(count > 0, count, 1))
        if not is_member:
            return gradient
        if count is not None:
            size = tf.cast(size_op(options.process_set.process_set_id or 0), tf.float64)
            gradient = FRAMEWORK.scale(gradient, size / _total(options, count))
        if options.sparse_as_dense or is_local:
            gradient = tf.convert_to_tensor(gradient)
        if is_local:
            size = size_op(options.process_set.process_set_id or 0) if options.scale_local else 1
            return gradient / tf.cast(size, gradient.dtype)
        call = call_named("tape", f"grad_{position}", options.process_set)
        collective = Allreduce(self._op, 1 / options.predivide, options.predivide)
        return reduce_any(call, collective, [gradient], options.compression)[0]

    @unconverted
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Sequence[Any],
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """`gradient`, as the (variable, gradient) pairs that stayed local and the others."""
        leaves = tf.nest.flatten(sources)
        results = self.gradient(target, leaves, output_gradients, use_generic_names)
        pairs = list(zip(leaves, results, strict=True))
        local = [pair for pair in pairs if self._is_local(pair[0])]
        return local, [pair for pair in pairs if not self._is_local(pair[0])]


@unconverted
def DistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    *,
    count: Any = None,
) -> Any:
    """A view of `gradtape` whose `gradient` reduces. It is cheap to make one for every step.

    `count` serves each call of `gradient` that is given none.
    """
    if not isinstance(gradtape, tf.GradientTape):
        raise ValueError(f"Expected a tf.GradientTape, but got a {type(gradtape).__name__}.")
    options = reducer_options(
        FRAMEWORK,
        "tape",
        compression,
        num_groups,
        groups,
        op=Sum if op == Adasum else op,  # Adasum goes tensor by tensor, outside the buckets
        predivide=gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
        scale_local=scale_local_gradients,
    )
    if isinstance(hook := options.make_hook(), CodecHook):
        options = replace(options, make_hook=partial(TapeHook, hook.codec))
    return _DistributedTape(gradtape, options, op, count)


@unconverted
def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
    *,
    count: Any = None,
) -> Any:
    """`DistributedGradientTape`, except that the gradients of `local_layers` stay local."""
    arguments = dict(locals())
    local = weights_of(arguments.pop("local_layers"))
    tape = DistributedGradientTape(**arguments)
    for variable in local:
        tape.register_local_source(variable)
    return tape
