"""Keeps a rank from training alone, in a job of several.

Trainers learn of other ranks from torchrun's variables and from `torch.distributed`. One that has
not would train on all the data on every rank, and end with status 0, so it is refused here.

Only rank 1 checks, which leaves a script free to do something on rank 0 alone. A check wraps one
or two methods of a library, once the script has imported it.

horovodrun's `sitecustomize` loads this file without the package, so it imports nothing of hvdp.
"""

from __future__ import annotations

import functools
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Protocol

SWITCH = "HVDP_WARN_IF_LONELY"
PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
WRAPPED_IN = "_was_distributed_in"
"""The entry in a wrapped optimizer's pickle that holds `PROCESS`."""
PROCESS = os.urandom(8).hex()

_ADD_GROUP = "Add `import hvdp.torch as hvd; hvd.init_process_group()` at the top of the script"
_METRIC_CALLS = 32
"""After so many, torchmetrics gets its own method back, so that steady steps cost nothing."""

_rank, _size = 0, 1
_metric_calls = 0
_models_in_step: weakref.WeakSet[object] = weakref.WeakSet()


class RankNumbers(Protocol):
    rank: int
    size: int
    local_rank: int
    local_size: int


def place_variables(place: RankNumbers) -> dict[str, str]:
    numbers = (place.rank, place.size, place.local_rank, place.local_size)
    return dict(zip(PLACE, map(str, numbers), strict=True))


def is_wanted(env: Mapping[str, str] = os.environ) -> bool:
    """False if the user has said that the ranks train separate models."""
    return env.get(SWITCH, "").strip().lower() not in ("0", "false", "no", "off")


def refuse(problem: str) -> None:
    if is_wanted():
        raise RuntimeError(f"{problem}. If the ranks train separate models, set {SWITCH}=0.")


def _require_all_ranks(name: str, rank: int, size: int, remedy: str) -> None:
    """A trainer that starts its own processes may have the right size, but here it has rank 0."""
    if _rank == 1 and (rank == 0 or size < _size):
        refuse(f"{name} does not know of this job's {_size} ranks, and would train alone. {remedy}")


def _has_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()


# Each of these runs in place of a library's method, which it gets as its first argument.
_Method = Callable[..., object]


def _fit(method: _Method, trainer: Any, *args: object, **kwargs: object) -> object:
    line = "`from hvdp.lightning import HorovodStrategy`, and `strategy=HorovodStrategy()`"
    if getattr(sys.modules[method.__module__.partition(".")[0]], "__version__", "")[:2] == "1.":
        line = '`strategy="horovod"`'
    remedy = f"Add {line} to the Trainer's arguments"
    _require_all_ranks("Lightning's Trainer", trainer.global_rank, trainer.world_size, remedy)
    return method(trainer, *args, **kwargs)


def _set_up_fabric(method: _Method, fabric: Any, *args: object, **kwargs: object) -> object:
    arguments = 'strategy="ddp", devices=hvd.local_size(), num_nodes=hvd.cross_size()'
    remedy = f"{_ADD_GROUP}, and use `Fabric({arguments})`, with `fabric.launch()`"
    _require_all_ranks("Fabric", fabric.global_rank, fabric.world_size, remedy)
    return method(fabric, *args, **kwargs)


def _find_ranks(method: _Method, state: object, cpu: bool = False, **kwargs: object) -> object:
    """With no accelerator, Accelerate meets the other ranks, and then trains alone all the same."""
    devices = getattr(sys.modules["torch"], "accelerator", sys.modules["torch"].cuda)
    if "MASTER_ADDR" in os.environ and is_wanted() and not cpu and not devices.is_available():
        cpu = os.environ.setdefault("ACCELERATE_USE_CPU", "true").lower() in ("true", "1")
    return method(state, cpu, **kwargs)


def _make_accelerator(method: _Method, made: Any, *args: object, **kwargs: object) -> None:
    method(made, *args, **kwargs)
    late = "Make the group first, and on the CPU use `Accelerator(cpu=True)` or `use_cpu=True`"
    name = "Accelerate, on which the transformers Trainer runs too,"
    remedy = late if _has_group() else _ADD_GROUP
    _require_all_ranks(name, made.process_index, made.num_processes, remedy)


def _training_step(
    method: _Method, trainer: Any, model: Any, *args: object, **kwargs: object
) -> object:
    """An `evaluate()` before `train()` makes Accelerate leave DDP out, on any backend."""
    if model not in _models_in_step and trainer.accelerator.distributed_type.name[:6] == "MULTI_":
        has_ddp = any(hasattr(each, "no_sync") for each in model.modules())
        if not has_ddp and not any(hasattr(each, "placements") for each in model.parameters()):
            refuse(
                "The transformers Trainer has left DDP out, as it does after `evaluate()` before "
                "`train()`, so each rank would train alone. Use `TrainingArguments("
                "eval_on_start=True)`, or `from hvdp.torch.trainer import Trainer`"
            )
        _models_in_step.add(model)
    return method(trainer, model, *args, **kwargs)


def _require_wrapping(optimizer: object, *_: object) -> None:
    """A wrapped optimizer's pickle is a plain optimizer, since it must open without hvdp.

    It may be loaded before `hvd.init()`, as Ray does with arguments, so each step is checked.
    """
    is_foreign = getattr(optimizer, WRAPPED_IN, PROCESS) != PROCESS
    if is_foreign and _rank == 1 and not hasattr(optimizer, "skip_synchronize"):
        refuse(
            "This optimizer came from another process in a pickle, which has undone its wrapping, "
            "so each rank would train alone. Add "
            "`hvd.DistributedOptimizer(optimizer, model.named_parameters())` where it arrives"
        )


def _sync_metric(method: _Method, metric: Any, *args: object, **kwargs: object) -> object:
    """A metric may rightly be a rank's own, as in Horovod's scripts, so it only gets a notice."""
    global _metric_calls
    _metric_calls += 1
    is_shared = getattr(metric, "distributed_available_fn", _has_group)
    is_own = getattr(metric, "sync_on_compute", True) and not is_shared()
    if is_own and _metric_calls <= _METRIC_CALLS and _rank == 1 and is_wanted():
        _metric_calls = _METRIC_CALLS
        _notice(
            f"The metric {type(metric).__name__} ({_place_in_script()}) does not know of this "
            f"job's {_size} ranks, so it covers one rank's data. {_ADD_GROUP}, or pass "
            "`sync_on_compute=False` if it is meant to be this rank's own."
        )
    if _metric_calls >= _METRIC_CALLS:
        sys.modules["torchmetrics.metric"].Metric.sync = method
    return method(metric, *args, **kwargs)


def _place_in_script() -> str:
    libraries = ("hvdp", "torch", "torchmetrics", "contextlib", "lightning", "pytorch_lightning")
    for frame, line in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in libraries:
            return f"{frame.f_code.co_filename}:{line}"
    return "in a library"


def _notice(text: str) -> None:
    if log := sys.modules.get("hvdp.log"):
        log.notice(text)
    else:
        print(f"hvdp: {text}", file=sys.stderr, flush=True)


# For each module: a class, its methods, and what runs in their place.
_WATCHED: dict[str, tuple[str, Sequence[str], _Method]] = {
    "lightning.pytorch.trainer.trainer": ("Trainer", ["fit"], _fit),
    "pytorch_lightning.trainer.trainer": ("Trainer", ["fit"], _fit),
    "lightning.fabric.fabric": ("Fabric", ["setup", "setup_module"], _set_up_fabric),
    "lightning_fabric.fabric": ("Fabric", ["setup", "setup_module"], _set_up_fabric),
    "accelerate.state": ("PartialState", ["__init__"], _find_ranks),
    "accelerate.accelerator": ("Accelerator", ["__init__"], _make_accelerator),
    "transformers.trainer": ("Trainer", ["training_step"], _training_step),
    "torchmetrics.metric": ("Metric", ["sync"], _sync_metric),
}
_MODULES = {*_WATCHED, "torch.optim.optimizer"}


def _wrap(owner: type, name: str, watcher: _Method) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def watched(*args: object, **kwargs: object) -> object:
        return watcher(method, *args, **kwargs)

    vars(watched)["is_watched_by_hvdp"] = True
    if not hasattr(method, "is_watched_by_hvdp"):
        setattr(owner, name, watched)


@functools.cache
def _watch_optimizers(module: ModuleType) -> None:
    module.register_optimizer_step_pre_hook(_require_wrapping)


def _watch_module(module: ModuleType) -> None:
    if module.__name__ in _WATCHED:
        owner, names, watcher = _WATCHED[module.__name__]
        for name in names if _rank == 1 or watcher is _find_ranks else ():
            if hasattr(getattr(module, owner, None), name):
                _wrap(getattr(module, owner), name, watcher)
    elif _rank == 1:
        _watch_optimizers(module)


class _AfterImport:
    """Finds modules as Python does, and watches each once it has run."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _MODULES else None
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
    global _rank, _size
    _rank, _size = rank, size
    if size == 1 or not is_wanted():
        return
    if _AfterImport not in sys.meta_path and PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _AfterImport)
    for name in _MODULES & sys.modules.keys():
        _watch_module(sys.modules[name])


def joined(place: RankNumbers) -> None:
    """Each `hvd.init()` calls this. In an elastic job the place may differ from the last."""
    if "HOROVOD_ELASTIC" in os.environ and "RANK" in os.environ:
        os.environ.update(place_variables(place))
    watch(place.rank, place.size)
