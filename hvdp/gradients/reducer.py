"""What one optimizer keeps from round to round, in every framework."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from hvdp.core import ops, runtime
from hvdp.core.communicator import Communicator
from hvdp.core.engine import Engine
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.core.request import Observer
from hvdp.gradients.autotune import Autotuner
from hvdp.gradients.buckets import Groups, TensorSpec
from hvdp.gradients.finite import FiniteCheck
from hvdp.gradients.hook import CommHook
from hvdp.gradients.plan import Plan
from hvdp.gradients.protocol import ENDED, STEP, Report
from hvdp.gradients.registry import JoinPart, Registry, registry
from hvdp.gradients.replicas import ReplicaCheck
from hvdp.gradients.round import GradientStore, Outcome, Round


class GradientReducer:
    """Knows the plan and the step count of one optimizer, and outlives re-initialisation.

    An adapter calls `bind`, makes a `round`, gives its outcome to `conclude`, and calls `commit`
    when the optimizer has stepped. It changes nothing here while a round is open.
    """

    registry: Registry

    def __init__(
        self,
        label: str,
        process_set: ProcessSet = global_process_set,
        op: int = ops.Average,
        predivide: float = 1.0,
        hook: CommHook | None = None,
        sparse_as_dense: bool = False,
        is_eager: bool = False,
    ) -> None:
        """Reducers are matched between ranks by `label`, and then in order of first `bind`.

        With `is_eager` a bucket costs the adapter little, so on a network small ones leave sooner.
        """
        if predivide != 1.0 and op != ops.Average:
            raise ValueError("gradient_predivide_factor needs op=Average; leave it at 1.0.")
        if not predivide > 0:
            raise ValueError(f"gradient_predivide_factor must be above 0, not {predivide}.")
        if op not in (ops.Average, ops.Sum):
            raise ValueError(
                f"Gradients are reduced with op=Average or op=Sum, not {ops.OP_NAMES.get(op, op)}."
            )
        self.process_set, self.op, self.hook = process_set, op, hook or CommHook()
        options = float(predivide), self.hook.description, bool(sparse_as_dense)
        self.plan = Plan((), ops.OP_NAMES[op], *options)
        self.name = ""
        self.steps = 0
        self.generation = 0
        """Grows whenever the ranks start counting anew: after `init()` or an uneven `join()`."""
        self.comm: Communicator | None = None
        """What `bind` last returned."""
        self.replicas = ReplicaCheck()
        self.joining = JoinPart()
        self._finite_check: FiniteCheck | None = None
        self._autotuner: Autotuner | None = None
        self._label, self._is_renamed_on_init = label, False
        self._is_eager = is_eager
        self._joins = -1
        self._observer: Observer | None = None

    def use_hook(self, hook: CommHook) -> None:
        """Takes a hook with the same description as the present one."""
        self.hook = hook

    def refuse_join(self, reason: str) -> None:
        """Make `join()` raise for as long as this exists."""
        self.joining.refusal = reason

    def set_specs(self, specs: Sequence[TensorSpec], groups: Groups = None) -> None:
        groups = groups if isinstance(groups, int | None) else tuple(map(tuple, groups))
        order = tuple(index for index in self.plan.order if index < len(specs))
        self.plan = replace(self.plan, tensors=tuple(specs), groups=groups, order=order)
        if engine := runtime.current():
            self._size_buckets(engine)

    def _size_buckets(self, engine: Engine) -> None:
        transport, plan = engine.communicators[0].transport, self.plan
        size = engine.bucket_bytes(plan.on_gpu) * self.hook.bucket_factor
        # A small model, or a hook, gains less from an early start than further buckets would cost.
        alone_from, is_large = math.inf, sum(spec.nbytes for spec in plan.tensors) > 2 * size
        if transport.processor_bound and not plan.on_gpu:
            alone_from = transport.pack_below
        elif self._is_eager and is_large and type(self.hook) is CommHook and not plan.on_gpu:
            size = engine.settings.ring_bucket_bytes(transport.size)
        self.plan = replace(plan, bucket_bytes=size, alone_from=alone_from)

    @property
    def is_bound(self) -> bool:
        """Whether what `bind` last returned is a communicator that still works."""
        comm = self.comm
        return not (comm is None or comm.failure or comm.forked)

    @property
    def overlaps(self) -> bool:
        """Whether it pays to open a round while the backward pass is still running."""
        is_useful = self.comm is not None and (self.comm.transport.overlaps or self.plan.on_gpu)
        return is_useful and len(self.plan.buckets) > 1

    def bind(self, engine: Engine | None = None) -> Communicator | None:
        """The communicator to use now, or None if this rank is alone in the set or no member."""
        if self.is_bound and self._joins == self.registry.generation:
            return self.comm
        engine, set_id = engine or runtime.engine(), self.process_set.process_set_id
        if getattr(self, "registry", None) is not registry(engine):
            self.registry, self._joins, self._observer = registry(engine), -1, engine.tracer
            self._claim_name()
        if set_id not in engine.sets and self.process_set.mpi_comm is None:
            runtime.communicator(self.process_set)  # raises, and says how to register it
        comm = engine.communicators.get(-1 if set_id is None else set_id)
        self.comm = None if comm is None or comm.size == 1 else comm
        if self._joins != self.registry.generation:
            # Ranks that are new, or that sat out some steps, know nothing of what was learned.
            self._joins, self.steps, self._autotuner = self.registry.generation, 0, None
            self.plan, self.generation = replace(self.plan, order=()), self.generation + 1
            self._size_buckets(engine)
            self.hook.discard()
            self.replicas.restart(self.comm, self.name, self.registry)
            self._finite_check = FiniteCheck() if engine.settings.check_finite else None
        if self.comm is not None:
            self.comm.refuse_forked_child()
        return self.comm

    def _claim_name(self) -> None:
        if not self.name or self._is_renamed_on_init:
            # A new rank knows nothing of what the others made before it came. So reducers that
            # are made during elastic training have names of their own, and count anew each time.
            self.name, self._is_renamed_on_init = "", self.registry.in_elastic_run
        stem = f"gradients.{self._label}" + ("~" if self._is_renamed_on_init else "")
        self.name = self.registry.register(self, self.process_set.process_set_id, stem, self.name)

    def round(self, store: GradientStore, only: int | None = None) -> Round:
        """Of all gradients, or of the one with the index `only`."""
        assert self.comm is not None
        if only is None:
            return Round(self.comm, self.name, self.plan, self.hook, store)
        plan = replace(self.plan, tensors=self.plan.tensors[only : only + 1], groups=None, order=())
        return Round(self.comm, f"{self.name}.parameter{only}", plan, self.hook, store)

    def report(
        self, at: int, gradients: Callable[[], Sequence[object]] = tuple, /, **fields: object
    ) -> Report:
        """Adds to an adapter's `fields` what the checks and the comm hook have to say."""
        if at == STEP:
            fields["weights"], fields["compares"] = self.replicas.report(self.steps)
        if self._autotuner:
            fields["bucket_bytes"] = self._autotuner.choice
        if self._finite_check and at >= ENDED and fields.get("is_local"):
            fields["faults"] = self._finite_check.find(gradients(), self.hook.wire_dtype)
        metadata = self.hook.metadata() if self.hook.keeps_state else None
        return Report(self.steps, at, hook=metadata, **fields)  # type: ignore[arg-type]

    def conclude(self, outcome: Outcome) -> None:
        """Raises on all ranks if their replicas differ."""
        reports, comm = outcome.reports, self.comm
        assert comm is not None
        if len(reports) < comm.size:
            self.registry.saw_shadow()
        if outcome.transfer is not None:
            self.plan = outcome.transfer.plan
            if (size := reports.distinct[0].bucket_bytes) and size != self.plan.bucket_bytes:
                self.plan = replace(self.plan, bucket_bytes=size)
            if self._finite_check:
                self._finite_check.judge(self.plan, reports, self.steps + 1, comm.global_rank)
        self.replicas.judge(reports, self.steps)

    def commit(self) -> None:
        """The optimizer has stepped on the results."""
        self.steps += 1
        self.registry.steps_taken[self.name] += 1
        if self.hook.keeps_state:
            self.hook.commit()
        comm = self.comm
        self.replicas.stepped(self.steps)
        if self._observer:
            self._observer.stepped(self.name)
        if comm is not None and comm.rank == 0 and comm.settings.autotune:
            plan = self.plan
            if self._autotuner is None:
                total = sum(plan.tensors[index].nbytes for index in plan.order)
                self._autotuner = Autotuner(comm.settings.autotune, plan.bucket_bytes, total)
            self._autotuner.stepped(plan.bucket_bytes)
