"""Looks into any value that a module keeps as state, to compare it or to send it."""

from __future__ import annotations

import io
import pickle
import random
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from types import ModuleType

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from hvdp.adapter.fingerprint import fingerprint, stand_ins
from hvdp.gradients.digest import of_value
from hvdp.torch.refusals import explain
from hvdp.torch.tensors import to_array

_GENERATORS = (
    torch.Generator,
    random.Random,
    np.random.Generator,
    np.random.BitGenerator,
    np.random.RandomState,
)


def is_dense(value: object) -> bool:
    """Whether `value` is a tensor that travels as one block of memory."""
    return (
        isinstance(value, Tensor)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def is_random(value: object) -> bool:
    """Whether it is a random generator, or what one gives as its state. Each rank keeps its own."""
    if type(value) is Tensor and is_dense(value) and value.dtype == torch.uint8 and value.is_cpu:
        if value.shape != torch.default_generator.get_state().shape or explain("", value):
            return False
        try:
            torch.Generator().set_state(value)
        except RuntimeError:
            return False
        return True
    if isinstance(value, tuple) and len(value) == 3:  # random.getstate()
        return isinstance(value[1], tuple) and len(value[1]) == 625
    if isinstance(value, tuple) and len(value) == 5:  # np.random.get_state()
        return isinstance(value[0], str) and value[0] == "MT19937"
    return isinstance(value, _GENERATORS) or (type(value) is dict and "bit_generator" in value)


def leaves(value: object, path: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, object]]:
    """The tensors, generators and plain values inside `value`, each with the way to it."""
    items: list[tuple[str, object]] = []
    if id(value) in above:
        return
    if is_random(value) or isinstance(value, Tensor | Enum | ModuleType):
        pass
    elif isinstance(value, Mapping):
        items = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, list | tuple | deque):
        items = [(f"[{at}]", item) for at, item in enumerate(value)]
    elif hasattr(value, "__dict__") and not callable(value):
        items = [(f".{key}", item) for key, item in vars(value).items()]
    if not items:
        yield path, value
    for step, item in items:
        yield from leaves(item, path + step, (*above, id(value)))


def _parts(tensor: Tensor) -> list[Tensor]:
    """Dense tensors that hold all that `tensor` means."""
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.int_repr(), tensor.dequantize()]
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    if tensor.layout is not torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return [entries.indices(), entries.values(), torch.tensor(tensor.shape)]
    return [tensor]


def _of_tensor(tensor: Tensor, path: str = "state") -> int:
    parts = _parts(tensor.detach())
    for problem in filter(None, (explain(repr(path), part) for part in parts)):
        raise ValueError(problem)
    return fingerprint(list(map(to_array, parts)))


stand_ins.update({Tensor: _of_tensor, torch.qscheme: str})


def digest(value: object, name: str, is_tensor: bool = False) -> bytes:
    """Equal for equal state, whatever its order, its devices and its random generators.

    With `is_tensor`, it is a parameter or a buffer, and counts even if a generator would take it.
    """

    def of_leaf(path: str, leaf: object) -> object:
        if is_random(leaf) and not is_tensor:
            return None
        try:
            return _of_tensor(leaf, path) if isinstance(leaf, Tensor) else fingerprint(leaf)
        except (TypeError, pickle.PicklingError):
            return type(leaf).__qualname__  # such as a lock, which holds no state

    found = [(name, value)] if is_tensor else leaves(value, name)
    return of_value(sorted(f"{path} {of_leaf(path, leaf)}" for path, leaf in found)).to_bytes(8)


def pack(value: object, name: str, kept: Mapping[int, str]) -> tuple[bytes, dict[str, object]]:
    """A pickle for `unpack`, and its tensors. `kept` names, by id, those that each rank has."""
    paths: dict[int, tuple[str, str]] = {}
    tensors: dict[str, object] = {}
    found = list(leaves(value, name))
    for path, leaf in found:
        if id(leaf) in kept:
            paths[id(leaf)] = ("kept", kept[id(leaf)])
        elif is_random(leaf):
            paths[id(leaf)] = ("random", path)
        elif isinstance(leaf, Tensor) and not leaf.is_cpu:
            # A pickle would put it on the GPU with the root's number.
            paths[id(leaf)], tensors[path] = (leaf.device.type, path), leaf.detach().cpu()

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, item: object) -> tuple[str, str] | None:
            return paths.get(id(item))

    Packer(stream := io.BytesIO()).dump(value)
    return stream.getvalue(), tensors


def unpack(
    packed: tuple[bytes, Mapping[str, Tensor]],
    mine: object,
    name: str,
    kept: Mapping[str, Tensor],
) -> object:
    """The root's value, with this rank's own generators from `mine`, and on this rank's devices."""
    data, tensors = packed
    own = dict(leaves(mine, name))

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, pid: tuple[str, str]) -> object:
            kind, path = pid
            if kind == "kept":
                return kept[path]
            if kind != "random":
                near = [each for each in (own.get(path), *kept.values()) if torch.is_tensor(each)]
                devices = (each.device for each in near if each.device.type == kind)
                return tensors[path].to(next(devices, kind))
            if not is_random(own.get(path)):
                raise ValueError(
                    f"{path!r} is a random generator on the root alone. Those are never copied, "
                    "so make one on every rank first."
                )
            return own[path]

    return Unpacker(io.BytesIO(data)).load()
