"""A part of the data that is made at the top of an elastic script, and follows every resize."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from hvdp.adapter.order import is_before_elastic_run, is_tf_data
from hvdp.core import runtime

Ranks = TypeVar("Ranks", bound=Hashable)
_DESCRIPTIONS = {"shape", "size", "ndim", "dtype", "device", "element_spec", "cardinality"}


def following(data: object, now: Callable[[], Ranks], divide: Callable[[Ranks], Any]) -> Any:
    """`divide(now())`, which is a part of `data`. It is made anew whenever `now()` changes."""
    if not is_before_elastic_run():
        return divide(now())
    if is_tf_data(data) and _reshuffles(data):
        raise ValueError(
            "This tf.data.Dataset is shuffled anew in each epoch, so a rank that joins later would "
            "have another order, and the parts would overlap. Shuffle after shard(), or with "
            "reshuffle_each_iteration=False, or use hvd.batches of arrays."
        )
    latest = functools.lru_cache(1)(divide)
    return (_Dataset if is_tf_data(data) else _View)(lambda: latest(now()))


def _reshuffles(data: Any) -> bool:
    return vars(data).get("_reshuffle_each_iteration") or any(map(_reshuffles, data._inputs()))


class _View:
    """Stands for the present ranks' part. Before the training function it gives out no samples."""

    is_shard = True

    def __init__(self, present: Callable[[], Any]) -> None:
        self._present = present
        present()  # so that bad data is refused at once

    def _contents(self) -> Any:
        if runtime.current() and is_before_elastic_run():
            raise ValueError(
                "What is taken from this shard here would be for the present ranks only, and lose "
                "samples once they change. Transform the data before dividing it, or inside the "
                "function under @hvd.elastic.run."
            )
        return self._present()

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._present(), name)
        return found if name in _DESCRIPTIONS else getattr(self._contents(), name)

    def __len__(self) -> int:
        return len(self._present())

    def __getitem__(self, at: object) -> Any:
        return (self._present() if isinstance(at, int) else self._contents())[at]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._contents())

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._contents(),)


class _Dataset(_View):
    """Repeats the script's transformations after a resize, since `cache()` keeps the old part."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._present())  # Keras takes only a real one

    def __getattr__(self, name: str) -> Any:
        is_method = callable(getattr(self._present(), name))
        if not is_method or name.startswith("_") or name in _DESCRIPTIONS:
            return super().__getattr__(name)

        def call(*args: object, **kwargs: object) -> Any:
            derive = functools.lru_cache(1)(lambda data: getattr(data, name)(*args, **kwargs))
            if is_before_elastic_run() and is_tf_data(derive(self._present())):
                return _Dataset(lambda: derive(self._present()))
            return derive(self._contents())

        return call
