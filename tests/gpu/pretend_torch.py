"""A PyTorch device, "pretend", whose kernels are the CPU's and run on the deferring streams.

New memory holds rubbish. As with CUDA's caching allocator, freed memory is reused at once on the
stream that allocated it, unless `record_stream` says otherwise.
"""

import contextlib
import functools
import types
import uuid
import weakref

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.gpu import streams

NAME = "pretend"
_aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_METADATA_ONLY = [
    _aten.as_strided.default,
    _aten.view.default,
    _aten._reshape_alias.default,
    _aten.view_as_real.default,
    _aten.view_as_complex.default,
    _aten.set_.source_Storage_storage_offset,
]


class Module(backend_registration._DummyBackendModule):
    """The part of `torch.cuda` that hvdp uses."""

    Stream = streams.Stream
    current_stream = staticmethod(streams.current_stream)

    def get_device_properties(self, device):
        return types.SimpleNamespace(name="Stand-in", uuid=uuid.UUID(bytes=streams.uuid))

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    @contextlib.contextmanager
    def device(self, device):
        streams.thread.selected += 1
        try:
            yield
        finally:
            streams.thread.selected -= 1

    @contextlib.contextmanager
    def stream(self, stream):
        before, streams.thread.stream = streams.thread.stream, stream
        try:
            yield
        finally:
            streams.thread.stream = before


def _free(block, home, users):
    home.put(lambda: block.fill(0x7F), [stream.record_event() for stream in users])


def _empty_strided(size, stride, dtype=None, **_):
    dtype = dtype or torch.get_default_dtype()
    span = 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True)) if all(size) else 0
    block = torch.full((span * dtype.itemsize,), 0x7F, dtype=torch.uint8)
    storage = torch._C._construct_storage_from_data_pointer(
        block.data_ptr(), torch.device(NAME, 0), len(block)
    )
    storage.block, storage.users = block.untyped_storage(), set()
    weakref.finalize(storage, _free, block.numpy(), streams.current_stream(), storage.users)
    return torch._C._acc.create_empty_tensor((0,), dtype).set_(storage, 0, size, stride)


def _empty(size, dtype=None, memory_format=None, **_):
    like = torch.empty(size, device="meta", memory_format=memory_format)
    return _empty_strided(size, like.stride(), dtype)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _on_cpu(value):
    """An alias for the kernels, which does not keep the device's allocation alive."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not _is_ours(value):
        return value.clone() if isinstance(value, torch.Tensor) else value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)  # which a kernel may resize
    alias = torch.empty(0, dtype=value.dtype)
    alias.set_(value.untyped_storage().block, value.storage_offset(), value.shape, value.stride())
    return alias.conj() if value.is_conj() else alias


def _later(op, args, kwargs):
    def work():
        with torch.inference_mode():
            op(*args, **kwargs)

    return streams.current_stream().put(work)


def _copy_from(source, out, non_blocking=False):
    target = _on_cpu(out) if _is_ours(out) else out
    done = _later(torch.Tensor.copy_, (target, _on_cpu(source)), {})
    if not (_is_ours(source) and _is_ours(out)):
        streams.counts["bytes to or from the host"] += out.nbytes
        done.synchronize()
    return out


def _kernel(op, *args, **kwargs):
    schema = op._schema
    given = dict(zip([a.name for a in schema.arguments], args, strict=False)) | kwargs
    written = [given[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    cpu_args, cpu_kwargs = tree_map(_on_cpu, (args, kwargs))
    if written and all(tensor.numel() for tensor in tree_leaves(written)):
        _later(op, cpu_args, cpu_kwargs)
        return written[0] if len(written) == 1 else tuple(written)
    # The shapes of the results are not known, so this kernel cannot be put off.
    streams.current_stream().synchronize()
    results = tree_map(_to_device, op(*cpu_args, **cpu_kwargs))
    if written:
        for out, result in zip(written, tree_leaves(results), strict=True):
            out.set_(result.untyped_storage(), 0, result.shape, result.stride())
        return written[0] if len(written) == 1 else tuple(written)
    return results


def _convolution_backward(grad, x, weight, *options):
    return _kernel(_aten.convolution_backward.default, grad, x, weight, [grad.shape[1]], *options)


def _to_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    out = torch.empty_like(value, device=NAME)
    _later(torch.Tensor.copy_, (_on_cpu(out), value), {})
    return out


@functools.cache
def install():
    from hvdp.torch import device

    backend_registration._setup_privateuseone_for_python_backend(NAME, Module())
    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    kernels.impl("empty_strided", _empty_strided, "PrivateUse1")
    kernels.impl("empty.memory_format", _empty, "PrivateUse1")
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    for op in _METADATA_ONLY:
        kernels.impl(op, functools.partial(op.redispatch, _CPU), "PrivateUse1")
    kernels.impl(
        "convolution_overrideable",
        functools.partial(_kernel, _aten.convolution.default),
        "PrivateUse1",
    )
    kernels.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
    fallback.fallback(_kernel, "PrivateUse1")
    torch.Tensor.record_stream = lambda self, stream: self.untyped_storage().users.add(stream)
    deepcopy = torch.Tensor.__deepcopy__  # needs an allocator in C++
    torch.Tensor.__deepcopy__ = lambda t, memo: t.clone() if _is_ours(t) else deepcopy(t, memo)
    save = torch.save  # and so does this
    torch.save = lambda value, *a, **k: save(
        tree_map_only(_is_ours, torch.Tensor.cpu, value), *a, **k
    )
    device.GPU_TYPE = NAME
    return kernels, fallback
