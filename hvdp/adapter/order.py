"""Finds out whether the ranks have their data in the same order, before it is divided."""

from __future__ import annotations

import itertools
import json
import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from hvdp.adapter.dealing import columns
from hvdp.control.rank import elastic_client
from hvdp.core import runtime
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.gradients import digest
from hvdp.gradients.registry import registry

SAMPLES, _CHECKS = 8, 128
_checks: weakref.WeakKeyDictionary[object, Counter[str]] = weakref.WeakKeyDictionary()


def inherits(data: object, name: str) -> bool:
    """Whether it is of a framework's class, which this asks without importing the framework."""
    return any(kind.__name__ == name for kind in data.__class__.__mro__)


def is_tf_data(data: object) -> bool:
    return inherits(data, "DatasetV2")


def is_hugging_face_stream(data: object) -> bool:
    return type(data).__module__ == "datasets.iterable_dataset"


def is_before_elastic_run() -> bool:
    """Whether this is the top of an elastic script, which a rank that joins later runs alone."""
    return elastic_client.current() is not None and not registry().in_elastic_run


def of_sample(sample: object) -> int:
    """A digest of the numbers and strings in a sample. Other objects count by their type."""

    def plain(value: Any) -> object:
        if not hasattr(value, "__array__"):
            return value if np.isscalar(value) or isinstance(value, tuple | list) else type(value)
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError):  # NumPy lacks its dtype or its device
            return tuple(value.shape)
        if array.dtype != object:
            return digest.of_bytes(array.tobytes())
        return [plain(each) for each in array.flat]

    return digest.of_value([plain(column) for column in columns(sample)])


def outline(data: Any) -> object:
    """What can be compared of a data set without running the script's code for a sample."""
    if isinstance(data, int):
        return data
    if is_tf_data(data):
        return _tf_outline(data)
    if inherits(data, "Subset"):
        return of_sample(np.asarray(data.indices)), outline(data.dataset)
    data = data.tensors if inherits(data, "TensorDataset") else data
    if isinstance(data, Mapping | tuple):
        return tuple(map(outline, data.values() if isinstance(data, Mapping) else data))
    if type(data).__module__ == "datasets.arrow_dataset":
        data = data.with_format(None)
    elif not (isinstance(data, list | range) or getattr(data, "shape", None)):
        return (len(data), _listed_files(data)) if hasattr(data, "__len__") else None
    length = len(data) if isinstance(data, list | range) else int(data.shape[0])
    places = np.linspace(0, length - 1, min(length, SAMPLES), dtype=int).tolist()
    return length, of_sample(tuple((getattr(data, "iloc", data)[at],) for at in places))


def _listed_files(data: Any) -> tuple[str, ...]:
    """Some of the names in a data set's lists. Their folders may differ from host to host."""
    found, step = list[str](), len(data) // SAMPLES + 1
    for value in getattr(data, "__dict__", {}).values():
        if isinstance(value, list | tuple) and len(value) == len(data):
            names = (
                each[0] if isinstance(each, tuple) and each else each for each in value[::step]
            )
            found += [os.path.basename(n) for n in names if isinstance(n, str | os.PathLike)]
    return tuple(found)


def _tf_outline(data: Any) -> object:
    """Its arrays and its seeds. To read samples would change the order of a seeded shuffle."""
    found = map(vars(data).get, ("_seed", "_seed2"))
    seeds = [int(seed) for seed in found if seed is not None and hasattr(seed, "numpy")]
    if (seeds and not any(seeds)) or vars(data).get("_deterministic") == "false":
        raise ValueError(
            "This tf.data.Dataset has another order on each rank, so their parts would overlap. "
            "Give shuffle() and list_files() a seed, and leave out deterministic=False, in all "
            "that comes before it is divided."
        )
    arrays = vars(data).get("_tensors", ()) if inherits(data, "_TensorSliceDataset") else ()
    arrays = [
        array for array in arrays if hasattr(array, "numpy") and array.dtype.is_numpy_compatible
    ]
    return seeds, outline(tuple(arrays)), tuple(map(_tf_outline, data._inputs()))


class OrderCheck:
    """Compares the data of one call with that of the first rank which has made the same call.

    It waits for no rank. Only a job's first calls are checked, since a loop may make one each step.
    """

    def __init__(self, what: str, process_set: ProcessSet = global_process_set) -> None:
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("hvdp."):
            frame = frame.f_back
        self._call = f"{what}() at {frame.f_code.co_filename}:{frame.f_lineno}"
        self._key = _numbered(f"{self._call} {process_set.ranks} {is_before_elastic_run()}")

    def __bool__(self) -> bool:
        return bool(self._key)

    def require_same(self, *signs: object) -> None:
        """One of the `signs` must be as on that rank."""
        if not (self._key and (key := _numbered(self._key))):
            return
        job = runtime.engine().job
        mine = [job.rank, *map(digest.of_value, signs)]
        rank, *theirs = json.loads(job.put_first(key, json.dumps(mine).encode()))
        if signs and theirs and set(theirs).isdisjoint(mine[1:]):
            raise ValueError(
                f"The data of {self._call} differs between rank {rank} and rank {job.rank}, or its "
                "order does, so their parts would overlap. Give every rank the whole data, sort "
                "lists of files, and seed what shuffles it alike on all ranks. In an elastic job, "
                "put shuffled batches in the state."
            )

    def passing(self, samples: Iterable[Any]) -> Iterator[Any]:
        """The samples of a stream, whose first ones are compared as they pass."""
        samples, seen = iter(samples), []
        for sample in itertools.islice(samples, SAMPLES):
            seen.append([*map(of_sample, sample if type(sample) is tuple else columns(sample))])
            yield sample
        # Augmented images may differ, as long as something that tells samples apart does not.
        self.require_same(*(column for column in zip(*seen, strict=False) if len(set(column)) > 1))
        yield from samples


def _numbered(key: str) -> str:
    """Empty if nothing is to be checked, as in a forked worker, which cannot reach the others."""
    if (engine := runtime.current()) is None or engine.job.size == 1:
        return ""
    counts = _checks.setdefault(engine, Counter())
    if counts.total() >= _CHECKS:
        return ""
    counts[key] += 1
    return f"{key} {counts[key]}"
