"""Extends `Model.make_train_function`, since an optimizer cannot see the model that uses it.

A model's compiled step must follow its optimizer, which may be wrapped anew at any time. And on
TensorFlow, Keras 3 turns XLA on when it sees a GPU, although XLA cannot compile a reduction.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hvdp.adapter import Average, ProcessSet, Sum, global_process_set, runtime
from hvdp.gradients.functional import ReducerOptions
from hvdp.keras import replica
from hvdp.keras.backend import backend, is_keras_3, keras, package_of
from hvdp.keras.compat import Layer, key_of, layers_of, trains_on_jax, xla_off
from hvdp.keras.fitting import with_a_row
from hvdp.keras.hooks import options_of, telling
from hvdp.keras.layer_state import running_statistics
from hvdp.keras.sync_batch_norm import batch_sizes, synchronize, was_synchronized
from hvdp.log import notice


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Join the job. All ranks call, and further calls do nothing.

    `comm` is a list of ranks or an mpi4py communicator that becomes the whole world.
    `process_sets` is the same list of sets on all ranks, or "dynamic" to allow `add_process_set`.
    """
    runtime.init(comm, process_sets)
    # A custom step may reduce through a tape, which is wrapped only once XLA is tracing it.
    if _may_use_xla(keras):
        extend_models(keras)


def _may_use_xla(package: Any) -> bool:
    return is_keras_3(package) and package.backend.backend() == "tensorflow"


def has_builtin_step(model: Layer) -> bool:
    return getattr(model.train_step, "__func__", None) is package_of(model).Model.train_step


def synchronize_model(model: Layer) -> bool:
    """`synchronize` over the ranks that its optimizer reduces over."""
    options, layers = options_of(model.optimizer), layers_of(model)
    changed = synchronize(layers, options.process_set if options else global_process_set)
    if is_keras_3(package_of(model)) and any(map(was_synchronized, layers)):
        model.jit_compile = False  # as compile() would have chosen, had it known
    return changed


@contextmanager
def _replaced(target: Any, **attributes: Any) -> Iterator[None]:
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _split_step(model: Layer, data: Any) -> Any:
    """Keras's own step under XLA, except for the update. Nothing in the step needs its result."""
    import tensorflow as tf

    variables: list[Any] = []

    def forward_and_backward(data: Any) -> Any:
        pairs: list[Any] = []
        with _replaced(model.optimizer, apply_gradients=pairs.extend):
            logs = type(model).train_step(model, data)
        variables[:] = [variable for _, variable in pairs]
        return logs, [gradient for gradient, _ in pairs]

    # Made anew for each trace of the caller, as the first runs before the optimizer is built.
    logs, gradients = tf.function(forward_and_backward, jit_compile=True, autograph=False)(data)
    if variables:
        model.optimizer.apply_gradients(zip(gradients, variables, strict=True))
    return logs


def _around_xla(model: Layer, reduces: bool) -> dict[str, Any]:
    """The attributes that the model needs while its step is made, to keep reductions from XLA."""
    if has_builtin_step(model):
        return {**xla_off(model), "train_step": lambda d: _split_step(model, d)} if reduces else {}
    if not runtime.is_initialized():
        return {}
    if runtime.rank() == 0:
        notice(
            f"{type(model).__name__}.train_step runs without XLA, which cannot compile "
            "a reduction. Pass jit_compile=False to compile() to silence this."
        )
    return xla_off(model)


def _batch_size(package: Any, data: Any) -> Any:
    """That of the targets if there are any, since the loss is a mean over them."""
    if is_keras_3(package):
        flatten, shape = package.tree.flatten, package.ops.shape
    else:
        import tensorflow as tf

        flatten, shape = tf.nest.flatten, tf.shape
    arrays = flatten([data[1:2] if isinstance(data, tuple | list) else (), data])
    return shape(next(each for each in arrays if getattr(each, "shape", ()) != ()))[0]


def _has_summed_loss(model: Layer) -> bool:
    losses = model.loss.values() if isinstance(model.loss, dict) else model.loss
    losses = losses if isinstance(losses, Collection) else [losses]
    return any(getattr(loss, "reduction", None) == "sum" for loss in losses)


def _weighted(model: Layer, step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, which now tells the optimizer how many samples its last argument has."""
    package = package_of(model)
    if _has_summed_loss(model):
        raise ValueError(
            "weight_by_batch_size expects a loss that is a mean over the batch. Leave out "
            "reduction='sum', or use op=hvd.Sum in place of the option."
        )

    def weighted(*args: Any) -> Any:
        size, data = _batch_size(package, args[-1]), args[-1]
        # Keras cannot differentiate a batch that it knows to be empty, and its statistics are NaN.
        if size == 0 if isinstance(size, int) else running_statistics(layers_of(model)):
            data = with_a_row(package, data, size)
        batch_sizes.append(size)
        try:
            return telling(model.optimizer, "batch_size", size, step, *args[:-1], data)
        finally:
            batch_sizes.pop()

    return weighted


def _averaging_statistics(model: Layer, options: ReducerOptions, step: Callable[..., Any]) -> Any:
    """On JAX the optimizer never sees the running statistics, so the step averages them."""
    found = set(map(key_of, running_statistics(layers_of(model))))
    found -= {*options.local, *replica.declared_local}
    places = [at for at, v in enumerate(model.non_trainable_variables) if key_of(v) in found]
    if not places or not options.process_set.included():
        return step

    def averaging(*args: Any) -> Any:
        logs, (trainable, values, *rest) = step(*args)
        # The last element counts the ranks that have not joined.
        flat = keras.ops.concatenate([*(values[at].ravel() for at in places), keras.ops.ones(1)])
        sums = backend().collective(
            "allreduce", flat, op=Sum, name="running_statistics", process_set=options.process_set
        )
        values, means = list(values), sums / sums[-1]
        for at in places:
            old = values[at]
            values[at] = means[: old.size].reshape(old.shape).astype(old.dtype)
            means = means[old.size :]
        return logs, (trainable, values, *rest)

    return averaging


def _around_step(model: Layer, options: ReducerOptions, step: Callable[..., Any]) -> Any:
    # Nothing says whether the loss of a custom step is a mean or a sum.
    is_mean = has_builtin_step(model) and options.op == Average and not _has_summed_loss(model)
    if is_mean or options.weight_by_batch_size:
        step = _weighted(model, step)
    if not trains_on_jax(model):
        return step

    def showing(state: Any, data: Any) -> Any:
        frozen = list(zip(model.non_trainable_variables, state[1], strict=False))
        return telling(model.optimizer, "frozen", frozen, step, state, data)

    return _averaging_statistics(model, options, showing)


def _calling_with(model: Layer, function: Callable[..., Any], **attributes: Any) -> Any:
    def call(*args: Any) -> Any:
        with _replaced(model, **attributes):
            return function(*args)

    return call


@functools.cache
def extend_models(package: Any) -> None:
    original, may_use_xla = package.Model.make_train_function, _may_use_xla(package)

    @functools.wraps(original)
    def make_train_function(model: Layer, force: bool = False) -> Any:
        is_made = force or model.train_function is None
        if options := options_of(getattr(model, "optimizer", None)):
            settings = (weakref.ref(options), len(options.local))
            if is_made or vars(model).get("_hvdp_traced") != settings:
                synchronize_model(model)
                replica.show([model] if model.built else [], options.process_set)
                vars(model)["_hvdp_traced"], force, is_made = settings, True, True
        uses_xla = may_use_xla and is_made and model.jit_compile
        attributes = _around_xla(model, options is not None) if uses_xla else {}
        if options and is_made:
            step = attributes.get("train_step", model.train_step)
            attributes["train_step"] = _around_step(model, options, step)
        with _replaced(model, **attributes):
            made = original(model, force)
        if attributes and not is_keras_3(package):  # it looks for `train_step` only when it traces
            made = model.train_function = _calling_with(model, made, **attributes)
        return made

    package.Model.make_train_function = make_train_function
