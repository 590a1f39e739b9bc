"""Sends the weights that each rank has updated to all the others."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hvdp.adapter import Communicator, Metadata, Request, StreamOrder, Transport, split
from hvdp.gradients import digest
from hvdp.gradients.buckets import TensorSpec, plan_buckets
from hvdp.gradients.plan import FlatLayout, Plan, lay_out
from hvdp.torch.device import TorchDevice, copy_all, gpu_for
from hvdp.torch.grads.flat import Flat, allocate, array_on, in_memory_order, lies_as
from hvdp.torch.sharding.shares import counts_of, pieces_of
from hvdp.torch.sharding.spread_state import SpreadState
from hvdp.torch.tensors import alias, numpy_dtype, torch_dtype


class WeightFlat:
    """Some weights that travel as one array. All views are made once, for many steps."""

    def __init__(
        self,
        comm: Communicator,
        layout: FlatLayout,
        entries: Sequence[SpreadState],
        staging: Tensor,
        gpu: TorchDevice | None,
    ) -> None:
        self.params = [entry.shares[0].param for entry in entries]
        self.is_on_gpu, self.arrived = layout.is_on_gpu, threading.Event()
        pieces, weights = pieces_of(entries), list(map(alias, self.params))
        self._counts = counts_of(pieces, comm.size)
        self._copies: list[tuple[list[Tensor], list[Tensor]]] = [([], []), ([], [])]
        """The outs and the sources of the copy before the gather, and of the one after it."""
        is_in_order = pieces == sorted(pieces, key=lambda piece: piece.start)
        is_here = weights[0].device == staging.device
        if len(weights) == 1 and is_here and is_in_order and lies_as(weights[0], layout.specs[0]):
            self._array = array_on(in_memory_order(weights[0], layout.specs[0]).view(-1), gpu)
            return
        memory = staging[: layout.whole.nbytes].view(torch_dtype(layout.whole.numpy_dtype))
        flat = Flat(layout, memory, gpu, pieces)
        self._array = flat.array
        for piece, view, part in zip(pieces, flat.views, flat.parts(weights), strict=True):
            is_mine = piece.owner == comm.rank
            outs, sources = self._copies[not is_mine]
            outs.append(view if is_mine else part)
            sources.append(part if is_mine else view)

    def gather(self, transport: Transport) -> int:
        """Returns the bytes."""
        whole, counts, size = self._array, self._counts, transport.size
        with torch.inference_mode():
            copy_all(*self._copies[0])
            # A ring passes its longest part along N - 1 links, and a tree all along log N.
            if self.is_on_gpu or (size - 1) * max(counts) <= math.ceil(math.log2(size)) * len(
                whole
            ):
                transport.allgather(split(whole, counts)[transport.rank], whole, counts)
            else:
                for owner, part in enumerate(split(whole, counts)):
                    transport.broadcast(part, owner)
            copy_all(*self._copies[1])
        self.arrived.set()
        return int(whole.nbytes)


def plan_gather(
    comm: Communicator,
    plan: Plan,
    specs: Mapping[Tensor, TensorSpec],
    entries: Mapping[Tensor, SpreadState],
) -> tuple[list[WeightFlat], int]:
    """The arrays for the weights that have `specs`, in that order, and a digest of their layout.

    They take turns in one buffer, since a copy of them all would cost the memory that is saved.
    """
    params, listed = list(specs), list(specs.values())
    gpu, size = gpu_for(comm.gpu, params), plan.bucket_bytes
    alone_from = size if gpu else comm.transport.pack_below
    # The link is idle between two arrays, so small weights do not wait for their layers' turn.
    small = [index for index, spec in enumerate(listed) if spec.nbytes < alone_from]
    large = [[index] for index, spec in enumerate(listed) if spec.nbytes >= alone_from]
    buckets = sorted(filter(None, plan_buckets(listed, small, size, large)))
    layouts = [each for bucket in buckets for each in lay_out(listed, bucket, alone_from)]
    staging = {}
    for on_gpu in {layout.is_on_gpu for layout in layouts}:
        most = max(each.whole.nbytes for each in layouts if each.is_on_gpu == on_gpu)
        staging[on_gpu] = allocate(most, numpy_dtype(torch.uint8), gpu if on_gpu else None)
    flats = [
        WeightFlat(
            comm,
            layout,
            [entries[params[index]] for index in layout.indices],
            staging[layout.is_on_gpu],
            gpu if layout.is_on_gpu else None,
        )
        for layout in layouts
        if layout.whole.size
    ]
    return flats, digest.of_value([layout.specs for layout in layouts])


class GatherWeights(Request):
    """Gathers its arrays one after another, so that the first layers get the whole link first."""

    kind = "weights"
    fields = ("sharding and the updated weights",)
    has_begun = False

    def __init__(self, comm: Communicator, flats: Sequence[WeightFlat], layout: int) -> None:
        self.signature, self._flats, self.communicator = (self.kind, layout), flats, comm
        self.stream = StreamOrder(comm.gpu.device) if any(f.is_on_gpu for f in flats) else None
        for flat in flats:
            flat.arrived.clear()

    def run(self, transport: Transport, metadata: Metadata) -> None:
        self.has_begun, self.nbytes, host = True, 0, self.comm.transport
        on_host = [flat for flat in self._flats if not flat.is_on_gpu]
        if on_host and host.overlaps:
            senders = self.communicator.senders
            leased = senders.lease(1)
            senders.finish(leased, [leased[0].send(lambda link: self._gather(link, on_host))])
        else:
            self._gather(host, on_host)
        self._gather(transport, [flat for flat in self._flats if flat.is_on_gpu])

    def _gather(self, transport: Transport, flats: Sequence[WeightFlat]) -> None:
        self.nbytes = (self.nbytes or 0) + sum(flat.gather(transport) for flat in flats)
