"""From a user's arguments and a list of gradients to the `FunctionalStore` that reduces them.

This serves every framework whose gradients are values that an optimizer is handed.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from hvdp.adapter.dlpack import NARROW_FLOATS, WIDE_FLOATS, stay_on_gpu
from hvdp.adapter.framework import Framework
from hvdp.core import calls, ops
from hvdp.core.arrays import GPU, Array
from hvdp.core.collectives import Allreduce, Broadcast
from hvdp.gradients.arguments import choose_groups
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.functional import FunctionalStore, ReducerOptions, spec_name
from hvdp.gradients.replicas import Replica


def reducer_options(
    framework: Framework[Any],
    label: str,
    compression: Any,
    num_groups: int = 0,
    groups: Any = None,
    **settings: Any,
) -> ReducerOptions:
    """The checked options of one optimizer or tape. `settings` are fields of `ReducerOptions`."""
    chosen: Any = choose_groups(num_groups, groups, framework.is_variable)
    if isinstance(chosen, list):
        chosen = [list(map(framework.key_of, group)) for group in chosen]
    make_hook = partial(framework.hook_for, compression)
    return ReducerOptions(label, make_hook, groups=chosen, compression=compression, **settings)


def store_for(
    framework: Framework[Any],
    options: ReducerOptions,
    gradients: Sequence[Any],
    variables: Sequence[Any] = (),
    names: Sequence[str] = (),
    *,
    on_gpu: bool = False,
    narrow: bool = True,
    **more: Any,
) -> FunctionalStore:
    """The store for these gradients, which is made at the first call.

    Give `variables`, and then a gradient may be None, or `names`, or both. With `on_gpu`, the
    caller casts each gradient to the dtype in the store's `specs`, and back. If `narrow`, that
    cast does the work of 16-bit compression, for which the CUDA driver has no kernel. `more` goes
    to `ReducerOptions.store`.
    """
    names = names or [spec_name(at, variable.name) for at, variable in enumerate(variables)]
    specs = [
        TensorSpec(_dtype_name(weight if g is None else g), tuple(map(int, weight.shape)), name)
        for g, weight, name in zip(gradients, variables or gradients, names, strict=True)
    ]
    keys = list(map(framework.key_of, variables))
    if on_gpu:
        narrow = narrow and options.passes == 1 and options.description in NARROW_FLOATS
        local = {at for at, key in enumerate(keys) if key in options.local}
        for at, spec in enumerate(specs):
            if at not in local and stay_on_gpu([spec.dtype]):
                dtype = options.description if narrow and spec.dtype in WIDE_FLOATS else spec.dtype
                specs[at] = spec._replace(device=GPU, dtype=dtype)
    return options.store(specs, keys, **more)


def _dtype_name(value: Any) -> str:
    """Keras gives a string, and a TensorFlow 1 variable gives a name such as float32_ref."""
    return getattr(value.dtype, "name", value.dtype).removesuffix("_ref")


def mean_over_ranks(store: FunctionalStore, values: Array) -> Array:
    """Of a flat array, over the store's members that have not joined. It keeps equal values."""
    if (comm := store.reducer.comm) is None:
        return values
    request = Allreduce(comm, [np.append(values.astype(np.float64), 1)], op=ops.Sum)
    (sums,) = calls.run(comm, request, "allreduce", f"{store.reducer.name}.running_statistics")
    return (sums[:-1] / sums[-1]).astype(values.dtype)


class StoreReplica(Replica):
    """Knows Horovod's recipe, in which a broadcast just after the first step is in time."""

    def __init__(self, store: FunctionalStore) -> None:
        self._store: FunctionalStore = weakref.proxy(store)
        self._steps = self._broadcasts = 0
        self._last: dict[str, int] = {}

    def stepped(self) -> None:
        self._steps, self._broadcasts = self._store.reducer.steps, Broadcast.made

    def left_by_last_step(self) -> dict[str, int]:
        return self._last

    def last_digests(self) -> dict[str, int]:
        is_mended = self._steps == 1 and self._broadcasts != Broadcast.made
        return {} if is_mended else self.left_by_last_step()
