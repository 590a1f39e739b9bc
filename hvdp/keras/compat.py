"""Every private name of Keras 3 and of tf-keras that hvdp uses.

A name is looked up when its feature is used, so one that is missing stops only that feature.
"""

from __future__ import annotations

import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MethodType
from typing import Any, TypeAlias

from hvdp.adapter.order import inherits, is_tf_data
from hvdp.frameworks import PrivateNames
from hvdp.gradients.functional import VariableKey
from hvdp.keras.backend import is_keras_3, keras, package_of, package_of_class

Layer: TypeAlias = keras.layers.Layer
Optimizer: TypeAlias = keras.optimizers.Optimizer

_WRAPPING, _LAYERS = "wrapping an optimizer", "finding a model's layers and their weights"
_MOMENTS, _RESUMING = "synchronised batch normalisation", "resuming from BackupAndRestore"
_LAYERWISE, _STATE = "LARS and LAMB", "sending and committing an optimizer's state"


def _names(package: Any) -> PrivateNames:
    title, tested = ("Keras", "3.16") if is_keras_3(package) else ("tf-keras", "2.22")
    return PrivateNames(title, package.__version__, tested)


def _private(owner: Any, name: str, feature: str) -> Any:
    """An attribute of one of Keras's objects or classes."""
    try:
        return getattr(owner, name)
    except AttributeError:
        kind = owner if isinstance(owner, type) else type(owner)
        raise _names(package_of_class(kind)).missing(f"{kind.__name__}.{name}", feature) from None


def _in_tf_keras(name: str, feature: str) -> Any:
    return _names(sys.modules["tf_keras"]).get(f"tf_keras.src.{name}", feature)


# Layers


def is_layer(value: object) -> bool:
    package = package_of(value)
    return package is not None and isinstance(value, package.layers.Layer)


def layers_of(model: Layer) -> list[Layer]:
    """The model and all the layers within it, in the same order on all ranks."""
    return list(_private(model, "_flatten_layers", _LAYERS)())


def own_weights(layer: Layer) -> list[Any]:
    """The layer's weights, without those of the layers within it."""
    noun = "variables" if is_keras_3(package_of(layer)) else "weights"
    names = (f"_trainable_{noun}", f"_non_trainable_{noun}")
    return [weight for name in names for weight in _private(layer, name, _LAYERS)]


def key_of(variable: Any) -> VariableKey:
    """On TensorFlow, a variable of Keras 3 shares its key with the one that it wraps."""
    inner = vars(variable).get("_value")
    return VariableKey.of(inner if hasattr(inner, "handle") else variable)


def is_vocabulary(weight: object) -> bool:
    """Whether it is the object for a lookup table that tf-keras lists among the weights."""
    return type(weight).__name__ == "VocabWeightHandler"


def instances(*bases: type) -> list[Any]:
    """All objects of these classes. It takes some 50 ms, so it is not for every step."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if any(b in kind.__mro__ for b in bases)}
    return [each for each in objects if type(each) in kinds]


_owners: weakref.WeakKeyDictionary[VariableKey, Callable[[], Any]] = weakref.WeakKeyDictionary()
"""For each variable that has been sought, a weak reference to its layer, or what gives None."""


def note_owners(layers: Iterable[Layer]) -> None:
    """Spares `owners` its search for the weights of these layers."""
    for layer in layers:
        _owners.update((VariableKey.of(w), weakref.ref(layer)) for w in own_weights(layer))


def owners(variables: Iterable[Any]) -> list[Layer]:
    """The layers that have these variables as their own, in that order.

    A variable does not know its layer, so the first call for it searches all layers in memory.
    """
    packages = [module for name in ("keras", "tf_keras") if (module := sys.modules.get(name))]
    # A plain tf.Variable can be a weight in tf-keras only.
    keys = {
        id(v): VariableKey.of(v) for v in variables if package_of(v) or "tf_keras" in sys.modules
    }
    if unknown := {identity: key for identity, key in keys.items() if key not in _owners}:
        layers = instances(*(package.layers.Layer for package in packages))
        refs = {
            id(w): weakref.ref(x) for x in layers if hasattr(x, "built") for w in own_weights(x)
        }
        _owners.update({key: refs.get(identity, lambda: None) for identity, key in unknown.items()})
    found = (_owners[key]() for key in keys.values())
    return list({id(layer): layer for layer in found if layer is not None}.values())


def asks_for_synchronization(layer: Layer) -> bool:
    """Whether it is a batch normalisation that was made with `synchronized=True`."""
    return getattr(layer, "synchronized", False) is True and (
        hasattr(layer, "_moments") or isinstance(layer, package_of(layer).layers.BatchNormalization)
    )


def own_moments(kind: type) -> Callable[..., Any]:
    """The method in which a class of batch normalisation computes the mean and the variance."""
    return _private(kind, "_moments", _MOMENTS)


def extend_moments(target: Any, kind: type, join: Callable[..., Any]) -> None:
    """Make `target`, a layer or a subclass of `kind`, take its moments from `join`.

    That is called with the layer, its inputs, mask and axes, and Keras's own mean and variance.
    """

    def _moments(layer: Layer, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # Keras 3 passes (mask), and tf-keras (axes, keep_dims, mask=...).
        if is_keras_3(package_of(layer)):
            axes = _private(layer, "_reduction_axes", _MOMENTS)
            mask = kwargs.get("mask", args[0] if args else None)
        else:
            axes, mask = args[0], kwargs.get("mask")
        local = own_moments(kind)(layer, inputs, *args, **kwargs)
        return join(layer, inputs, mask, list(axes), *local)

    if isinstance(target, kind):
        own_moments(kind)  # Keras would never call a replacement for a method that it lacks
        vars(target)["_moments"] = MethodType(_moments, target)
    else:
        target._moments = _moments


# Optimizers


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a `LossScaleOptimizer`, and any other as it is."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def is_legacy(optimizer: Optimizer) -> bool:
    """Whether it is from tf-keras's `optimizers.legacy`."""
    package = sys.modules.get("tf_keras")
    return package is not None and isinstance(optimizer, package.optimizers.legacy.Optimizer)


def build(optimizer: Optimizer, variables: Iterable[Any]) -> None:
    """Create the optimizer's own variables, unless it has them."""
    if is_legacy(inner := innermost(optimizer)):
        _private(inner, "_create_all_weights", _STATE)(list(variables))
    elif hasattr(optimizer, "build") and not getattr(optimizer, "built", False):
        optimizer.build(variables)  # which in tf-keras does nothing the second time


def built_for(optimizer: Optimizer) -> list[Any]:
    """The variables that an optimizer of Keras 3 updates when it is given none."""
    return _private(optimizer, "_trainable_variables", _WRAPPING)


def optimizers() -> list[Optimizer]:
    """All that are in memory, without those that a loss scaler has inside."""
    packages = [module for name in ("keras", "tf_keras") if (module := sys.modules.get(name))]
    bases = [package.optimizers.Optimizer for package in packages]
    if "tf_keras" in sys.modules:
        bases += [packages[-1].optimizers.legacy.Optimizer, *loss_scaler_classes()]
    # The constructor of one may have raised.
    found = [each for each in instances(*bases) if hasattr(innermost(each), "iterations")]
    inside = {id(innermost(each)) for each in found if innermost(each) is not each}
    return [each for each in found if id(each) not in inside]


def updated_by(optimizer: Optimizer, named: Mapping[str, Any]) -> list[str] | None:
    """The names of those variables that the optimizer has state for, or None if it has none."""
    inner = innermost(optimizer)
    if is_keras_3(package_of(inner)):
        keys = set(map(key_of, built_for(inner) if inner.built else ()))
        return [name for name, v in named.items() if key_of(v) in keys] if keys else None
    ids = getattr(inner, "_slots" if is_legacy(inner) else "_index_dict", None)
    return [n for n, v in named.items() if getattr(v, "_unique_id", 0) in ids] if ids else None


def call_counter(optimizer: Optimizer) -> Any:
    """The variable in which Keras 3 counts every call of `apply`. Early versions had it public."""
    inner = innermost(optimizer)
    is_public = "iterations" in vars(inner)
    return inner.iterations if is_public else _private(inner, "_iterations", _WRAPPING)


def methods_giving_pairs(optimizer: Optimizer) -> list[str]:
    """The methods in which an optimizer of tf-keras makes (gradient, variable) pairs."""
    if is_legacy(optimizer):
        _private(optimizer, "_compute_gradients", _WRAPPING)
    return ["compute_gradients", "_compute_gradients", "aggregate_gradients"]


def loss_scaler_classes() -> list[type]:
    """The two classes behind tf-keras's `LossScaleOptimizer`."""
    name = "mixed_precision.loss_scale_optimizer:LossScaleOptimizer"
    return [_in_tf_keras(name + suffix, _WRAPPING) for suffix in ("", "V3")]


def settings_of(optimizer: Optimizer) -> list[Any]:
    """The learning rate, the loss scale and the like, which tf-keras leaves out of `variables`."""
    inner = innermost(optimizer)
    found = [inner.learning_rate]  # which makes a legacy optimizer create its `_hyper`
    if is_legacy(inner):
        hyper = sorted(_private(inner, "_hyper", _STATE).items())
        found += [value for name, value in hyper if name != "learning_rate"]
    if inner is not optimizer and getattr(optimizer, "dynamic", False):
        scale = _private(optimizer, "_loss_scale", _STATE)
        found += [scale.current_loss_scale, scale.counter]
    return found


def velocities(optimizer: Optimizer) -> list[Any]:
    """The state that `momentum` multiplies, where the learning rate is folded into it."""
    feature, kinds = "momentum_correction", {kind.__name__ for kind in type(optimizer).__mro__}
    if not {"SGD", "RMSprop"} & kinds:
        return []
    if is_legacy(optimizer):
        slots = _private(optimizer, "_slots", feature).values()
        return [each["momentum"] for each in slots if "momentum" in each]
    # Until it is built, the only variable of a tf-keras optimizer is its step count.
    is_built = optimizer.built if hasattr(optimizer, "built") else len(optimizer.variables) > 1
    if not is_built or not optimizer.momentum:
        return []
    found = _private(optimizer, "momentums" if "SGD" in kinds else "_momentums", feature)
    return [variable for variable in found if variable is not None]


class SelfDecayingOptimizer(keras.optimizers.Optimizer):
    """A base, alike in Keras 3 and tf-keras, for optimizers whose update includes weight decay."""

    _slot_names: tuple[str, ...]
    """Subclasses name here the state that they keep for each variable."""

    def __init__(self, learning_rate: Any, **kwargs: Any) -> None:
        # If this hook had another name, Keras would decay the weights a second time.
        _private(keras.optimizers.Optimizer, "_apply_weight_decay", _LAYERWISE)
        if is_keras_3(keras):
            super().__init__(learning_rate=learning_rate, **kwargs)
        else:
            super().__init__(**kwargs)
            self._learning_rate = _private(self, "_build_learning_rate", _LAYERWISE)(learning_rate)

    def build(self, variables: Any) -> None:
        if getattr(self, "built", False) or getattr(self, "_built", False):
            return
        super().build(variables)
        add, names = self.add_variable_from_reference, self._slot_names
        self._buffers = [add(variable, name) for variable in variables for name in names]
        self._built = True

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if not is_keras_3(keras):
            serialize = _private(self, "_serialize_hyperparameter", _LAYERWISE)
            config["learning_rate"] = serialize(self._learning_rate)
        return config

    def _apply_weight_decay(self, variables: Any) -> None:
        """Subclasses do that in `update_step`."""

    def _decays(self, variable: Any) -> bool:
        return _private(self, "_use_weight_decay", _LAYERWISE)(variable)

    def _buffers_of(self, variable: Any) -> list[Any]:
        if is_keras_3(keras):
            index = _private(self, "_get_variable_index", _LAYERWISE)(variable)
        else:
            key = _private(self, "_var_key", _LAYERWISE)(variable)
            index = _private(self, "_index_dict", _LAYERWISE)[key]
        count = len(self._slot_names)
        return self._buffers[index * count : (index + 1) * count]


# Models and fit()


def session() -> Any:
    """The session in which tf-keras runs a v1 graph."""
    return _in_tf_keras("backend:get_session", "broadcast_global_variables")()


def xla_off(model: Layer) -> dict[str, bool]:
    """The attributes that turn XLA off in a model of Keras 3, past the checks of its setter."""
    _private(model, "_jit_compile", "reducing outside XLA")
    return {"_jit_compile": False}


def trains_on_jax(model: Layer) -> bool:
    package = package_of(model)
    return package.backend.backend() == "jax" and isinstance(model, package.Model)


def fetch_from_fit(model: Layer) -> None:
    """On JAX, `fit` keeps the values to itself and leaves the variables empty. Fill them."""
    if trains_on_jax(model):
        _private(model, "jax_state_sync", "committing during fit()")()


def retrace(model: Layer) -> None:
    """Drop the model's compiled steps, which hold all state besides variables as constants."""
    if getattr(model, "train_function", None) is not None:
        model.make_train_function(force=True)  # fit() may be under way, and makes it only once
    if hasattr(model, "test_function"):
        model.test_function = model.predict_function = None


def running(method: str, callback: Any) -> dict[str, Any] | None:
    """The local variables of the model's `fit` or `evaluate` that is calling `callback`, if any."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method:
            listed = getattr(frame.f_locals.get("callbacks"), "callbacks", ())
            if any(each is callback for each in listed):
                return frame.f_locals
        frame = frame.f_back
    return None


def begin_fit_at(model: Layer, choose: Callable[[Any], Any], backups: list[bool]) -> None:
    """Make `fit` begin at `choose` of its own place, which `BackupAndRestore` may have set.

    `backups` says of each such callback whether it is still listed, and so will end its work.
    """
    if is_keras_3(package_of(model)):
        if backups:
            _private(model, "_initial_epoch", _RESUMING)
        model._initial_epoch = choose(getattr(model, "_initial_epoch", None))
        return
    name = "_maybe_load_initial_counters_from_ckpt"
    original = _private(type(model), name, _RESUMING)

    def initial_counters(*arguments: Any) -> Any:
        del vars(model)[name]
        counters = original(model, *arguments)
        if backups and not any(backups):
            _private(model, "_training_state", _RESUMING)
            model._training_state = None
        return choose(counters)

    vars(model)[name] = initial_counters


def is_shuffled(data: Any, shuffle: object) -> bool:
    """Whether `fit` reads `data` in a random order. `shuffle` is its argument of that name."""
    if is_tf_data(data):
        sources = data._inputs()
        return inherits(data, "_ShuffleDataset") or any(is_shuffled(s, False) for s in sources)
    is_indexed = hasattr(data, "__getitem__")  # Keras ignores `shuffle` for other data
    return bool(shuffle) if is_indexed else inherits(getattr(data, "sampler", 0), "RandomSampler")


def skip_batches(fit: Mapping[str, Any], count: int) -> None:
    """Make the epoch that begins leave out its first batches. `fit` is what `running` gave."""
    feature = "resuming in the middle of an epoch"
    if (handler := fit.get("data_handler")) is not None:  # as in tf-keras
        _private(handler, "_initial_step", feature)
        handler._initial_step = count
        for _ in range(count):
            next(fit["iterator"], None)
        return
    epochs = fit["epoch_iterator"]
    steps = _private(epochs, "_enumerate_iterator", feature)

    def later_steps() -> Iterator[Any]:
        del epochs._enumerate_iterator
        # On JAX, newer versions give the batches of several steps as one item.
        is_stacked = hasattr(epochs, "_one_batch_ahead_iterator") and hasattr(
            sys.modules.get("keras.src.trainers.data_adapters.data_adapter_utils"),
            "super_batch_iterator",
        )
        for step in steps():
            if step[0] >= count:
                yield step
                continue
            for _ in range(1 if is_stacked else epochs.steps_per_execution):
                next(step[-1], None)

    epochs._enumerate_iterator = later_steps


class Callback(keras.callbacks.Callback):
    """Also serves a tf-keras model in a program whose default is Keras 3."""

    _needs_batches = True
    """If so, tf-keras waits for the logs of each training batch and calls the callback."""

    def _implements_train_batch_hooks(self) -> bool:
        return self._needs_batches

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks
