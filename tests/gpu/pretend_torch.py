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
    is_current_stream_capturing = staticmethod(streams.is_capturing)

    def get_device_properties(self, device):
        return types.SimpleNamespace(name="Stand-in", uuid=uuid.UUID(bytes=streams.uuid))

    def synchronize(self, device=None):
        for stream in list(streams.streams.values()):
            stream.synchronize()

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


def _below_python(kernel):
    """A real kernel is C++, of which a tensor subclass's `__torch_function__` hears nothing."""

    def run(*args, **kwargs):
        with torch._C.DisableTorchFunctionSubclass():
            return kernel(*args, **kwargs)

    return run


def _later(op, args, kwargs):
    def work():
        with torch.inference_mode():
            op(*args, **kwargs)

    streams.counts["kernels"] += 1
    return streams.current_stream().put(work)


@_below_python
def _copy_from(source, out, non_blocking=False):
    target = _on_cpu(out) if _is_ours(out) else out
    done = _later(torch.Tensor.copy_, (target, _on_cpu(source)), {})
    if not (_is_ours(source) and _is_ours(out)):
        streams.counts["bytes to or from the host"] += out.nbytes
        done.synchronize()
    return out


@_below_python
def _foreach_copy(outs, sources, non_blocking=False):
    """As CUDA's: one launch for lists that are alike, which refuses the wider unsigned types."""
    pairs = list(zip(outs, sources, strict=True))
    is_alike = len({(out.dtype, source.dtype) for out, source in pairs}) == 1 and all(
        _is_ours(out) and _is_ours(source) and _steps(out) == _steps(source) and not out.is_conj()
        for out, source in pairs
    )
    if not is_alike:
        for out, source in pairs:
            out.copy_(source)
    elif {outs[0].dtype, sources[0].dtype} & {torch.uint16, torch.uint32, torch.uint64}:
        raise NotImplementedError(f"foreach_tensor_copy is not implemented for {sources[0].dtype}")
    else:
        _later(torch._foreach_copy_, tree_map(_on_cpu, (outs, sources)), {})
        torch.autograd.graph.increment_version(outs)


def _steps(tensor):
    return [(n, step * (n > 1)) for n, step in zip(tensor.shape, tensor.stride(), strict=True)]


@_below_python
def _kernel(op, *args, **kwargs):
    schema = op._schema
    given = dict(zip([a.name for a in schema.arguments], args, strict=False)) | kwargs
    written = [given[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    cpu_args, cpu_kwargs = tree_map(_on_cpu, (args, kwargs))
    if written and all(tensor.numel() for tensor in tree_leaves(written)):
        _later(op, cpu_args, cpu_kwargs)
        return _returned(schema, written)
    # The shapes of the results are not known, so this kernel cannot be put off.
    if op is _aten._local_scalar_dense.default:
        streams.counts["bytes to or from the host"] += args[0].nbytes
    streams.current_stream().synchronize()
    results = tree_map(_to_device, op(*cpu_args, **cpu_kwargs))
    if written:
        for out, result in zip(written, tree_leaves(results), strict=True):
            out.set_(result.untyped_storage(), 0, result.shape, result.stride())
        return _returned(schema, written)
    return results


def _convolution_backward(grad, x, weight, *options):
    return _kernel(_aten.convolution_backward.default, grad, x, weight, [grad.shape[1]], *options)


def _batch_norm_backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    """Only CUDA has this kernel. The formula and the dtypes are those of Normalization.cuh."""
    channels = (mean, invstd, weight, sum_dy, sum_dy_xmu)
    wide = torch.promote_types(x.dtype, torch.float32)
    assert all(t.dtype == wide and t.shape == x.shape[1:2] and t.is_contiguous() for t in channels)
    assert x.numel() and (dy.dtype, dy.shape, counts.dtype) == (x.dtype, x.shape, torch.int32)
    streams.counts["batch_norm_backward_elemt"] += 1
    mean, invstd, weight, sum_dy, sum_dy_xmu = (t.view(-1, *[1] * (x.ndim - 2)) for t in channels)
    through_statistics = (sum_dy + (x - mean) * invstd**2 * sum_dy_xmu) / counts.sum()
    return ((dy - through_statistics) * invstd * weight).to(x.dtype)


def _returned(schema, written):
    count = len(schema.returns)
    return tuple(written) if count > 1 else written[0] if count else None


def _to_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    out = torch.empty_like(value, device=NAME)
    _later(torch.Tensor.copy_, (_on_cpu(out), value), {})
    return out


def _let_hooks_raise():
    """On a device that is written in Python, a hook's exception would end the process.

    So the hook has autograd fail in C++ instead, by a gradient of the wrong size.
    """
    register, backward, raised = torch.Tensor.register_hook, torch.Tensor.backward, []

    def register_hook(tensor, hook):
        def call(grad):
            try:
                return hook(grad)
            except Exception as error:
                raised.append(error)
                return grad.new_empty(grad.numel() + 1)

        return register(tensor, call if _is_ours(tensor) and not tensor.is_leaf else hook)

    def run_backward(*args, **kwargs):
        try:
            backward(*args, **kwargs)
        except RuntimeError:
            if raised:
                raise raised.pop() from None
            raise

    torch.Tensor.register_hook, torch.Tensor.backward = register_hook, run_backward


@functools.cache
def install():
    from hvdp.torch import device

    backend_registration._setup_privateuseone_for_python_backend(NAME, Module())
    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    kernels.impl("empty_strided", _empty_strided, "PrivateUse1")
    kernels.impl("empty.memory_format", _empty, "PrivateUse1")
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    kernels.impl("_copy_from", torch.library.fallthrough_kernel, "Conjugate")  # or it recurses
    kernels.impl("_foreach_copy_", _foreach_copy, "PrivateUse1")
    for op in _METADATA_ONLY:
        kernels.impl(op, functools.partial(op.redispatch, _CPU), "PrivateUse1")
    kernels.impl(
        "convolution_overrideable",
        functools.partial(_kernel, _aten.convolution.default),
        "PrivateUse1",
    )
    kernels.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
    kernels.impl("batch_norm_backward_elemt", _batch_norm_backward_elemt, "PrivateUse1")
    fallback.fallback(_kernel, "PrivateUse1")
    torch.Tensor.record_stream = lambda self, stream: self.untyped_storage().users.add(stream)
    deepcopy = torch.Tensor.__deepcopy__  # needs an allocator in C++
    torch.Tensor.__deepcopy__ = lambda t, memo: t.clone() if _is_ours(t) else deepcopy(t, memo)
    save = torch.save  # and so does this
    torch.save = lambda value, *a, **k: save(
        tree_map_only(_is_ours, torch.Tensor.cpu, value), *a, **k
    )
    _let_hooks_raise()
    device.GPU_TYPE = NAME
    return kernels, fallback
