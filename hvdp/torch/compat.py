"""Every private name of PyTorch that hvdp uses. One that is missing stops the import.

Most are bound here once, so that using them on a hot path costs no Python call.
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from operator import attrgetter
from types import CodeType, FrameType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from hvdp.frameworks import PrivateNames

_names = PrivateNames("PyTorch", torch.__version__, "2.13")
_private, _missing = _names.get, _names.missing


def _attribute(name: str, feature: str, of: object = Tensor) -> Callable[[Any], Any]:
    if not hasattr(of, name):
        raise _missing(name, feature)
    return attrgetter(name)


def _mentions(code: CodeType, name: str) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    words = (*code.co_names, *code.co_varnames, *code.co_consts)
    return name in words or any(_mentions(each, name) for each in inner)


def _convention(name: str, function: str, feature: str) -> str:
    """For a name that only one of torch's functions knows, and whose loss would raise nothing."""
    if not _mentions(inspect.unwrap(_private(function, feature)).__code__, name):
        raise _missing(f"{name} in {function}", feature)
    return name


_END = "finding the end of backward()"
current_task: Callable[[], int] = _private("torch._C._current_graph_task_id", _END)
"""The number of the backward pass that this thread is in, or -1."""
current_node = _private("torch._C._current_autograd_node", _END)
call_at_end: Callable[[Callable[[], None]], None] = _private(
    "torch.autograd.Variable._execution_engine.queue_callback", _END
)
_will_execute = _private("torch._C._will_engine_execute_node", "telling backward() from grad()")

pin_memory = _private("torch.utils.data._utils.pin_memory.pin_memory", "prepared streams")
LOADER_ITERATOR = _convention("_iterator", "torch.utils.data.DataLoader.__iter__", "hvd.prepare")

_HOOKS = "hooks on parameters"
without_subclasses = _private("torch._C.DisableTorchFunctionSubclass", "lazy parameters")
unserializable_hook = _private("torch.utils.hooks.unserializable_hook", _HOOKS)
post_accumulate_hooks = _attribute("_post_accumulate_grad_hooks", _HOOKS)
tensor_hooks = _attribute("_backward_hooks", _HOOKS)
identity = _attribute("_cdata", "following swap_tensors()")
"""Changes when a tensor object is given new contents."""

version = _attribute("_version", "noticing changed gradients")
sparse_indices = _private("torch.Tensor._indices", "sparse gradients")
sparse_values = _private("torch.Tensor._values", "sparse gradients")
_FOREACH = "add add_ addcmul_ copy_ lerp_ mul mul_ norm reciprocal_ sqrt sub sub_ zero_"
foreach = SimpleNamespace(
    **{name: _private(f"torch._foreach_{name}", "lists of tensors") for name in _FOREACH.split()}
)

_WRAPPING, _SCHEDULER = "wrapping an optimizer", "torch.optim.lr_scheduler.LRScheduler.__init__"
RUNS_STEP_HOOKS = _convention("hooked", "torch.optim.Optimizer._patch_step_function", _WRAPPING)
"""The attribute of a `step` that torch must not wrap in the step hooks again."""
with_step_hooks = _private("torch.optim.Optimizer.profile_hook_step", _WRAPPING)
SCHEDULER_MARK = _convention("_wrapped_by_lr_sched", _SCHEDULER, _WRAPPING)
HAS_STEPPED = _convention("_opt_called", _SCHEDULER, _WRAPPING)

_SCALING = "error feedback under a loss scale"
SCALER_LOCAL = _convention("self", "torch.amp.GradScaler.step", _SCALING)
_SCALE = _convention("_scale", "torch.amp.GradScaler.__init__", _SCALING)
TAKES_LOSS_SCALE = _convention("_step_supports_amp_scaling", "torch.amp.GradScaler.step", "DiLoCo")

_STATE, _layer = "finding a model's state", nn.Module()
buffers = _attribute("_buffers", _STATE, _layer)
parameters = _attribute("_parameters", _STATE, _layer)
children = _attribute("_modules", _STATE, _layer)
transient_buffers = _attribute("_non_persistent_buffers_set", _STATE, _layer)
forward_pre_hooks = _attribute("_forward_pre_hooks", _STATE, _layer)
state_hooks = _attribute("_state_dict_hooks", _STATE, _layer)
load_pre_hooks = _attribute("_load_state_dict_pre_hooks", _STATE, _layer)
load_post_hooks = _attribute("_load_state_dict_post_hooks", _STATE, _layer)
loader = _attribute("_load_from_state_dict", _STATE, _layer)
LAYERS_IN_STATE = _convention("_metadata", "torch.nn.Module.state_dict", _STATE)
EXTRA_STATE: str = _private("torch.nn.modules.module._EXTRA_STATE_KEY_SUFFIX", _STATE)
PRUNED_NAME = _convention("_tensor_name", "torch.nn.utils.prune:BasePruningMethod.apply", _STATE)
PACKED = _convention("_packed_params", "torch.ao.nn.quantized:Linear.__init__", _STATE)
NormBase = _private("torch.nn.modules.batchnorm._NormBase", "batch normalisation")
if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
else:
    BatchNorm = _private("torch.nn.modules.batchnorm._BatchNorm", "batch normalisation")
batch_norm_moments = _private("torch.batch_norm_update_stats", "SyncBatchNorm")
batch_norm_backward = _private("torch.ops.aten.native_batch_norm_backward", "SyncBatchNorm")
batch_norm_input_gradient = _private("torch.batch_norm_backward_elemt", "SyncBatchNorm")

_SHARED = "finding gradients that share memory"
storage_use_count = _private("torch._C._storage_Use_Count", _SHARED)
storage_identity = attrgetter("_cdata")
_probe = torch.empty(1, device="cpu")
_storage = _probe.untyped_storage()
SOLE_USE_COUNT: int = storage_use_count(storage_identity(_storage))
"""The use count of a storage that one tensor lies on. It is measured, since it is unspecified."""
_view = _probe[:]
if storage_use_count(storage_identity(_storage)) <= SOLE_USE_COUNT:
    raise _missing("a use count of storages that includes views", _SHARED)

_SHARDING = "shard_gradients"
holders: Callable[[Tensor], int] = _private("torch.Tensor._use_count", _SHARDING)
"""How many references C++ has to a tensor, that of its Python object included."""
unscale = _private("torch._amp_foreach_non_finite_check_and_unscale_", _SHARDING)
can_set_data = _private("torch._has_compatible_shallow_copy_type", _SHARDING)
BOOKKEEPING = [
    _private(f"torch.Tensor.{name}", _SHARDING).__get__ for name in ("_cdata", "_version")
]
"""What `__torch_function__` is given when hvdp reads `identity` or `version`."""


def tensors_on_memory(tensor: Tensor) -> int:
    return int(storage_use_count(storage_identity(tensor.untyped_storage()))) - SOLE_USE_COUNT + 1


def references(tensors: Sequence[Tensor]) -> int:
    """A sum that grows with each further reference to any of them, from Python or from C++."""
    return sum(map(sys.getrefcount, tensors)) + sum(map(holders, tensors))


_probe.grad = torch.empty(1, device="cpu")
REFERENCES_TO_GRAD = references([_probe.grad])
"""That of a gradient which only its parameter has. It is measured, since versions differ."""

_MODES = "noticing every read of a weight under shard_gradients"
current_modes = _private("torch.overrides._get_current_function_mode_stack", _MODES)
push_mode = _private("torch.overrides._push_mode", _MODES)
pop_mode = _private("torch.overrides._pop_mode", _MODES)
DeviceMode = _private("torch.utils._device:DeviceContext", _MODES)
make_wrapper = _private("torch.Tensor._make_wrapper_subclass", _SHARDING)


def has_compiled(or_else: Callable[..., None]) -> bool:
    """Whether `torch.compile` has been at work. If not, it calls `or_else` before it begins."""
    callbacks = _private("torch._dynamo:callback_handler.start_callbacks", _SHARDING)
    if or_else not in callbacks:
        callbacks.append(or_else)
    return bool(_private("torch._dynamo.convert_frame:FRAME_COUNTER", _SHARDING))


def has_scale(scaler: GradScaler) -> bool:
    """Whether it has scaled a loss yet."""
    return scaler.is_enabled() and getattr(scaler, _SCALE) is not None


def is_built(module: nn.Module) -> bool:
    """False while its constructor has yet to run."""
    return "_modules" in vars(module)


def will_accumulate(param: Tensor) -> bool:
    """In a hook on `param`: whether this is `backward()`, rather than `autograd.grad()`."""
    # torch finds a parameter's node through a view, which a sparse one does not have.
    node = current_node() if param.is_sparse else torch.autograd.graph.get_gradient_edge(param).node
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # how it answers for a leaf under autograd.grad()
        return False


def compiled_autograd() -> tuple[object, Callable[[object], bool]]:
    """A module, and what reads from it whether compiled autograd runs. This loads the compiler."""
    module, flag = "torch._dynamo.compiled_autograd", "in_compiled_autograd_region"
    if torch.__version__ < "2.5":
        flag = "compiled_autograd_enabled"
    _private(f"{module}:{flag}", "compiled autograd")
    return _private(module, "compiled autograd"), attrgetter(flag)


def compiler_named(backend: object, mode: str | None, options: object) -> Any:
    """What `torch.compile` makes of these arguments."""
    if backend == "inductor":
        return _private("torch._TorchCompileInductorWrapper", "compile_backend")(
            mode, options, None
        )
    return _private("torch._TorchCompileWrapper", "compile_backend")(backend, mode, options, None)


def splitting(compiler: object, bucket_bytes: int) -> Any:
    """The first piece of the backward pass is smaller, since the link is idle until it ends."""
    splitter = _private("torch._dynamo.backends.distributed:DDPOptimizer", "compile_backend")
    return splitter(bucket_bytes, compiler, bucket_bytes // 8).compile_fn


def forget_hooks(param: Tensor, empty: Callable[[], Any]) -> None:
    """After `swap_tensors` the old tables stay on the object, but autograd no longer reads them."""
    param._post_accumulate_grad_hooks, param._backward_hooks = empty(), empty()


def forget_unscaling(scaler: GradScaler) -> None:
    """Make a scaler forget which optimizers it has unscaled since its last `update()`."""
    if scaler.is_enabled():
        _attribute("_per_optimizer_states", "restoring a GradScaler", scaler)(scaler).clear()


def without_compiler(module: nn.Module) -> nn.Module:
    """The module that was given to `torch.compile`, or `module` itself."""
    return getattr(module, "_orig_mod", module)


def forget_preparation(module: nn.Module) -> None:
    """Have Accelerate prepare `module` again."""
    vars(module).pop("_is_accelerate_prepared", None)


def keep_from_flight_recorder(backend: str) -> None:
    """Versions that attach it to every backend's groups cannot do so for a group in Python."""
    c10d = torch.distributed.distributed_c10d
    exempt: set[str] = getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", set())
    exempt.add(backend)


SAVING_THREAD = "AsyncCheckpointExecutor"
"""How the name of the thread begins on which `dcp.async_save` makes its collectives."""
swap_memory: Any = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)
signers: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()


def is_bucket() -> bool:
    """Whether autograd's C++ code has called hvdp, as DDP does, in a version with `swap_memory`."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("hvdp."):
        frame = frame.f_back
    return bool(swap_memory and frame and frame.f_code.co_name == "_engine_run_backward")


def backend_asked_for() -> str:
    """For a backend's creator, to which torch passes no such string as "cpu:hvdp,cuda:nccl"."""
    return str(sys._getframe(2).f_locals.get("backend", ""))


def sign_objects(group: object, signer: object) -> None:
    """Sign the pickles of this group and, if it is the default one, of those with no signer."""
    signers[group] = signer
    _wrap_c10d()


@functools.cache
def _wrap_c10d() -> None:
    """torch pickles objects before any backend sees them, in two functions that are wrapped here.

    Its `monitored_barrier` refuses every name but Gloo's, so hvdp's groups give it that one.
    """
    c10d: Any = torch.distributed.distributed_c10d
    to_tensor, to_object, get_backend = (
        _private(f"torch.distributed.distributed_c10d:{name}", "the backend")
        for name in ("_object_to_tensor", "_tensor_to_object", "get_backend")
    )

    def backend_of(group: object = None) -> object:
        name, caller = get_backend(group), sys._getframe(1).f_code.co_name
        return "gloo" if (name, caller) == ("hvdp", "monitored_barrier") else name

    def signer_of(group: object) -> Any:
        return signers.get(group or c10d.group.WORLD) or signers.get(c10d.group.WORLD)

    def sign(obj: object, device: torch.device, group: object, *more: Any, **named: Any) -> Any:
        if (signer := signer_of(group)) is None:
            return to_tensor(obj, device, group, *more, **named)
        data, size = to_tensor(obj, torch.device("cpu"), group, *more, **named)
        signature = data.new_tensor(list(signer.signature(data.numpy().data)))
        return torch.cat([data, signature]).to(device), (size + len(signature)).to(device)

    def check(tensor: Tensor, size: Tensor, group: object, *more: Any, **named: Any) -> object:
        if (signer := signer_of(group)) is None:
            return to_object(tensor, size, group, *more, **named)
        tensor = tensor[: int(size)].cpu()
        return to_object(tensor, len(signer.checked(tensor.numpy().data)), group, *more, **named)

    c10d._object_to_tensor, c10d._tensor_to_object, c10d.get_backend = sign, check, backend_of


class PrivateGroupMethods:
    """What torch.distributed calls on a process group under private names."""

    _gloo: object

    def use_gloo(self: Any, gloo: object) -> None:
        """Have torch's operators go to it. It keeps the timeout, since torch changes that there."""
        self._gloo = gloo
        self._register_backend(torch.device("cpu"), self.BackendType.GLOO, gloo)

    def gloo_timeout(self: Any) -> timedelta:
        return self._gloo.options._timeout

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]]

    def _get_backend(self, device: torch.device) -> object:
        """A group in Python has no backend for a GPU, so a namespace stands in for one."""
        if device.type == "cpu":
            return self._gloo
        return SimpleNamespace(
            supports_splitting=False, supports_coalescing=False, supports_time_estimate=False
        )

    def _start_coalescing(self, device: torch.device) -> None:
        raise NotImplementedError(
            "The hvdp backend does not coalesce by device. Leave `device` out of the coalescing "
            "manager, which then gathers all-reduces, all-gathers or reduce-scatters itself."
        )

    # PyTorch used these two names until 2.12.
    _allgather_base = property(attrgetter("all_gather_single"))
    _reduce_scatter_base = property(attrgetter("reduce_scatter_single"))
