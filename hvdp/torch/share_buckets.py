"""A sharded optimizer's shares, arranged in the buckets in which they travel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from hvdp.adapter import Array, Communicator
from hvdp.gradients.buckets import plan_buckets
from hvdp.gradients.reducer import GradientReducer
from hvdp.gradients.scatter import GatherBucket, GatherWeights, Piece, ShareLayout
from hvdp.torch.device import gpu_for
from hvdp.torch.device_shares import DeviceGather, DeviceShareLayout
from hvdp.torch.flat_buffer import like_parameter
from hvdp.torch.ledger import lies_as
from hvdp.torch.spread_state import Share, SpreadState
from hvdp.torch.tensors import address, to_tensor

Gathers = dict[GatherBucket, list[Tensor]]
Gradients = dict[Tensor, list[Tensor]]
"""For each parameter that is updated here, the gradient of each of its share's `views`."""


def as_tensor(share: Array | Tensor) -> Tensor:
    return share if isinstance(share, Tensor) else to_tensor(share)


def can_travel(
    reducer: GradientReducer, params: Sequence[Tensor], entries: Iterable[Tensor]
) -> bool:
    """Whether the reducer's `params` are all that is sharded, have no gaps, and lie in one place.

    That is the host, or the GPU through which this rank communicates.
    """
    gpu = gpu_for(reducer.comm.gpu, params) if reducer.comm else None
    where = gpu.where if gpu else torch.device("cpu")
    trainable = [param for param in entries if param.is_floating_point() or param.is_complex()]
    return set(params) == set(trainable) and all(
        param.device == where and lies_as(param, spec)
        for param, spec in zip(params, reducer.specs, strict=True)
    )


class ShareBuckets:
    """It holds for as long as the reducer's buckets, the shares and the weights' memory do."""

    def __init__(
        self,
        reducer: GradientReducer,
        params: Sequence[Tensor],
        entries: Mapping[Tensor, SpreadState],
        mine: Mapping[Tensor, Share],
    ) -> None:
        self.buckets, self._mine = reducer.buckets, mine
        self._params = [[params[index] for index in bucket.indices] for bucket in self.buckets]
        assert reducer.comm is not None
        self.gpu = gpu = gpu_for(reducer.comm.gpu, params)
        self._entries = entries
        self._known: dict[int, tuple[object, Gradients]] = {}
        self._gather: tuple[list[int], DeviceGather] | None = None
        """The last one on the GPU, and the ids of its parameters."""
        self.layouts = [
            DeviceShareLayout(gpu, bucket, pieces) if gpu else ShareLayout(bucket.specs, pieces)
            for bucket, members in zip(self.buckets, self._params, strict=True)
            for pieces in [_pieces(members, entries)]
        ]
        # Weights need no negotiation for each bucket, so smaller ones cost little.
        forward = [index for bucket in self.buckets for index in bucket.indices][::-1]
        self._weights = []
        for indices in () if gpu else plan_buckets(reducer.specs, forward, reducer.end_bytes):
            members = [params[index] for index in indices]
            layout = ShareLayout([reducer.specs[i] for i in indices], _pieces(members, entries))
            located = list(map(address, members)), [param.untyped_storage() for param in members]
            self._weights.append((members, layout, located))

    def scattered(self, masks: Sequence[int]) -> list[Tensor]:
        """The parameters that have a bit in their bucket's mask."""
        pairs = zip(self._params, masks, strict=True)
        return [p for members, mask in pairs for at, p in enumerate(members) if mask >> at & 1]

    def gradients(self, shares: Sequence[Mapping[int, Array | Tensor]]) -> Gradients:
        """`shares` is what a scatter has left for each bucket."""
        gradients: Gradients = {}
        for number, arrays in enumerate(shares):
            if self._known.get(number, (None,))[0] is not arrays:
                self._known[number] = arrays, self._views(number, arrays)
            gradients |= self._known[number][1]
        return gradients

    def _views(self, number: int, arrays: Mapping[int, Array | Tensor]) -> Gradients:
        views = {}
        for at, array in arrays.items():
            param, spec = self._params[number][at], self.buckets[number].specs[at]
            flat, share = as_tensor(array), self._mine[param]
            if share.span is not None:
                views[param] = list(flat.split([len(view) for view in share.views]))
            else:
                views[param] = [like_parameter(flat.view(spec.shape), spec)]
        return views

    def gathers(self, updated: Iterable[Tensor]) -> Gathers:
        """The buckets and the weights that they bring, in the order of the forward pass."""
        ids, gathers = set(map(id, updated)), {}
        for members, layout, located in self._weights:
            if places := [at for at, param in enumerate(members) if id(param) in ids]:
                bucket = GatherBucket(layout, located, sum(1 << at for at in places))
                gathers[bucket] = [members[at] for at in places]
        return gathers

    def gather_on_gpu(self, comm: Communicator, name: str, updated: Sequence[Tensor]) -> None:
        """Returns once the current stream is ordered after the arrival of the weights."""
        assert self.gpu is not None
        ids = list(map(id, updated))
        if self._gather is None or self._gather[0] != ids:
            self._gather = None  # its memory may then serve the new one
            shares = [share for param in updated for share in self._entries[param].shares]
            self._gather = ids, DeviceGather(self.gpu, shares, comm.rank, comm.size)
        request = GatherWeights([self._gather[1]], self.gpu)
        comm.submit(request, f"{name}.new weights", wake=False)
        comm.wait(request)
        assert request.stream is not None
        request.stream.wait()


def _pieces(params: Sequence[Tensor], entries: Mapping[Tensor, SpreadState]) -> list[Piece]:
    spans = (
        (share.owner, at, share.span or slice(0, param.numel()))
        for at, param in enumerate(params)
        for share in entries[param].shares
    )
    return [Piece(owner, at, span.start, span.stop) for owner, at, span in spans]
