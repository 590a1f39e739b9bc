"""`save` and `load`: one file with all that the ranks need in order to resume.

The file is what `torch.save` makes of a dict with the keys of a commit, after the version. Only
rank 0 touches it, so the hosts need no common file system.
"""

from __future__ import annotations

import hashlib
import io
import os
import pickle
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from hvdp.adapter import Adasum, Broadcast, calls, global_process_set, runtime
from hvdp.adapter.dlpack import await_results
from hvdp.elastic import ranks
from hvdp.elastic.folder import CommitFolder, flush_names, is_commit
from hvdp.elastic.ranks import OBJECTS, RANDOM, RANKS, Generator
from hvdp.environ import switch
from hvdp.errors import MismatchError
from hvdp.torch import model_state
from hvdp.torch.elastic.accumulation import UnusedGradients
from hvdp.torch.elastic.state import has_state_dict, load_model, require_no_objects_in
from hvdp.torch.functions import check_replicas
from hvdp.torch.generators import DefaultGenerators
from hvdp.torch.pickling import from_host, from_plain, mapped, to_host, to_plain
from hvdp.torch.tensors import never_compiled
from hvdp.torch.verdicts import gather, sides, together

VERSION = 1
_FORMAT, _GRADIENTS = "_hvdp_checkpoint", "_gradients"


class _Values(dict[str, Any]):
    """What `load` returns. It is true even when empty, since None stands for no file."""

    without_owner: Mapping[str, str] = {}

    def __bool__(self) -> bool:
        return True

    def __missing__(self, name: str) -> Any:
        raise ValueError(self.without_owner[name]) if name in self.without_owner else KeyError(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self or name in self.without_owner else default


def _fresh(state: object) -> Any:
    return mapped(from_host, mapped(from_plain, state))


def _objects(call: str, given: dict[str, Any]) -> dict[str, Any]:
    """Those that are restored in place. All ranks call, and must have given the same names."""
    comm = runtime.communicator()
    objects = {name: Generator.of(value) or value for name, value in sorted(given.items())}
    objects = {name: value for name, value in objects.items() if has_state_dict(value)}
    names = gather(comm, call, (tuple(sorted(given)), tuple(objects)))
    if len(names) < comm.size:
        raise MismatchError(f"Some ranks are in join(). Call hvd.{call}() after it, on all ranks.")
    if who := sides(names):
        raise MismatchError(f"The keywords of hvd.{call}() differ between {who}. Pass the same.")
    with together(comm, call):
        for name in given.keys() - objects.keys():
            require_no_objects_in(name, given[name])
        if reserved := [name for name in given if name.startswith("_")]:
            raise ValueError(f"Names with an underscore first are hvdp's. Rename {reserved[0]}.")
    return {**objects, RANDOM: DefaultGenerators()}


def _optimizers(objects: Mapping[str, object]) -> dict[str, Optimizer]:
    return {name: value for name, value in objects.items() if isinstance(value, Optimizer)}


def _is_replicated(value: Any) -> bool:
    """Whether it is an optimizer that all ranks step on the same gradients."""
    is_wrapped = hasattr(value, "_hvdp") and not hasattr(value, "load_state_dicts")
    return is_wrapped and value.process_set is global_process_set and value.op != Adasum


@never_compiled
def save(path: str | os.PathLike[str], /, **state: object) -> None:
    """Write objects with a `state_dict`, generators and plain values to one file. All ranks call.

    What differs between ranks is kept for each, as are the default random generators. The file
    is replaced in one step, and is on disk when this returns. If any rank fails, all raise.
    """
    comm, objects, unused = runtime.communicator(), _objects("save", state), UnusedGradients()
    unused.gather(_optimizers(objects))
    for value in objects.values():
        if hasattr(value, "_hvdp") and not _is_replicated(value):
            value.consolidate_state_dict(to=None)
    await_results()  # a collective returns when it is queued, and may yet be aborted
    for value in objects.values():
        if isinstance(value, nn.Module) and not switch("HVDP_ALLOW_DIVERGENCE"):
            named = model_state.compared(value, global_process_set)[0].items()
            if shared := {name: each for name, each in named if not model_state.is_local(each)}:
                check_replicas(shared)
    content: dict[str, Any] = {_FORMAT: VERSION, OBJECTS: list(objects), RANKS: {}}
    outlines = {}
    with together(comm, "save.read"):
        for name, value in sorted({**state, **objects}.items()):
            if _is_replicated(value) and comm.rank:
                continue  # this rank hands over its parts while it waits for rank 0
            mine = value.state_dict() if name in objects else value
            # These two load from any device, and are too large to be copied.
            is_large = isinstance(value, nn.Module | Optimizer)
            content[name] = mapped(to_plain, mine if is_large else mapped(to_host, mine))
            if not _is_replicated(value):
                outlines[name] = ranks.outline(content[name])
    for name, outline in outlines.items():
        states = ranks.collect(content[name], outline, partial(mapped, to_host))
        content[RANKS][name] = list(states.values())
    with together(comm, "save.written"):
        await_results()
        if comm.rank == 0:
            _write({**content, _GRADIENTS: unused.read()}, Path(path).expanduser().resolve())


def _write(content: dict[str, Any], path: Path) -> None:
    stem = f".draft-{path.name}."
    draft = path.with_name(stem + os.urandom(4).hex())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for abandoned in path.parent.iterdir():
            if abandoned.name[:-8] == stem:
                abandoned.unlink(missing_ok=True)
        with draft.open("xb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        torch.load(draft, "cpu", weights_only=True, mmap=True)
        if path.exists() and (path.is_dir() or path.stat().st_size) and not _is_ours(path):
            kept = draft.rename(path.with_name(path.name + draft.suffix))
            raise ValueError(
                f"{path} is not a file that hvd.save() wrote, so it was left as it is, and the "
                f"checkpoint is in {kept}. Remove it, or choose another name."
            )
        draft.replace(path)
        flush_names(path.parent)
    except (OSError, RuntimeError) as error:  # torch turns a full disk into the latter
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise ValueError(f"{path} could not be written, and is as it was: {cause}") from error
    except (pickle.PickleError, AttributeError, TypeError) as error:
        odd = (
            name
            for name, value in {**content, **content[RANKS]}.items()
            if name != RANKS and not _opens(value)
        )
        raise ValueError(
            f"{next(odd, 'A value')!r} holds an object that "
            f"torch.load(weights_only=True) cannot open, so {path} is as it was. Pass tensors, "
            "arrays, numbers, strings, lists and dicts, such as vars(args) or str(folder)."
        ) from error
    finally:
        if draft.is_file():
            draft.unlink()


def _opens(value: object) -> bool:
    try:
        torch.save(value, stream := io.BytesIO())
        torch.load(io.BytesIO(stream.getvalue()), "cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True


def _is_ours(file: Path | io.BytesIO, checks_sums: bool = False) -> bool:
    try:
        with zipfile.ZipFile(file) as archive, archive.open("archive/data.pkl") as first:
            return _FORMAT.encode() in first.read(64) and not (checks_sums and archive.testzip())
    except Exception:  # zipfile has a different error for each kind of damage
        return False


def _read(path: Path) -> dict[str, Any] | None:
    """What rank 0 finds at `path`, on all ranks."""
    comm, commit, data = runtime.communicator(), None, io.BytesIO()
    with together(comm, "load.read"):
        if comm.rank == 0 and (path.is_dir() or (is_commit(path) and path.exists())):
            folder, name = (path, "") if path.is_dir() else (path.parent, path.name)
            _, commit = mapped(to_host, CommitFolder(folder, writes=False).read(name) or (0, None))
            if commit is None and any(each.suffix != ".hvdp" for each in folder.glob("[!.]*")):
                raise ValueError(
                    f"{path} is a folder with no commit in it. Name a checkpoint's file."
                )
        elif comm.rank == 0 and os.path.lexists(path):
            data = io.BytesIO(path.read_bytes())
            if not _is_ours(data, checks_sums=True):
                raise ValueError(
                    f"{path} is damaged, or hvd.save() did not write it. Nothing was loaded. Put "
                    "back a whole copy, or remove it to train from the start. Open a file from "
                    "torch.save() with torch.load()."
                )
    # The file's bytes travel unsigned, so their digest goes in a message that is signed.
    mine = commit, data.seek(0, os.SEEK_END), hashlib.sha256(data.getbuffer()).digest()
    commit, size, digest = calls.broadcast_object(mine, 0, "load")
    if not size:
        return commit
    if comm.rank:
        data = io.BytesIO(bytes(size))
    array = np.frombuffer(data.getbuffer(), np.uint8)
    calls.run(comm, Broadcast(comm, [array], [array], 0), "load", "file")
    data.seek(0)
    with together(comm, "load.opened"):
        if comm.rank and hashlib.sha256(data.getbuffer()).digest() != digest:
            raise ValueError(f"{path} was altered on its way from rank 0. Check the network.")
        content: dict[str, Any] = torch.load(data, "cpu", weights_only=True)
        if content[_FORMAT] != VERSION:
            raise ValueError(
                f"{path} has format {content[_FORMAT]}, but this hvdp reads format {VERSION}. "
                "Upgrade hvdp."
            )
    return content


def _loading(value: Any, name: str, states: Sequence[Any]) -> Callable[[], object]:
    """The call that restores `value`, from states that nothing else refers to."""
    size, is_module = runtime.size(), isinstance(value, nn.Module)
    if isinstance(value, torch.amp.GradScaler) and len(states) != size:
        states = states[:1]  # under DiLoCo each rank finds its own scale, and any is a good start
    if not (is_module or isinstance(value, Optimizer)):
        return ranks.loading(value, name, states, _fresh)
    if is_module and len(states) != size:
        # Each rank's running statistics last only until the next step, which takes rank 0's.
        slots = model_state.slots(value).items()
        own = {key for key, slot in slots if model_state.is_statistic(slot, global_process_set)}
        if ranks.are_equal([[v for k, v in each.items() if k not in own] for each in states]):
            states = states[:1]
    load = partial(load_model, value) if is_module else None
    return ranks.loading(value, name, states, partial(mapped, from_plain), load)


@never_compiled
def load(path: str | os.PathLike[str], /, **state: object) -> dict[str, Any] | None:
    """Restore these objects and the random generators, and return the plain values. All call.

    Returns None, and changes nothing, if there is no such file. The number of ranks may have
    changed. `path` may also be an elastic commit, or a folder of them. A plain value that is
    given here is a default, for a file that lacks it.
    """
    objects, size = _objects("load", state), runtime.size()
    if (content := _read(Path(path).expanduser())) is None:
        return None
    names = [name for name in content if not name.startswith("_")]
    by_rank = {name: content.get(RANKS, {}).get(name, [content[name]]) for name in content}
    with together(runtime.communicator(), "load.checked"):
        if missing := [name for name in objects if name not in content and name != RANDOM]:
            raise ValueError(
                f"{path} has no {', '.join(missing)}, only {', '.join(names)}. Nothing was loaded."
            )
        found = [name for name in objects if name in content]
        steps = {name: _loading(objects[name], name, by_rank[name]) for name in found}
    with together(runtime.communicator(), "load.loaded"):
        for name, step in steps.items():
            try:
                step()
            except Exception as error:
                raise ValueError(f"{name!r} in {path} does not fit this one: {error}") from error
        for optimizer in _optimizers(objects).values():
            optimizer.zero_grad()
        UnusedGradients().write(_optimizers(objects), content.get(_GRADIENTS, {}))
    values = _Values({name: value for name, value in state.items() if name not in objects})
    values.without_owner = without_owner = {}
    for name in (name for name in names if name not in (*objects, *content.get(OBJECTS, ()))):
        states = by_rank[name]
        if len(states) == size or ranks.are_equal(states):
            values[name] = _fresh(states[runtime.rank() % len(states)])
            continue
        values.pop(name, None)
        without_owner[name] = (
            f"{name!r} differs between the {len(states)} ranks that saved it, and there are now "
            f"{size}. All their values are in torch.load({str(path)!r})[{RANKS!r}][{name!r}]."
        )
    return values
