"""torch.distributed's `ProcessGroup`, on one of hvdp's communicators.

Every member makes each call, in the same order. A Gloo group of the same ranks takes the rest:
send and recv, `monitored_barrier`, sparse tensors, and the operators that pass these methods by.
"""

# The stubs list overloads that torch's own functions never call.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist
from torch import Tensor

from hvdp.adapter import KINDS, Communicator, Request, ordered, runtime
from hvdp.torch import compat, device
from hvdp.torch.distributed import calls
from hvdp.torch.distributed.staging import Call
from hvdp.torch.distributed.work import Courier, Work
from hvdp.torch.refusals import Refusal, readable, refusal
from hvdp.torch.tensors import never_compiled

NEVER = timedelta(days=20)
_INVALID = "a call with invalid arguments"
KINDS[_INVALID] = Refusal


def _method(prepare: Callable[..., Call]) -> Callable[..., dist.Work]:
    """Turns a function that prepares a call into a method that starts it."""

    @never_compiled
    def start(self: Group, /, *args: object, **kwargs: object) -> dist.Work:
        try:
            call = prepare(self.comm, *args, **kwargs)
        except Exception as error:
            self._refuse(args, error)
        opts = kwargs.get("opts", args[-1] if args else None)
        # As under NCCL, work is on the GPU when the call returns, so a wait for the GPU covers it.
        waits = call.gpu is not None or call.on_gloo is not None
        work = self.start(call, call.request(), getattr(opts, "asyncOp", True) and not waits, opts)
        if waits:
            work.settle(raising=True)
        return call.on_gloo(self._mesh.group) if call.on_gloo else work

    return start


class Group(compat.PrivateGroupMethods, dist.ProcessGroup):  # type: ignore[misc]
    """Groups of the same ranks share a communicator, in which each has a name of its own.

    One that `is_apart` has a communicator to itself, so that its timeout fails no other group.
    """

    barrier = _method(calls.barrier)
    broadcast = _method(calls.broadcast)
    allreduce = allreduce_coalesced = _method(calls.allreduce)
    reduce = _method(calls.reduce)
    allgather = all_gather_single = _method(calls.allgather)
    all_gather_single_coalesced = allgather_into_tensor_coalesced = allgather
    allgather_coalesced = _method(calls.allgather_coalesced)
    reduce_scatter = reduce_scatter_single = _method(calls.reduce_scatter)
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = reduce_scatter
    gather = _method(calls.gather)
    scatter = _method(calls.scatter)
    alltoall = _method(calls.alltoall)
    all_to_all_single = alltoall_base = _method(calls.alltoall_single)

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
        self.comm, self._store = comm, store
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
        self.use_gloo(self._mesh.group)  # it also keeps the group's name
        compat.sign_objects(self, comm.transport.signer)

    def start(self, call: Call, request: Request, is_async: bool, opts: object = None) -> Work:
        """Submit the group's next request."""
        # As under "cpu:gloo,cuda:nccl", calls on the host keep no order with those on the GPU. Nor
        # do those of dcp.async_save with training's. `hvdp report` adds up what ends in "noname".
        thread, on_host = threading.current_thread(), call.gpu is None
        saving = ".async_save" if thread.name.startswith(compat.SAVING_THREAD) else ""
        name = f"{self._prefix}{saving}{'' if on_host else '.gpu'}.noname"
        if not thread.name.startswith(("hvdp-", "Dummy-")):  # those act for the script's thread
            self._callers[name].add(thread)
        # With no core to spare, copying beside the backward pass hides nothing and costs double.
        request.deferred = self._defers and on_host and compat.current_task() >= 0
        request.on_slow = functools.partial(self._end_if_late, opts)
        work = Work(call, request, self._courier, self._callers[name])
        work.submit(name, wake=is_async and not request.deferred)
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
        tensors, call = _tensors_in(args), Call(self.comm, _INVALID, ())
        call.gpu = device.gpu_for(self.comm.gpu, tensors)
        try:
            request = refusal(tensors, error)
        except Exception:
            request = Refusal(_INVALID, error)
        self.start(call, request, is_async=False).wait()
        raise error

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> dist.Work:
        return self._mesh.group.send(_on_host(tensors), rank, tag)

    def recv(self, tensors: list[Tensor], rank: int, tag: int) -> dist.Work:
        return self._mesh.group.recv(_on_host(tensors), rank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return self._mesh.group.recv_anysource(_on_host(tensors), tag)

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

    def get_group_store(self) -> dist.Store:
        return self._store


def _on_host(tensors: list[Tensor]) -> list[Tensor]:
    """Gloo would take any other tensor's address for one on the host, and crash."""
    if not readable(tensors[0]).is_cpu:
        raise ValueError(
            f"The hvdp backend sends and receives tensors on the host, not on {tensors[0].device}. "
            "Call hvd.init_process_group() with no backend, which gives GPUs torch's own NCCL."
        )
    return tensors


def _tensors_in(values: Sequence[object]) -> list[Tensor]:
    nested = [each for value in values if isinstance(value, list) for each in _tensors_in(value)]
    return [value for value in values if isinstance(value, Tensor)] + nested
