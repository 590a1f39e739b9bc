"""PyTorch's `GradientStore`: packs `.grad` tensors for a round, and puts the results back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter, eq, gt, mul
from typing import Protocol

import torch
from torch import Tensor

from hvdp.adapter import Flat as FlatArray
from hvdp.gradients.buckets import Sparse, TensorSpec
from hvdp.gradients.hook import WIDE
from hvdp.gradients.plan import FlatLayout, Plan, mask_of
from hvdp.gradients.protocol import ALL
from hvdp.gradients.reducer import GradientReducer
from hvdp.gradients.round import Outcome, Packing
from hvdp.gradients.transfer import Packed
from hvdp.torch import compat
from hvdp.torch.device import TorchDevice, copy_all, gpu_for
from hvdp.torch.grads.flat import Flat, Piece, allocate, in_memory_order, lies_as
from hvdp.torch.grads.snapshot import has_values, require_readable
from hvdp.torch.grads.state import grad_of, set_grads
from hvdp.torch.tensors import to_array, to_tensor, versions, view

_requires_grad = attrgetter("requires_grad")


class Scatter(Protocol):
    """What a sharded optimizer adds, so that each rank gets only its share of the gradients."""

    is_scattered: bool
    """Whether some `.grad` may stand for a gradient of which this rank holds only its share."""

    def trained(self, indices: Sequence[int]) -> None:
        """A backward pass has given these parameters a gradient."""

    def digest(self) -> int:
        """Of who owns what, or 0 if the next round should not scatter."""

    def pieces(self, layout: FlatLayout) -> Sequence[Piece]:
        """Ordered by owner. It is the same object for as long as the shares are the same."""

    def packed(self, layout: FlatLayout, source: FlatArray) -> Packed: ...

    def install(self, outcome: Outcome) -> None: ...

    def stands_in(self, index: int, grad: Tensor) -> bool: ...

    def reopen(self, factor: float) -> None:
        """Make real terms of the scattered gradients. `factor` does so for whole ones."""


def _are_usual(grads: Sequence[Tensor | None], are_new: bool = False) -> bool:
    """Whether all are plain dense tensors that have memory. If not, some need a closer look.

    Those that `are_new` come straight from autograd, so nobody has freed their memory.
    """
    try:
        if not {Tensor}.issuperset(map(type, grads)):
            return False
        if are_new:
            return all(map(Tensor.data_ptr, grads))  # type: ignore[arg-type]
        # An address that equals the offset means that the storage was freed.
        offsets = map(mul, map(Tensor.storage_offset, grads), map(Tensor.element_size, grads))  # type: ignore[arg-type]
        return all(map(gt, map(Tensor.data_ptr, grads), offsets))  # type: ignore[arg-type]
    except RuntimeError:  # a sparse tensor has no address
        return False


class TensorStore:
    """It keeps each flat array from step to step, except while a round has it.

    So a round that was given up, and may still be running, never shares memory with the next.
    """

    def __init__(
        self, reducer: GradientReducer, params: Sequence[Tensor], reopen: Callable[[], None]
    ) -> None:
        """`reopen` makes the gradients this rank's terms."""
        self.scatter: Scatter | None = None
        self.device: TorchDevice | None = None
        self.may_replace = False
        """Whether nothing but `.grad` refers to the gradients, so that other tensors will do."""
        self._reducer, self._params, self._reopen = reducer, params, reopen
        self._plan: Plan | None = None
        self._kept: dict[int, Flat] = {}
        self._in_use: dict[int, Flat] = {}
        """Both are by the first index of the layout."""
        self._lent: list[tuple[list[Tensor], list[Tensor], list[int]]] = []
        self._is_counted = False
        self._all_are_usual = False
        """Whether the last `describe` of the present round has found all gradients so."""
        self._found: list[Tensor] = []
        """Those gradients, if they are of a pass that has ended and not yet returned."""

    def begin_pass(self, may_lend: bool) -> None:
        """With `may_lend`, autograd adds its gradients straight into the flat arrays.

        For small tensors that is quicker than to copy them afterwards, and to replace them.
        """
        present = [grad for grad in map(grad_of, self._params) if grad is not None]
        may_lend &= not (present or self._reducer.plan.sparse_as_dense)
        for flat in self._kept.values() if may_lend else ():
            if self._plan is self._reducer.plan and not flat.is_staging and flat.is_free():
                params = list(map(self._params.__getitem__, flat.layout.indices))
                flat.array[...] = 0
                set_grads(params, flat.views)
                self._lent.append((params, flat.views, versions(flat.views)))
        self.may_replace = not present or (
            _are_usual(present)
            and compat.references(present) <= compat.REFERENCES_TO_GRAD * len(present)
            and sum(map(compat.tensors_on_memory, present)) == len(present)
        )

    def end_pass(self) -> None:
        """A parameter that the pass has not reached must have None again."""
        self._found = []
        while self._lent:
            params, views, before = self._lent.pop()
            for at in compress(range(len(views)), map(eq, versions(views), before)):
                if params[at].grad is views[at] and not has_values(views[at]):
                    params[at].grad = None

    def prepare(self, plan: Plan, is_counted: bool) -> None:
        """Call before a round, on the stream that has made the gradients."""
        self._is_counted, self._all_are_usual = is_counted, False
        self.device, comm = None, self._reducer.comm
        if plan.on_gpu and comm is not None:
            gpu = comm.gpu.device or gpu_for(comm.gpu, self._params)
            if not isinstance(gpu, TorchDevice):
                raise ValueError(
                    "Another framework has sent GPU tensors since init(), and only one can. "
                    "Call shutdown() and init() in between."
                )
            gpu.refuse_capture()
            self.device = gpu

    def describe(self, specs: Sequence[TensorSpec]) -> dict[str, object]:
        """The fields of a `Report` that say which gradients there are. Refuses unreadable ones."""
        grads = list(map(grad_of, self._params))
        self._all_are_usual = _are_usual(grads, are_new=self.may_replace)
        self._found = grads if self._all_are_usual and self.may_replace else []
        if self._all_are_usual:
            return {"used": ALL}
        present = {index: grad for index, grad in enumerate(grads) if grad is not None}
        sparse = []
        for index, grad in () if _are_usual(list(present.values())) else present.items():
            if not (self.scatter and self.scatter.stands_in(index, grad)):
                require_readable(grad, specs[index])
                if grad.is_sparse:
                    sparse.append((index, *reversed(compat.sparse_indices(grad).shape)))
        used = ALL if len(present) == len(grads) else mask_of(present)
        return {"used": used, "sparse": tuple(sparse)}

    def values(self) -> list[Tensor | Sparse | None]:
        """For `--check-finite`."""
        grads = map(grad_of, self._params)
        return [self._sparse(grad) or (grad if type(grad) is Tensor else None) for grad in grads]

    def sparse(self, index: int) -> Sparse | None:
        self._reopen()
        return self._sparse(self._params[index].grad)

    @staticmethod
    def _sparse(grad: Tensor | None) -> Sparse | None:
        if grad is None or not grad.is_sparse:
            return None
        return Sparse(to_array(compat.sparse_indices(grad).T), to_array(compat.sparse_values(grad)))

    def _grads(self, layout: FlatLayout) -> list[Tensor]:
        if self._found:
            return list(map(self._found.__getitem__, layout.indices))
        return list(map(grad_of, map(self._params.__getitem__, layout.indices)))

    def pack(self, layout: FlatLayout, packing: Packing) -> Packed:
        scatter = self.scatter if packing.scatters else None
        with compat.without_subclasses():
            self._reopen()
            grads = [] if packing.is_blank else self._grads(layout)
            self._in_use.pop(layout.indices[0], None)
            if packing.in_place and len(grads) == 1 and _is_alone(grads, layout):
                source = view(in_memory_order(grads[0], layout.specs[0])).reshape(-1)
            else:
                source = self._fill(layout, grads, packing, scatter).array
        return scatter.packed(layout, source) if scatter else Packed(layout, source, source)

    def _fill(
        self, layout: FlatLayout, grads: list[Tensor], packing: Packing, scatter: Scatter | None
    ) -> Flat:
        gpu = self.device if layout.is_on_gpu else None
        dtype, wire = layout.whole.numpy_dtype, self._reducer.hook.wire_dtype
        # The copy then casts at no cost. Counted sums could overflow until they are divided.
        if gpu and wire is not None and dtype.name in WIDE and not self._is_counted:
            dtype = wire
        pieces, flat = (
            scatter.pieces(layout) if scatter else (),
            self._kept.pop(layout.indices[0], None),
        )
        if flat and flat.layout is layout and flat.pieces is pieces and flat.array.dtype == dtype:
            if packing.in_place and grads and flat.holds(grads):
                self._kept[layout.indices[0]] = flat  # which leaves nothing to unpack
                return flat
            flat = flat if flat.is_staging or flat.is_free() else None
        else:
            flat = None  # its memory may then serve the new one
        if flat is None:
            flat = Flat(layout, allocate(layout.whole.size, dtype, gpu), gpu, pieces)
            is_on_host = all(self._params[index].is_cpu for index in layout.indices)
            flat.is_staging = self.scatter is not None or not is_on_host
        if grads and not ((packing.in_place and self._all_are_usual) or _are_usual(grads)):
            zero = flat.memory.new_zeros(())
            for at, (index, grad) in enumerate(zip(layout.indices, grads, strict=True)):
                if grad is not None:
                    require_readable(grad, layout.specs[at])
                grads[at] = (
                    zero.expand(self._params[index].shape) if grad is None else grad.to_dense()
                )
        if grads:
            flat.pack(grads)
        return self._in_use.setdefault(layout.indices[0], flat)

    def install(self, outcome: Outcome) -> None:
        verdict, transfer, written = outcome.verdict, outcome.transfer, set[int]()
        assert transfer is not None
        if transfer.plan is not self._plan:
            self._plan, self._kept = transfer.plan, {}
        for layout, *_ in outcome.flats:
            if flat := self._in_use.pop(layout.indices[0], None):
                self._kept[layout.indices[0]] = flat
                if not verdict.scatters:
                    self._unpack(flat, outcome, written)
        if verdict.scatters and self.scatter:
            self.scatter.install(outcome)
        for index, result in outcome.gathered.items():
            param = self._params[index]
            # Copies, since autograd resizes a sparse gradient, which NumPy's memory forbids.
            indices, values = (to_tensor(array).to(param.device, copy=True) for array in result)
            param.grad = torch.sparse_coo_tensor(
                indices.T, values, param.shape, check_invariants=False
            )

    def _unpack(self, flat: Flat, outcome: Outcome, written: set[int]) -> None:
        """`written` has the addresses of the gradients that hold a result, and gains these."""
        layout, verdict = flat.layout, outcome.verdict
        params = list(map(self._params.__getitem__, layout.indices))
        if not layout.mask & ~verdict.used and not verdict.sparse_dims:
            # That saves a copy. A GPU copies quickly, and has no memory to spare.
            if self.may_replace and not flat.is_staging:
                set_grads(params, flat.views)
                return
            grads = self._grads(layout)
            if _can_take(grads, flat.views, written):
                with torch.inference_mode():
                    copy_all(grads, flat.views)
                return
        for index, param, spec, result in zip(
            *(layout[0], params, layout[1], flat.views), strict=True
        ):
            grad = param.grad
            if not verdict.used >> index & 1:
                continue
            if (
                grad is None
                or grad.is_sparse
                or _repeats_elements(grad)
                or grad.data_ptr() in written
            ):
                dense = result.to(param.device, getattr(torch, spec.dtype), copy=True)
                dims = verdict.sparse_dims.get(index)
                param.grad = dense if dims is None else dense.to_sparse(dims)
            else:
                written.add(grad.data_ptr())
                with torch.inference_mode():
                    grad.data.copy_(result)  # which leaves the version that a graph has saved


def _is_alone(grads: Sequence[Tensor], layout: FlatLayout) -> bool:
    """Whether the one gradient can be reduced where it lies, and nothing else would change."""
    (grad,) = grads
    return (
        _are_usual(grads)
        and grad.is_cpu
        and lies_as(grad, layout.specs[0])
        and compat.tensors_on_memory(grad) == 1
        and compat.holders(grad) == 2  # its Python object and one parameter
    )


def _can_take(grads: Sequence[Tensor], results: Sequence[Tensor], written: set[int]) -> bool:
    """Whether one launch can write them: each is dense, and has its memory to itself."""
    if not _are_usual(grads) or any(map(_requires_grad, grads)) or any(map(Tensor.is_conj, grads)):
        return False
    places = set(map(Tensor.data_ptr, grads))
    is_dense = all(map(Tensor.is_contiguous, grads)) or all(
        map(eq, map(Tensor.stride, grads), map(Tensor.stride, results))
    )
    if is_dense and len(places) == len(grads) and written.isdisjoint(places):
        written |= places
        return True
    return False


def _repeats_elements(tensor: Tensor) -> bool:
    """Whether several of its elements lie in one place, as after `expand` or `unfold`."""
    reach = 1
    for stride, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if count > 1 and stride < reach:
            return True
        reach += stride * (count - 1)
    return False
