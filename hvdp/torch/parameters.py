"""Gives every rank the root's model, and checks that they have the same."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hvdp.adapter import (
    Array,
    ProcessSet,
    broadcast_object,
    global_process_set,
    root_index,
    runtime,
)
from hvdp.environ import switch
from hvdp.errors import MismatchError
from hvdp.gradients import replicas
from hvdp.torch import compat, model_state, nested, operations
from hvdp.torch.aliasing import digest_of, identity, mark_changed
from hvdp.torch.model_state import EXTRA
from hvdp.torch.nested import digest, is_dense
from hvdp.torch.refusals import explain, fault
from hvdp.torch.sync_batch_norm import adopt_beside, adopt_in
from hvdp.torch.tensors import never_compiled, to_array
from hvdp.torch.verdicts import gather, raise_problems, sides, together

Parameters = nn.Module | Mapping[str, object] | Iterable[Tensor] | Iterable[tuple[str, Tensor]]
Named = list[tuple[str, object]]

_NAME = "broadcast_parameters"
_broadcast_before: WeakSet[nn.Module] = WeakSet()


def _named(params: Parameters, caller: str) -> Named:
    if isinstance(params, Mapping):
        return [(str(key), value) for key, value in params.items()]
    problem = ValueError(
        f"{caller} takes a model, model.state_dict(), model.named_parameters() or "
        f"model.parameters(), not this {type(params).__name__}."
    )
    if not isinstance(params, Iterable) or isinstance(params, Tensor):
        raise problem
    named: Named = []
    for index, item in enumerate(params):
        pair = (f"{index:08}", item) if isinstance(item, Tensor) else item
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], Tensor)):
            raise problem
        named.append((str(pair[0]), pair[1]))
    return named


def _in_order(named: Iterable[tuple[str, object]]) -> Named:
    return sorted(named, key=lambda item: item[0])


def _require_readable(named: Named) -> None:
    for name, value in named:
        if is_dense(value) and (problem := explain(repr(name), value)):
            raise ValueError(problem)


def _is_tensor(name: str, value: object) -> bool:
    """Whether it is a parameter or a buffer, as opposed to extra state of any type."""
    return isinstance(value, Tensor) and not name.endswith(EXTRA)


class _Broadcast:
    """One call of `broadcast_parameters`. All members run the same methods in the same order."""

    def __init__(self, root_rank: int, process_set: ProcessSet) -> None:
        self.comm = runtime.communicator(process_set)
        self.is_root = root_index(self.comm, root_rank) == self.comm.rank
        self.root, self.process_set = root_rank, process_set

    def _from_root(self, value: object) -> object:
        return broadcast_object(value if self.is_root else None, self.root, _NAME, self.process_set)

    def tensors(self, named: Named) -> set[str]:
        """Overwrite the dense tensors. Returns the names of those that changed on any rank."""
        with together(self.comm, f"{_NAME}.ready"):
            _require_readable(named)
        dense = [(n, v) for n, v in _in_order(named) if isinstance(v, Tensor) and is_dense(v)]
        # What is tied on every rank travels once, and needs no copy.
        first: dict[object, int] = {}
        ties = tuple(first.setdefault(identity(t), at) for at, (_, t) in enumerate(dense))
        same_ties = not sides(gather(self.comm, f"{_NAME}.ties", ties))
        sent = [dense[at] for at in first.values()] if same_ties else dense
        names, tensors = [name for name, _ in sent], [tensor for _, tensor in sent]
        before = [] if self.is_root else list(map(digest_of, tensors))
        with together(self.comm, f"{_NAME}.written"):
            send = operations.broadcast(tensors, self.root, self.process_set, True, names)
            send.run(_NAME, None)
        mine = tuple(
            n for n, t, old in zip(names, tensors, before, strict=False) if digest_of(t) != old
        )
        changed = set().union(*gather(self.comm, f"{_NAME}.changed", mine).values())
        # In training, batch normalisation saves its running statistics and never uses them.
        stale = changed - {
            name for name in changed if name.endswith(("running_mean", "running_var"))
        }
        mark_changed(tensor for name, tensor in sent if name in stale)
        return changed

    def differing(self, named: Named) -> dict[str, str]:
        """The entries whose values are not the same everywhere, and between which ranks."""
        with together(self.comm, f"{_NAME}.read"):
            mine = {name: digest(value, name, _is_tensor(name, value)) for name, value in named}
        everyone = gather(self.comm, f"{_NAME}.digests", mine)
        names = sorted(set().union(*everyone.values()))
        found = {n: sides({rank: each.get(n) for rank, each in everyone.items()}) for n in names}
        return {name: ranks for name, ranks in found.items() if ranks}

    def objects(self, named: Named, held: Mapping[str, Tensor]) -> dict[str, object]:
        """The root's values for those entries that differ. `held` are the model's own tensors."""
        if not (names := self.differing(named)):
            return {}
        mine, packed = dict(named), {}
        with together(self.comm, f"{_NAME}.packed"):
            kept = {id(tensor): name for name, tensor in held.items() if is_dense(tensor)}
            for name in names if self.is_root else ():
                if name not in mine:
                    raise ValueError(f"The root has no {name!r}. Build the same model everywhere.")
                packed[name] = nested.pack(mine[name], name, kept)
        received = self._from_root(packed)
        assert isinstance(received, dict)
        with together(self.comm, f"{_NAME}.unpacked"):
            values = {n: nested.unpack(each, mine.get(n), n, held) for n, each in received.items()}
        return values

    def entries(self, named: Named) -> None:
        """Without a model, only tensors can be overwritten, and the rest must be equal already."""
        found: Named = []
        for name, value in named:
            inside = [(name, value)] if _is_tensor(name, value) else nested.leaves(value, name)
            found += [
                (n, v) for n, v in inside if _is_tensor(name, value) or not nested.is_random(v)
            ]
        # A layer may have handed out a copy of these, so writing to them would prove nothing.
        fixed = [
            (name, value)
            for name, value in found
            if not isinstance(value, Tensor) or EXTRA in name or compat.PACKED in name
        ]
        for name, ranks in self.differing(fixed).items():
            raise ValueError(
                f"{name!r} differs between {ranks}, and cannot be overwritten through this "
                "dictionary. Pass the model itself, or load_state_dict(hvd.broadcast_object(...))."
            )
        skipped = {name for name, _ in fixed}
        found = [(name, value) for name, value in found if name not in skipped]
        self.tensors(found)
        others = {n: v for n, v in found if isinstance(v, Tensor) and not is_dense(v)}
        values = self.objects(list(others.items()), {})
        with together(self.comm, f"{_NAME}.copied"), torch.no_grad():
            for name, value in values.items() if not self.is_root else ():
                assert isinstance(value, Tensor)
                for tensor in model_state.with_originals(others[name]):
                    tensor.copy_(value)

    def model(self, model: nn.Module, kinds: tuple[str, ...]) -> None:
        """`kinds` are those of the slots that travel."""
        slots = model_state.slots(model) if self.is_root else {}
        forms = self._from_root({name: model_state.form_of(slot) for name, slot in slots.items()})
        assert isinstance(forms, dict)
        with together(self.comm, f"{_NAME}.fitted"):
            model_state.fit(model, forms, kinds)
            held = _held(model, kinds)
            _require_readable(list(held.items()))
            content = model.state_dict()
        changed = self.tensors(list(held.items()))
        # What a layer packs, converts or keeps as extra state can only be handed back to it.
        places = {identity(tensor) for tensor in held.values() if is_dense(tensor)}
        others: Named = [(name, tensor) for name, tensor in held.items() if not is_dense(tensor)]
        others += [
            (name, value)
            for name, value in content.items()
            if name not in held and (fault(value) or identity(value) not in places)
        ]
        values = self.objects(others, held)
        if values or changed:
            with together(self.comm, f"{_NAME}.loaded"):
                loaded = not self.is_root and _load(model, values)
            # Loading may have rounded or reset a tensor.
            if any(gather(self.comm, f"{_NAME}.again", loaded).values()):
                self.tensors(list(_held(model, kinds).items()))
                self._require_equal(model, values)
        self._require_equal_rest(model, kinds)

    def _require_equal(self, model: nn.Module, names: Iterable[str]) -> None:
        content = model.state_dict()
        loaded = [(name, content[name]) for name in names if name in content]
        for name, ranks in self.differing(loaded).items():
            raise ValueError(
                f"{name!r} still differs between {ranks} after load_state_dict(). Have the "
                "layer's set_extra_state() take all that its get_extra_state() gives."
            )

    def _require_equal_rest(self, model: nn.Module, kinds: tuple[str, ...]) -> None:
        """Only in a model's first broadcast, since later it may hold a batch or a hidden state."""
        is_first = model not in _broadcast_before
        rest = model_state.attributes(model) if is_first else {}
        for name, slot in model_state.slots(model).items() if is_first else ():
            if slot.kind not in kinds and (tensor := slot.get()) is not None and not fault(tensor):
                rest[name] = tensor
        mine = {
            name: digest_of(tensor)
            for name, tensor in rest.items()
            if not (model_state.is_declared(model, name, tensor) or nested.is_random(tensor))
        }
        everyone = gather(self.comm, f"{_NAME}.rest", mine)
        if not switch("HVDP_ALLOW_DIVERGENCE") and (text := replicas.describe(everyone)):
            raise MismatchError(
                f"broadcast_parameters has left the models different: {text}. If that should be "
                "equal, use register_buffer(), and pass the model itself, since a state dict has "
                "no non-persistent buffers. If it is each rank's own, or no part of training, say "
                "so with hvd.keep_local(tensor) before the broadcast."
            )
        _broadcast_before.add(model)


def _held(model: nn.Module, kinds: tuple[str, ...]) -> dict[str, Tensor]:
    held: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    slots = model_state.slots(model)
    for name, slot in slots.items():
        tensor = slot.get()
        is_own = slot.kind == "transient" and nested.is_random(tensor)
        if slot.kind in kinds and tensor is not None and not is_own:
            held[name] = tensor
    if "transient" in kinds:
        return held
    # A state dict was given, and what the model keeps out of that may be each rank's own.
    listed = {*model.state_dict(), *(name for name in slots if slots[name].kind == "derived")}
    return {name: tensor for name, tensor in held.items() if name in listed}


def _load(model: nn.Module, values: Mapping[str, object]) -> bool:
    """Hand the root's values to the model. Returns whether that took `load_state_dict`."""
    slots, entries = model_state.slots(model), {}
    for name, value in values.items():
        if name in slots:
            setattr(slots[name].layer, slots[name].key, value)
        else:
            entries[name] = value
    if not entries and not model_state.has_own_loading(model):
        return False
    content = model.state_dict()
    content.update(entries)
    model.load_state_dict(content, strict=False)
    return True


@never_compiled
def broadcast_parameters(
    params: Parameters, root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrite a model, a state dict or an iterable of tensors with the root's. All ranks call.

    A model's state dict stands for the model, except for its non-persistent buffers.
    """
    behind = model_state.module_behind(params)
    named = [] if isinstance(params, nn.Module) else _named(params, _NAME)
    call = _Broadcast(root_rank, process_set)
    model = params if isinstance(params, nn.Module) else None
    if isinstance(params, Mapping) and call.comm.size > 1:
        model = model_state.owner_of(params)
    everyone = gather(call.comm, _NAME + ".form", (model is not None, model is params)).values()
    if (shown := model if model is not None else behind) is not None:
        model_state.show(shown, call.comm)
    if model is not None:
        adopt_in(model, process_set)
    else:
        adopt_beside((value for _, value in named), process_set)
    if model is None or not all(has_model for has_model, _ in everyone):
        call.entries(list(params.state_dict().items()) if isinstance(params, nn.Module) else named)
        return
    is_whole = all(is_given for _, is_given in everyone)
    call.model(model, ("persistent", "derived", *(["transient"] if is_whole else [])))
    if isinstance(params, MutableMapping):  # which the script may go on to load or to save
        content = model.state_dict()
        for name in params.keys() - content.keys():
            del params[name]
        params.update(
            (name, value)
            for name, value in content.items()
            if fault(value) or fault(params.get(name)) or identity(value) != identity(params[name])
        )


def _compared(model: nn.Module, process_set: ProcessSet) -> Named:
    """All that should be equal. Statistics of each rank's own batches need not be."""
    named: dict[str, object] = dict(model.named_parameters())
    slots = model_state.slots(model)
    for name, slot in slots.items():
        is_own = model_state.is_statistic(slot, process_set) or model_state.is_local(slot.layer)
        if slot.kind != "derived" and not is_own and not nested.is_random(slot.get()):
            named[name] = slot.get()
    known = {*slots, *(name for name, _ in model.named_parameters(remove_duplicate=False))}
    places = {identity(t) for t in (*model.parameters(), *model.buffers()) if not fault(t)}
    for name, value in model.state_dict().items():
        if name not in known and (fault(value) or identity(value) not in places):
            named[name] = value
    return [(name, value) for name, value in named.items() if not model_state.is_local(value)]


@never_compiled
def check_replicas(model: Parameters, process_set: ProcessSet = global_process_set) -> None:
    """Raise on all members, naming the state and the ranks, unless it is equal bit for bit.

    All members call. A model's running statistics, which may rightly differ, count only in a
    `model.state_dict()`. Random generators never do.
    """
    comm, problem = runtime.communicator(process_set), ""
    if isinstance(model, nn.Module):
        named = _compared(model, process_set)
    else:
        named = _named(model, "check_replicas")
    for anchors in (loop.stand_ins() for loop in model_state.outer_loops):
        named = [(name, anchors.get(id(value), value)) for name, value in named]
    named = [(n, v) for n, v in _in_order(named) if not (isinstance(v, Tensor) and is_lazy(v))]
    try:
        _require_readable(named)
        digests = {
            name: digest(value, name, _is_tensor(name, value))
            for name, value in named
            if not (is_dense(value) and _is_tensor(name, value))
        }
    except ValueError as error:
        problem = str(error)
    names = tuple(name for name, value in named if value is not None)
    everyone = gather(comm, "check_replicas.names", (problem, names))
    raise_problems({rank: each for rank, (each, _) in everyone.items()})
    # What only some ranks have is then reported by its name, like any other difference.
    absent = set().union(*(each for _, each in everyone.values())) - set(names)
    if len({len(each) for _, each in everyone.values()}) == 1:
        absent = set()

    def array(name: str, value: object) -> Array:
        if name in digests or not isinstance(value, Tensor):
            return np.frombuffer(digests.get(name, b"") if value is not None else b"", np.uint8)
        return to_array(value.detach())

    named = _in_order([(n, v) for n, v in named if v is not None] + [(n, None) for n in absent])
    replicas.compare(((name, array(name, value)) for name, value in named), process_set)
