"""`DistributedOptimizer`, and the wrapper for the optimizers of `tf.compat.v1.train`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from hvdp.adapter import Adasum, Average, ProcessSet, Sum, global_process_set
from hvdp.adapter.stores import reducer_options
from hvdp.compression import Compression
from hvdp.gradients.functional import FunctionalStore, ReducerOptions
from hvdp.keras.optimizer import distribute
from hvdp.tensorflow import gradients
from hvdp.tensorflow.bridge import quick_call, unconverted
from hvdp.tensorflow.collectives import grouped_allreduce
from hvdp.tensorflow.operations import FRAMEWORK
from hvdp.tensorflow.replica import SessionReplica
from hvdp.tensorflow.variables import key_of, native

__all__ = ["DistributedOptimizer"]

Pairs = list[tuple[Any, Any]]


class _DistributedOptimizer(tf.compat.v1.train.Optimizer):
    """Reduces in `compute_gradients`."""

    def __init__(
        self, optimizer: Any, name: str, use_locking: bool, options: ReducerOptions
    ) -> None:
        super().__init__(use_locking, name)
        self._optimizer, self.distribution = optimizer, options
        self._due: Any = True
        self._reduced: tuple[FunctionalStore | None, Sequence[Any]] = None, ()

    def register_local_var(self, var: Any) -> None:
        """Leave this variable's gradient unreduced."""
        self.distribution.keep_local(key_of(var))

    @unconverted
    def compute_gradients(self, *args: Any, **kwargs: Any) -> Pairs:
        return self._reduce(self._optimizer.compute_gradients(*args, **kwargs))

    def _reduce(self, pairs: Pairs) -> Pairs:
        local, variables = zip(*pairs, strict=True)
        reduced, self._due = gradients.reduce_gradients(self.distribution, local, variables)
        self._reduced = self.distribution.latest, list(map(native, variables))
        return list(zip(reduced, variables, strict=True))

    @unconverted
    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: Any = None, **more: Any
    ) -> Any:
        pairs = list(grads_and_vars)
        if self.distribution.passes == 1:
            return self._update(pairs, global_step, name=name, **more)
        return tf.cond(
            tf.convert_to_tensor(self._due),
            lambda: tf.group(self._update(pairs, global_step, name=name, **more)),
            lambda: tf.group([] if global_step is None else global_step.assign_add(1)),
        )

    def _update(self, pairs: Pairs, global_step: Any, **more: Any) -> Any:
        update = self._optimizer.apply_gradients(pairs, global_step, **more)
        store, variables = self._reduced
        replica = store and store.reducer.replicas.replica
        if not isinstance(replica, SessionReplica):
            return update
        with tf.control_dependencies([update]):
            return tf.group(quick_call(replica.take, [replica.fingerprints(variables)]))

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()


class _AdasumOptimizer(_DistributedOptimizer):
    """Steps on local gradients, and combines the ranks' changes to the weights."""

    def __init__(self, *wrapping: Any) -> None:
        super().__init__(*wrapping)
        self._exempt: set[Any] = set()

    def register_local_var(self, var: Any) -> None:
        self._exempt.add(key_of(var))

    def _reduce(self, pairs: Pairs) -> Pairs:
        if self.distribution.passes == 1:
            return pairs
        self.distribution.keep_local(*(key_of(variable) for _, variable in pairs))
        return super()._reduce(pairs)  # which only adds them up

    def _update(self, pairs: Pairs, global_step: Any, **more: Any) -> Any:
        shared = [v for g, v in pairs if g is not None and key_of(v) not in self._exempt]
        before = [tf.raw_ops.DeepCopy(x=variable.read_value()) for variable in shared]
        with tf.control_dependencies(before):
            stepped = super()._update(pairs, global_step, **more)
        with tf.control_dependencies([stepped]):
            changes = [v.read_value() - old for v, old in zip(shared, before, strict=True)]
        changes = grouped_allreduce(changes, compression=self.distribution.compression, op=Adasum)
        triples = zip(shared, before, changes, strict=True)
        return tf.group(stepped, [v.assign(old + change) for v, old, change in triples])


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    *,
    weight_by_batch_size: bool = False,
) -> Any:
    """Wrap a `tf.compat.v1.train.Optimizer` or a Keras optimizer, so that it reduces."""
    adasum = op == Adasum and isinstance(optimizer, tf.compat.v1.train.Optimizer)
    options = reducer_options(
        FRAMEWORK,
        "optimizer",
        compression,
        num_groups,
        groups,
        op=Sum if adasum else op,
        predivide=gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
        scale_local=scale_local_gradients and not adasum,
        passes=backward_passes_per_step,
        average_passes=average_aggregated_gradients,
        weight_by_batch_size=weight_by_batch_size,
    )
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return distribute(optimizer, options)
    if weight_by_batch_size:
        raise ValueError("weight_by_batch_size needs a Keras optimizer. Use a tape with count=.")
    if options.passes > 1 and tf.executing_eagerly():
        raise ValueError(
            "backward_passes_per_step needs graph mode with a tf.compat.v1 optimizer. "
            "When running eagerly, use a Keras optimizer."
        )
    wrapping = (optimizer, name or f"Distributed{type(optimizer).__name__}", use_locking, options)
    if not adasum:
        return _DistributedOptimizer(*wrapping)
    if average_aggregated_gradients:
        raise ValueError("op=Adasum does not take average_aggregated_gradients; leave it False.")
    if process_set is not global_process_set:
        raise NotImplementedError("An optimizer with op=Adasum needs the global process set.")
    return _AdasumOptimizer(*wrapping)
