"""Turns the losses that a transformation reads or evaluates into those of the joined batches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from hvdp.adapter import Array, Sum, runtime
from hvdp.adapter.collectives import Allreduce
from hvdp.adapter.framework import Call
from hvdp.gradients.functional import ReducerOptions
from hvdp.jax.bridge import Arrays, Callback, is_inexact
from hvdp.jax.collectives import ByHand, gather_values
from hvdp.jax.compat import PyTree
from hvdp.jax.gradients import mean_count
from hvdp.jax.leaves import checksum
from hvdp.jax.operations import Operation, reduction

_VALUES = ("value", "loss")
_LOSS_FUNCTIONS = ("value_fn", "obj_fn", "loss_fn")
_DERIVATIVE_FUNCTIONS = ("grad_fn", "value_and_grad_fn", "hvp_fn", "hessian_fn")


def per_item(
    options: ReducerOptions, extra: Mapping[str, PyTree], count: PyTree
) -> dict[str, PyTree]:
    """`extra`, with a loss that is a sum over `count` items made ready for `join` to average."""
    if count is None:
        return dict(extra)
    given = {name for name, each in extra.items() if each is not None}
    if refused := sorted(given & {"grad", *_LOSS_FUNCTIONS, *_DERIVATIVE_FUNCTIONS}):
        raise ValueError(
            f"update() cannot take count= together with {refused[0]}=. Divide each rank's summed "
            "loss by hvd.allreduce(count), and give no count."
        )
    sums = {name: extra[name] for name in _VALUES if name in given}
    divisor = mean_count(options, count) if sums else 1
    return {**extra, **jax.tree.map(lambda each: each / divisor, sums)}


def join(
    options: ReducerOptions,
    extra: Mapping[str, PyTree],
    local: PyTree,
    reduced: PyTree,
    state: PyTree,
) -> tuple[PyTree, dict[str, PyTree]]:
    """The gradients and the extra arguments for the wrapped transformation. All members call."""
    joined = {name: each for name, each in extra.items() if each is not None}
    for name in _arguments_of(extra.get("value_fn")) - {"value", "grad"}:
        joined.pop(name, None)  # the transformation only passes it on
    combine = reduction("loss", options.process_set, options.op)
    if "grad" in joined:
        joined["grad"] = reduced if extra["grad"] is local else _floating(combine, extra["grad"])
    if options.op == Sum and "value" in joined and (stored := _stored_value(state)) is not None:
        # optax.value_and_grad_from_state gives what the last line search has summed already.
        (is_stored,) = Callback(partial(_all, options), np.bool_)(stored == extra["value"])
        pick = partial(jax.tree.map, partial(jnp.where, is_stored))
        reduced = pick(local, reduced)
        if "grad" in joined:
            joined["grad"] = pick(extra["grad"], joined["grad"])
    else:
        is_stored = False
    for name, given in joined.items():
        if name in _VALUES and not callable(given):
            joined[name] = jax.tree.map(partial(_value, options, is_stored), given)
        elif name in (*_LOSS_FUNCTIONS, *_DERIVATIVE_FUNCTIONS) and callable(given):
            joined[name] = _JoinedFunction(options, given, name in _LOSS_FUNCTIONS)
    return reduced, {**extra, **joined}


def _arguments_of(function: Callable[..., PyTree] | None) -> set[str]:
    with suppress(TypeError, ValueError):
        return set(inspect.signature(function).parameters) if function else set()
    return set()


def _stored_value(state: PyTree) -> jax.Array | None:
    """The loss that a line search has kept beside its gradient."""

    def keeps(node: object) -> bool:
        return hasattr(node, "value") and getattr(node, "grad", None) is not None

    return next((node.value for node in jax.tree.leaves(state, keeps) if keeps(node)), None)


def _all(options: ReducerOptions, flag: Array | bool) -> bool:
    return all(gather_values(bool(flag), "loss.summed", options.process_set).values())


def _value(options: ReducerOptions, is_stored: jax.typing.ArrayLike, value: jax.Array) -> jax.Array:
    (joined,) = reduction("loss", options.process_set, options.op)(value)
    if options.op != Sum or joined.ndim:
        return joined
    is_summed = Callback(
        lambda x, stored: _all(options, stored or x.item() in ByHand.sums), np.bool_
    )
    return jnp.where(is_summed(value, is_stored)[0], value, joined)


def _floating(collective: Callable[..., Arrays], tree: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    sent = {at: leaf for at, leaf in enumerate(leaves) if is_inexact(leaf) or type(leaf) is float}
    results = dict(zip(sent, collective(*sent.values()) if sent else (), strict=True))
    return structure.unflatten([results.get(at, leaf) for at, leaf in enumerate(leaves)])


class _Replicated(Operation):
    """Returns values that all members share as they are, and averages their gradients."""

    def evaluate(self, inputs: Arrays, compiled: object = None) -> Arrays:
        return list(inputs)


class _JoinedFunction:
    """A function of the parameters and a rank's batch, turned into one of the joined batches.

    Its derivatives of any order are those of the joined batches too.
    """

    def __init__(
        self, options: ReducerOptions, local: Callable[..., PyTree], is_loss: bool
    ) -> None:
        self._options, self._is_loss = options, is_loss
        self.__wrapped__ = local  # optax chooses its arguments by the signature

    def __call__(self, params: PyTree, *args: PyTree, **kwargs: PyTree) -> PyTree:
        process_set, summing = self._options.process_set, self._options.op == Sum
        before = Callback(self._reductions)() if summing else []
        params = _floating(_Replicated(Call("loss", None, process_set), Allreduce()), params)
        local = self.__wrapped__(params, *args, **kwargs)
        mean = _floating(reduction("loss", process_set), local)
        if not summing:
            return mean
        (factor,) = Callback(self._factor)(*before, checksum(local))
        return _floating(lambda *leaves: [leaf * factor for leaf in leaves], mean)

    def _reductions(self) -> int:
        """Counts the script's own allreduces that make a sum by hvdp unnecessary.

        For a loss only sums count. An averaged loss must still be summed, like its gradients.
        """
        return (ByHand.runs[Sum] if self._is_loss else ByHand.runs.total()) % (1 << 31)

    def _factor(self, before: Array, mine: Array) -> int:
        """The number of members, which turns the mean into the sum, or 1 if it is the sum already.

        That is so if the function has called allreduce, and gives the same result on all members.
        """
        process_set = self._options.process_set
        mark = int(mine) if self._reductions() != before else -1
        marks = set(gather_values(mark, "loss.summed", process_set).values())
        return 1 if len(marks) == 1 and -1 not in marks else runtime.communicator(process_set).size
