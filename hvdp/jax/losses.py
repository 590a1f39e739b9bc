"""Turns the losses that a transformation reads or evaluates into those of the joined batches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress

import jax

from hvdp.adapter import ProcessSet, Sum
from hvdp.adapter.collectives import Allreduce
from hvdp.adapter.framework import Call
from hvdp.gradients.functional import ReducerOptions
from hvdp.jax.bridge import Arrays, is_inexact
from hvdp.jax.compat import PyTree
from hvdp.jax.gradients import mean_count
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
    options: ReducerOptions, extra: Mapping[str, PyTree], local: PyTree, reduced: PyTree
) -> dict[str, PyTree]:
    """The extra arguments for the wrapped transformation. All members call."""
    joined = {name: each for name, each in extra.items() if each is not None}
    for name in _arguments_of(extra.get("value_fn")) - {"value", "grad"}:
        joined.pop(name, None)  # the transformation only passes it on
    mean = reduction("loss", options.process_set)
    for name, given in joined.items():
        is_function = name in (*_LOSS_FUNCTIONS, *_DERIVATIVE_FUNCTIONS) and callable(given)
        if not (is_function or (name in (*_VALUES, "grad") and not callable(given))):
            continue
        if options.op == Sum:
            raise ValueError(
                f"update() cannot take {name}= under op=Sum, since hvdp cannot tell whether that "
                "has been summed over the ranks already. Use op=Average, and multiply each rank's "
                "loss by hvd.size()."
            )
        if is_function:
            joined[name] = _JoinedFunction(options.process_set, given)
        else:
            joined[name] = reduced if given is local else _floating(mean, given)
    return {**extra, **joined}


def _arguments_of(function: Callable[..., PyTree] | None) -> set[str]:
    with suppress(TypeError, ValueError):
        return set(inspect.signature(function).parameters) if function else set()
    return set()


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

    def __init__(self, process_set: ProcessSet, local: Callable[..., PyTree]) -> None:
        self._process_set = process_set
        self.__wrapped__ = local  # optax chooses its arguments by the signature

    def __call__(self, params: PyTree, *args: PyTree, **kwargs: PyTree) -> PyTree:
        params = _floating(_Replicated(Call("loss", None, self._process_set), Allreduce()), params)
        local = self.__wrapped__(params, *args, **kwargs)
        return _floating(reduction("loss", self._process_set), local)
