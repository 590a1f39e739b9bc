"""torch.distributed's `ProcessGroup`, on one of hvdp's communicators.

The methods have the names and arguments with which torch calls them, from Python and from C++.
Every member makes each call, in the same order. A Gloo group of the same ranks takes the rest:
send and recv, `monitored_barrier`, sparse tensors, and the operators that pass these methods by.
"""

# The stubs list overloads that torch's own functions never call.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Concatenate, NamedTuple, NoReturn, ParamSpec, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from hvdp.adapter import (
    KINDS,
    Average,
    Communicator,
    Max,
    Min,
    Product,
    Request,
    Sum,
    ordered,
    runtime,
)
from hvdp.adapter.ordered import Layout, Ordered, Plan
from hvdp.torch import compat, device
from hvdp.torch.device import TorchDevice
from hvdp.torch.distributed import buckets
from hvdp.torch.distributed.staging import Staging, counts, layout
from hvdp.torch.distributed.work import Courier, Work, submit
from hvdp.torch.refusals import Refusal, readable, refusal
from hvdp.torch.tensors import never_compiled

P = ParamSpec("P")
Tensors = Sequence[Tensor]

NEVER = timedelta(days=20)
_OPS = {"SUM": Sum, "AVG": Average, "MIN": Min, "MAX": Max, "PRODUCT": Product, "PREMUL_SUM": Sum}
_INVALID = "a call with invalid arguments"
KINDS[_INVALID] = Refusal


class _Options(Protocol):
    """What is read of torch's options, each of which has only some of these."""

    reduceOp: ReduceOp
    rootRank: int
    asyncOp: bool


class _Op(NamedTuple):
    name: str
    factor: float = 1.0

    @classmethod
    def of(cls, opts: _Options | ReduceOp | None) -> _Op:
        # torch's stubs lack the two ways to read a ReduceOp that all its versions have.
        op: Any = getattr(opts, "reduceOp", ReduceOp.SUM if opts is None else opts)
        name = getattr(op, "op", op).name
        return cls(name, float(op.__getstate__()[1]) if name == "PREMUL_SUM" else 1.0)

    def on(self, tensors: Tensors) -> int | str:
        """What `ordered` calls it."""
        for tensor in () if self.name in _OPS else tensors:
            if tensor.is_floating_point() or tensor.is_complex():
                raise ValueError(f"ReduceOp.{self} takes integers or booleans, not {tensor.dtype}.")
        return _OPS.get(self.name, self.name)

    def __str__(self) -> str:
        return self.name if self.factor == 1.0 else f"{self.name}({self.factor})"


class _Call(NamedTuple):
    kind: str
    staging: Staging
    plan: Plan
    outputs: Tensors
    layout: Layout
    op: _Op | None = None
    root: int | None = None
    on_gloo: Callable[[], dist.Work] | None = None
    """Does the work once the ranks have agreed, since Gloo names no mismatch and no deadlock."""


def _collective(
    prepare: Callable[Concatenate[Group, P], _Call],
) -> Callable[Concatenate[Group, P], dist.Work]:
    """Turns a method that prepares a call into one that starts it."""

    @never_compiled
    @functools.wraps(prepare)
    def start(self: Group, /, *args: P.args, **kwargs: P.kwargs) -> dist.Work:
        try:
            call = prepare(self, *args, **kwargs)
        except Exception as error:
            self._refuse(args, error)
        root = None if call.root is None else self.comm.ranks[call.root]
        agreed = (call.layout, call.op and str(call.op), root)
        request = Ordered(call.kind, agreed, call.plan, call.staging.gpu, call.staging.finish)
        opts = kwargs.get("opts", args[-1] if args else None)
        # As under NCCL, work is on the GPU when the call returns, so a wait for the GPU covers it.
        is_async = getattr(opts, "asyncOp", True) and call.staging.gpu is None
        work = self.start(request, list(call.outputs), call.staging, is_async, opts)
        if call.staging.gpu is not None:
            work.settle(raising=True)
        if call.on_gloo:
            work.wait()
            return call.on_gloo()
        return work

    return start


class Group(compat.PrivateGroupMethods, dist.ProcessGroup):  # type: ignore[misc]
    """Groups of the same ranks share a communicator, in which each has a name of its own.

    One that `is_apart` has a communicator to itself, so that its timeout fails no other group.
    """

    def __init__(
        self,
        store: dist.Store,
        comm: Communicator,
        name: str,
        number: int,
        timeout: timedelta,
        is_apart: bool,
        on_shutdown: Callable[[], None] | None,
    ) -> None:
        """It is the `number`th group of these ranks. Only the default group has `on_shutdown`."""
        dist.ProcessGroup.__init__(self, comm.rank, comm.size)  # type: ignore[call-arg]
        self.comm, self._store, self._name, self._description = comm, store, name, ""
        self._prefix = f"torch.distributed{'' if on_shutdown else f'.group_{name}'}"
        self._on_shutdown, self._courier, self._is_apart = on_shutdown, Courier(), is_apart
        self._defers = comm.transport.processor_bound and runtime.engine().oversubscribed
        self._latest: Callable[[], Request | None] = lambda: None
        self._callers: dict[str, weakref.WeakSet[threading.Thread]] = defaultdict(weakref.WeakSet)
        comm.gather("torch.distributed.new_group", 1)  # Gloo would not say who has failed to come
        # The stall limits do not see a wait in Gloo, so that has a timeout even if we have none.
        self._gloo_only = dist.default_pg_timeout if timeout == NEVER else None
        self._mesh = ordered.mesh(
            runtime.engine().job, comm, f"group/{comm.set_id}/{number}", self._gloo_only or timeout
        )
        self.use_gloo(self._mesh.group)
        compat.sign_objects(self, comm.transport.signer)

    def start(
        self,
        request: Request,
        value: list[Tensor] | Tensor,
        staging: Staging,
        is_async: bool = True,
        opts: object = None,
    ) -> Work:
        """Submit the group's next request. `value` is what the future will hold."""
        # As under "cpu:gloo,cuda:nccl", calls on the host keep no order with those on the GPU. Nor
        # do those of dcp.async_save with training's. `hvdp report` adds up what ends in "noname".
        thread, on_host = threading.current_thread(), staging.gpu is None
        saving = ".async_save" if thread.name.startswith(compat.SAVING_THREAD) else ""
        name = f"{self._prefix}{saving}{'' if on_host else '.gpu'}.noname"
        if not thread.name.startswith(("hvdp-", "Dummy-")):  # those act for the script's thread
            self._callers[name].add(thread)
        # With no core to spare, copying beside the backward pass hides nothing and costs double.
        request.deferred = self._defers and on_host and compat.current_task() >= 0
        request.on_slow = functools.partial(self._end_if_late, opts)
        submit(self.comm, request, name, wake=is_async and not request.deferred)
        work = Work(self.comm, request, value, self._courier, staging, self._callers[name])
        if is_async:
            self._latest = weakref.ref(request)
            if request.deferred:
                self._courier.watch(work)
        return work

    def _end_if_late(self, opts: object, waited: float) -> None:
        """A rank cannot take back what it has sent, so the communicator is of no more use."""
        own = getattr(opts, "timeout", timedelta()).total_seconds()
        whole = NEVER if self.gloo_timeout() == self._gloo_only else self.gloo_timeout()
        if waited > (limit := own if own > 0 else whole.total_seconds()):
            reason = (
                f"A collective of torch.distributed has reached its timeout of {limit:g} s, since "
                f"one of ranks {self.comm.ranks} is late. dist.monitored_barrier() names that rank."
            )
            self.comm.fail(reason) if self._is_apart else self.comm.abandon(TimeoutError(reason))

    def _refuse(self, args: Sequence[object], error: Exception) -> NoReturn:
        """Fail on every member, or their call would be matched with this rank's next one."""
        tensors, staging = _tensors_in(args), Staging(self.comm)
        staging.gpu = device.gpu_for(self.comm.gpu, tensors)
        try:
            request = refusal(tensors, error)
        except Exception:
            request = Refusal(_INVALID, error)
        self.start(request, [], staging, is_async=False).wait()
        raise error

    def is_alive(self) -> bool:
        engine = runtime.current()
        return engine is not None and engine.communicators.get(self.comm.set_id) is self.comm

    def shutdown(self) -> None:
        """Part of `destroy_process_group`. hvdp itself keeps running."""
        if (request := self._latest()) and not request.done and not self.comm.forked:
            self.comm.block(request)
        self._courier.close()
        if self._is_apart and self.is_alive() and not self.comm.forked:
            runtime.engine().close_communicator(self.comm.set_id)
        if self._on_shutdown:
            self._on_shutdown()

    def abort(self) -> None:
        self.comm.abandon(RuntimeError("torch.distributed's process group was aborted"))
        self.shutdown()

    def getBackendName(self) -> str:
        return "hvdp"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    def get_group_store(self) -> dist.Store:
        return self._store

    def __repr__(self) -> str:
        return f"<hvdp process group {self._name!r} of ranks {self.comm.ranks}>"

    def _one_each(self, tensors: Tensors, what: str) -> Tensors:
        if len(tensors) != self.comm.size:
            raise ValueError(
                f"{what} must have a tensor for each of the group's {self.comm.size} ranks, but "
                f"has {len(tensors)}."
            )
        return tensors

    def _root(self, opts: _Options | int | None) -> int:
        root = opts if isinstance(opts, int) else 0 if opts is None else opts.rootRank
        if not 0 <= root < self.comm.size:
            raise ValueError(f"The root is rank {root}, but the group has {self.comm.size} ranks.")
        return root

    @_collective
    def barrier(self, opts: _Options | None = None) -> _Call:
        """As under NCCL, it holds the host until every rank's GPU has come this far."""
        if isinstance(gpu := self.comm.gpu.device, TorchDevice):
            gpu.record().synchronize()
            with gpu.side():
                gpu.record().synchronize()
        elif torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        return _Call("barrier", Staging(self.comm), ordered.barrier(), [], ())

    @_collective
    def broadcast(self, tensors: Tensors | Tensor, opts: _Options | int | None = None) -> _Call:
        tensors, root = _listed(tensors), self._root(opts)
        staging = Staging(self.comm, tensors[0])
        if root == self.comm.rank:
            arrays = [staging.source([tensor], tensor.dtype) for tensor in tensors]
        else:
            arrays = [staging.target([tensor], tensor.dtype) for tensor in tensors]
        plan = ordered.broadcast(arrays, root)
        return _Call("dist.broadcast", staging, plan, tensors, layout(tensors), root=root)

    @_collective
    def allreduce(self, tensors: Tensors | Tensor, opts: _Options | None = None) -> _Call:
        tensors, op = _listed(tensors), _Op.of(opts)
        if len(tensors) == 1 and tensors[0].is_sparse:  # as DDP sends that of a sparse embedding
            if op.name not in ("SUM", "AVG"):
                raise ValueError(f"A sparse tensor takes ReduceOp.SUM or AVG, not {op}.")
            term, parts = tensors[0], self.comm.size if op.name == "AVG" else 1
            agreed, op = layout(tensors), _Op(f"{op} of a sparse tensor")
            call = _Call("all_reduce", Staging(self.comm), ordered.barrier(), [], agreed, op)
            return call._replace(
                on_gloo=lambda: self._mesh.group.allreduce(
                    [term.div_(parts) if parts > 1 else term]
                )
            )
        staging = Staging(self.comm, tensors[0])
        home = buckets.home_of(self.comm, tensors[0]) if len(tensors) == 1 else None
        plan = self._reduction(staging, tensors, op, keep=True)
        if home is not None:
            how = ordered.reduction(op.on(tensors), self.comm.size, op.factor)
            plan = buckets.in_place(home, tensors[0], how, plan)
        return _Call("all_reduce", staging, plan, tensors, layout(tensors), op)

    allreduce_coalesced = allreduce

    @_collective
    def reduce(self, tensors: Tensors, opts: _Options) -> _Call:
        op, root, staging = _Op.of(opts), self._root(opts), Staging(self.comm, tensors[0])
        plan = self._reduction(staging, tensors, op, keep=root == self.comm.rank)
        return _Call("reduce", staging, plan, tensors, layout(tensors), op, root)

    def _reduction(self, staging: Staging, tensors: Tensors, op: _Op, keep: bool) -> Plan:
        if keep:
            arrays = outs = list(map(staging.in_place, tensors))
        else:
            arrays = [staging.source([each], each.dtype) for each in tensors]
            outs = [staging.array(staging.empty(each.numel(), each.dtype)) for each in tensors]
        return ordered.allreduce(self.comm, arrays, outs, op.on(tensors), op.factor)

    @_collective
    def allgather(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: _Options | None = None
    ) -> _Call:
        """The ranks' tensors may differ in size, if every rank's outputs say so."""
        (parts,), (tensor,) = outputs, inputs
        sizes = counts(self._one_each(parts, "The output list"))
        _require_count(parts[self.comm.rank], tensor.numel(), "This rank's entry of the output")
        staging = Staging(self.comm, tensor)
        source, out = staging.source([tensor], tensor.dtype), staging.target(parts, tensor.dtype)
        agreed = layout(inputs if len(set(sizes)) == 1 else parts)
        return _Call("all_gather", staging, ordered.allgather(source, out, sizes), parts, agreed)

    @_collective
    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: _Options | None = None
    ) -> _Call:
        """`outputs[r][i]` gets rank r's input i."""
        by_input = [self._one_each(parts, "The output") for parts in zip(*outputs, strict=True)]
        return self._gather_all(by_input, inputs)

    @_collective
    def all_gather_single(
        self, output: Tensor, tensor: Tensor, opts: _Options | None = None
    ) -> _Call:
        return self._gather_all([[output]], [tensor])

    @_collective
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: _Options | None = None
    ) -> _Call:
        return self._gather_all([[output] for output in outputs], inputs)

    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def _gather_all(self, outputs: Sequence[Tensors], inputs: Tensors) -> _Call:
        staging, size, plans = Staging(self.comm, inputs[0]), self.comm.size, []
        for parts, tensor in zip(outputs, inputs, strict=True):
            for part in parts:
                _require_count(part, tensor.numel() * size // len(parts), "The output")
            source, out = (
                staging.source([tensor], tensor.dtype),
                staging.target(parts, tensor.dtype),
            )
            plans.append(ordered.allgather(source, out, [tensor.numel()] * size))
        results = [part for parts in outputs for part in parts]
        return _Call("all_gather", staging, ordered.each(plans), results, layout(inputs))

    @_collective
    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: _Options | None = None
    ) -> _Call:
        """The parts may differ in size."""
        (output,), (parts,) = outputs, inputs
        sizes = counts(self._one_each(parts, "The input list"))
        _require_count(output, sizes[self.comm.rank], "The output")
        staging, op = Staging(self.comm, output), _Op.of(opts)
        plan = _scattered(staging, output, parts, sizes, op)
        agreed = layout(outputs if len(set(sizes)) == 1 else parts)
        return _Call("reduce_scatter", staging, plan, outputs, agreed, op)

    @_collective
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: _Options | None = None
    ) -> _Call:
        staging, op, size, plans = Staging(self.comm, inputs[0]), _Op.of(opts), self.comm.size, []
        for output, tensor in zip(outputs, inputs, strict=True):
            _require_count(tensor, output.numel() * size, "The input")
            plans.append(_scattered(staging, output, [tensor], [output.numel()] * size, op))
        return _Call("reduce_scatter", staging, ordered.each(plans), outputs, layout(outputs), op)

    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, opts: _Options | None = None
    ) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    @_collective
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: _Options) -> _Call:
        root, (tensor,), size = self._root(opts), inputs, self.comm.size
        parts = self._one_each(outputs[0], "gather_list") if root == self.comm.rank else []
        sent = [tensor.numel() * (rank == root) for rank in range(size)]
        call = self._exchange(parts, inputs, counts(parts) or [0] * size, sent)
        return call._replace(kind="dist.gather", root=root)

    @_collective
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: _Options) -> _Call:
        root, (output,), size = self._root(opts), outputs, self.comm.size
        parts = self._one_each(inputs[0], "scatter_list") if root == self.comm.rank else []
        expected = [output.numel() * (rank == root) for rank in range(size)]
        call = self._exchange(outputs, parts, expected, counts(parts) or [0] * size)
        return call._replace(kind="scatter", root=root)

    @_collective
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: _Options | None = None) -> _Call:
        expected = counts(self._one_each(outputs, "The output list"))
        sent = counts(self._one_each(inputs, "The input list"))
        return self._exchange(outputs, inputs, expected, sent)

    @_collective
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: _Options | None = None,
    ) -> _Call:
        expected, sent = self._split(output, output_splits), self._split(tensor, input_splits)
        return self._exchange([output], [tensor], expected, sent)

    alltoall_base = all_to_all_single

    def _split(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        size = self.comm.size
        rows = list(map(int, splits)) or [len(tensor) // size] * size
        if len(rows) != size or sum(rows) != len(tensor) or min(rows) < 0:
            how = f"as {rows}" if len(splits) else "evenly"
            raise ValueError(
                f"all_to_all_single cannot divide {len(tensor)} rows {how} among {size} ranks. "
                "Pass split sizes, one for each rank, that add up to the rows."
            )
        return [count * math.prod(tensor.shape[1:]) for count in rows]

    def _exchange(
        self, outputs: Tensors, inputs: Tensors, expected: list[int], sent: list[int]
    ) -> _Call:
        first = (*inputs, *outputs)[0]
        staging = Staging(self.comm, first)
        source = staging.source(inputs, first.dtype)
        out = staging.target(outputs, first.dtype, apart=source)
        plan = ordered.alltoall(self.comm, source, out, sent, expected)
        return _Call("all_to_all", staging, plan, outputs, ((layout([first])[0][0], ("any",)),))

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> dist.Work:
        return self._mesh.group.send(_on_host(tensors), rank, tag)

    def recv(self, tensors: list[Tensor], rank: int, tag: int) -> dist.Work:
        return self._mesh.group.recv(_on_host(tensors), rank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return self._mesh.group.recv_anysource(_on_host(tensors), tag)


def _on_host(tensors: list[Tensor]) -> list[Tensor]:
    """Gloo would take any other tensor's address for one on the host, and crash."""
    if not readable(tensors[0]).is_cpu:
        raise ValueError(
            f"The hvdp backend sends and receives tensors on the host, not on {tensors[0].device}. "
            "Call hvd.init_process_group() with no backend, which gives GPUs torch's own NCCL."
        )
    return tensors


def _listed(tensors: Tensors | Tensor) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _tensors_in(values: Sequence[object]) -> list[Tensor]:
    nested = [each for value in values if isinstance(value, list) for each in _tensors_in(value)]
    return [value for value in values if isinstance(value, Tensor)] + nested


def _require_count(tensor: Tensor, count: int, what: str) -> None:
    if tensor.numel() != count:
        raise ValueError(
            f"{what} must have {count} elements to fit the other arguments, but has shape "
            f"{tuple(tensor.shape)}."
        )


def _scattered(staging: Staging, output: Tensor, parts: Tensors, sizes: list[int], op: _Op) -> Plan:
    source = staging.source(parts, output.dtype)
    out = staging.target([output], output.dtype, apart=source)
    return ordered.reducescatter(
        source, out, sizes, ordered.reduction(op.on(parts), len(sizes), op.factor)
    )
