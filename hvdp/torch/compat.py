"""Every private name of PyTorch that hvdp uses. One that is missing stops the import.

Most are bound here once, so that using them on a hot path costs no Python call.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

_TESTED = "2.13"


def _missing(name: str, feature: str) -> ImportError:
    return ImportError(
        f"hvdp does not work with PyTorch {torch.__version__}, which lacks {name}. hvdp needs "
        f"that for {feature}. Upgrade hvdp, or install PyTorch {_TESTED}."
    )


def _private(name: str, feature: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise _missing(name, feature) from None


def _attribute(name: str, feature: str) -> Callable[[Tensor], Any]:
    _private(f"torch.Tensor.{name}", feature)
    return attrgetter(name)


_END = "finding the end of backward()"
current_task: Callable[[], int] = _private("torch._C._current_graph_task_id", _END)
"""The number of the backward pass that this thread is in, or -1."""
current_node = _private("torch._C._current_autograd_node", _END)
call_at_end: Callable[[Callable[[], None]], None] = _private(
    "torch.autograd.Variable._execution_engine.queue_callback", _END
)
_will_execute = _private("torch._C._will_engine_execute_node", "telling backward() from grad()")

_HOOKS = "hooks on parameters"
without_subclasses = _private("torch._C.DisableTorchFunctionSubclass", "lazy parameters")
unserializable_hook = _private("torch.utils.hooks.unserializable_hook", _HOOKS)
post_accumulate_hooks = _attribute("_post_accumulate_grad_hooks", _HOOKS)
_attribute("_backward_hooks", _HOOKS)
identity = _attribute("_cdata", "following swap_tensors()")
"""Changes when a tensor object is given new contents."""

version = _attribute("_version", "noticing changed gradients")
sparse_indices = _private("torch.Tensor._indices", "sparse gradients")
sparse_values = _private("torch.Tensor._values", "sparse gradients")
foreach_mul = _private("torch._foreach_mul", "keeping copies of gradients")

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


def will_accumulate(param: Tensor) -> bool:
    """In a hook on `param`: whether this is `backward()`, rather than `autograd.grad()`."""
    node = torch.autograd.graph.get_gradient_edge(param).node
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # how it answers for a leaf under autograd.grad()
        return False


def compiled_autograd() -> tuple[object, Callable[[object], bool]]:
    """A module, and what reads from it whether compiled autograd runs. This loads the compiler."""
    module, flag = "torch._dynamo.compiled_autograd", "in_compiled_autograd_region"
    _private(f"{module}:{flag}", "compiled autograd")
    return _private(module, "compiled autograd"), attrgetter(flag)


def forget_hooks(param: Tensor, empty: Callable[[], Any]) -> None:
    """After `swap_tensors` the old tables stay on the object, but autograd no longer reads them."""
    param._post_accumulate_grad_hooks, param._backward_hooks = empty(), empty()
