"""Warns when a trainer or a metric believes that it is alone, in a job of several ranks.

These libraries learn of other ranks from `torch.distributed`. Without it every rank trains on all
the data, or reports its own metrics, and the job ends with status 0.

Only rank 1 watches. So a job gets one warning, and what a script does on rank 0 alone gets none.
Watching wraps one or two methods of a library, once the script has imported it.

horovodrun's `sitecustomize` loads this file without the package, so it imports nothing of hvdp.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

SWITCH = "HVDP_WARN_IF_LONELY"
_CALLS_WATCHED = 32
"""A wrapper then puts the library's own method back, so that steady steps cost nothing."""
_LIBRARIES = ("hvdp", "torch", "torchmetrics", "accelerate", "transformers", "contextlib")
_ADD_GROUP = "Add `import hvdp.torch as hvd; hvd.init_process_group()` at the top of the script"
_TRAINS_ALONE = "so every rank works on all the data, and reports and saves its own results"

_size = 0
"""The size of the job if this is its rank 1, and otherwise 0."""


def _is_lonely(rank: int, size: int) -> bool:
    """A trainer that has started processes of its own has company, but takes itself for rank 0."""
    return rank == 0 or size < _size


def _callers() -> list[FrameType]:
    frames, frame = [], sys._getframe().f_back
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _check_strategy(strategy: Any) -> tuple[str, str] | None:
    if not _is_lonely(getattr(strategy, "global_rank", 0), getattr(strategy, "world_size", 1)):
        return None
    remedy = "Add `from hvdp.lightning import HorovodStrategy`, and `strategy=HorovodStrategy()`"
    if getattr(sys.modules.get("pytorch_lightning"), "__version__", "").startswith("1.") and any(
        kind.__module__.startswith("pytorch_lightning.") for kind in type(strategy).__mro__
    ):
        remedy = 'Add `strategy="horovod"`'
    return "Lightning's Trainer", f"{_TRAINS_ALONE}. {remedy} to the Trainer's arguments"


def _check_fabric(fabric: Any) -> tuple[str, str] | None:
    if not _is_lonely(fabric.global_rank, fabric.world_size):
        return None
    arguments = 'strategy="ddp", devices=hvd.local_size(), num_nodes=hvd.cross_size()'
    remedy = f"{_ADD_GROUP}, and use" if not _has_group() else "Use"
    return "Fabric", f"{_TRAINS_ALONE}. {remedy} `Fabric({arguments})`, with `fabric.launch()`"


def _check_accelerator(accelerator: Any) -> tuple[str, str] | None:
    if not _is_lonely(accelerator.process_index, accelerator.num_processes):
        return None
    name, on_cpu = "Accelerator", "`Accelerator(cpu=True)`"
    if "transformers" in map(_package, _callers()):
        name, on_cpu = "The transformers Trainer", "`TrainingArguments(use_cpu=True)`"
    # `init_process_group()` chooses the CPU for Accelerate where there is nothing else.
    late = f"Make the group before it and its arguments, and on the CPU use {on_cpu}"
    return name, f"{_TRAINS_ALONE}. {late if _has_group() else _ADD_GROUP}"


def _check_training_step(trainer: Any) -> tuple[str, str] | None:
    """An `evaluate()` before `train()` makes Accelerate leave DDP out, on any backend."""
    is_plain = trainer.accelerator.distributed_type.name.startswith("MULTI_")
    if not is_plain or trainer.model_wrapped is not trainer.model:
        return None
    has_ddp = any(
        type(each).__name__ == "DistributedDataParallel" for each in trainer.model.modules()
    )
    if has_ddp or any(hasattr(param, "placements") for param in trainer.model.parameters()):
        return None  # the script has wrapped or sharded the model itself
    return "The transformers Trainer's model", (
        "so every rank trains a model of its own. That follows from `evaluate()` before `train()`. "
        "Use `TrainingArguments(eval_on_start=True)`, or `from hvdp.torch.trainer import Trainer`"
    )


def _check_metric(metric: Any) -> tuple[str, str] | None:
    is_distributed = getattr(metric, "distributed_available_fn", _has_group)
    if not getattr(metric, "sync_on_compute", True) or is_distributed():
        return None
    return f"The metric {type(metric).__name__}", (
        f"so it covers one rank's data. {_ADD_GROUP}, or pass `sync_on_compute=False` if the "
        "script combines the values itself"
    )


def _has_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()


_Check = Callable[[Any], "tuple[str, str] | None"]
# For each module: a class, its methods after which an instance knows its place, and the check.
_WATCHED: dict[str, tuple[str, Sequence[str], _Check]] = {
    "lightning.pytorch.strategies.strategy": ("Strategy", ["connect"], _check_strategy),
    "pytorch_lightning.strategies.strategy": ("Strategy", ["connect"], _check_strategy),
    "lightning.fabric.fabric": ("Fabric", ["setup", "setup_module"], _check_fabric),
    "lightning_fabric.fabric": ("Fabric", ["setup", "setup_module"], _check_fabric),
    "accelerate.accelerator": ("Accelerator", ["__init__"], _check_accelerator),
    "transformers.trainer": ("Trainer", ["training_step"], _check_training_step),
    "torchmetrics.metric": ("Metric", ["sync"], _check_metric),
}


def _is_wanted() -> bool:
    return _size > 1 and os.environ.get(SWITCH, "").lower() not in ("0", "false", "no", "off")


def _warn(name: str, advice: str) -> None:
    os.environ[SWITCH] = "0"  # which also silences the processes that this rank starts
    places = (
        f" ({frame.f_code.co_filename}:{frame.f_lineno})"
        for frame in _callers()
        if _package(frame) not in _LIBRARIES and "lightning" not in _package(frame)
    )
    text = (
        f"{name}{next(places, '')} does not know of this job's {_size} ranks, {advice}. "
        f"If it is meant to be alone, set {SWITCH}=0."
    )
    if log := sys.modules.get("hvdp.log"):
        log.notice(text)
    else:
        print(f"hvdp: {text}", file=sys.stderr, flush=True)


def _wrap(owner: type, name: str, check: _Check) -> None:
    method = getattr(owner, name)
    method = getattr(method, "hvdp_watches", method)
    calls = 0

    @functools.wraps(method)
    def watched(self: object, *args: object, **kwargs: object) -> object:
        nonlocal calls
        calls += 1
        if calls >= _CALLS_WATCHED and getattr(owner, name) is watched:
            setattr(owner, name, method)
        result = method(self, *args, **kwargs)
        try:
            found = check(self) if _is_wanted() else None
        except AttributeError:  # an unknown version of the library must not stop the training
            found = None
        if found:
            _warn(*found)
        return result

    vars(watched)["hvdp_watches"] = method
    setattr(owner, name, watched)


def _watch_module(module: ModuleType) -> None:
    owner, names, check = _WATCHED[module.__name__]
    for name in names:
        if hasattr(getattr(module, owner, None), name):
            _wrap(getattr(module, owner), name, check)


class _AfterImport:
    """Finds modules as Python does, and watches each once it has run."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _WATCHED else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_watch(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # all modules of a zip file share one loader
                _watch_module(module)

        vars(spec.loader)["exec_module"] = execute_and_watch
        return spec


def watch(rank: int, size: int) -> None:
    """Call whenever this process learns its place in a job."""
    global _size
    _size = size if rank == 1 else 0
    if not _is_wanted():
        return
    if _AfterImport not in sys.meta_path and PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _AfterImport)
    for name in _WATCHED.keys() & sys.modules.keys():
        _watch_module(sys.modules[name])
