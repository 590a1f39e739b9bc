"""The collectives that a codec may call. Each call is one message, whatever it holds."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hvdp.compression.arrays import HostOps, Tensor
from hvdp.transport.base import Transport, split
from hvdp.transport.reduction import Reduction, cast

Message = Sequence[Tensor]


def _padded(tensor: Tensor) -> int:
    """Bytes, rounded up so that the next tensor is aligned."""
    return int(-(-tensor.nbytes // 8) * 8)


def _length(message: Message) -> int:
    return sum(map(_padded, message))


class Group:
    """The ranks that share a bucket. All of them must make the same calls in the same order.

    Results have memory of their own, and can be kept or changed.
    """

    def __init__(self, transport: Transport, ops: HostOps, piggybacked: Message = ()) -> None:
        """The `piggybacked` tensors are averaged along with the codec's first `average`."""
        self.rank, self.size = transport.rank, transport.size
        self.ops = ops
        """Operations on tensors that work on the host and on a GPU alike."""
        self._transport = transport
        self._piggybacked = piggybacked
        self._piggybacked_means: list[Tensor] = []

    def average(self, tensors: Message) -> list[Tensor]:
        """The float32 mean over the ranks of each tensor. Shapes are equal on all ranks."""
        everything = [*tensors, *self._piggybacked]
        sizes = [math.prod(tensor.shape) for tensor in everything]
        pack = self.ops.empty([sum(sizes)])
        means = [
            part.reshape(tensor.shape)
            for part, tensor in zip(split(pack, sizes), everything, strict=True)
        ]
        for tensor, mean in zip(everything, means, strict=True):
            cast(tensor, mean)
        array = self.ops.array(pack)
        self._transport.allreduce([array], [array], Reduction(divisor=self.size))
        self._piggybacked_means += means[len(tensors) :]
        self._piggybacked = ()
        return means[: len(tensors)]

    def allgather(
        self, tensors: Message, like: Sequence[Message] | None = None
    ) -> list[list[Tensor]]:
        """Every rank's `tensors`, in rank order.

        Shapes and dtypes are equal on all ranks, or else rank i sends tensors like `like[i]`.
        """
        like = like or [tensors] * self.size
        counts = [_length(message) for message in like]
        out = self.ops.empty([sum(counts)], "uint8")
        self._transport.allgather(self._pack([tensors]), self.ops.array(out), counts)
        return self._unpack(out, like)

    def alltoall(self, messages: Sequence[Message]) -> list[list[Tensor]]:
        """Send `messages[j]` to rank j, and return what each rank sent here.

        The shapes and dtypes in `messages[j]` are equal on all ranks.
        """
        counts = [_length(message) for message in messages]
        out = self.ops.empty([counts[self.rank] * self.size], "uint8")
        self._transport.alltoall(self._pack(messages), self.ops.array(out), [counts] * self.size)
        return self._unpack(out, [messages[self.rank]] * self.size)

    def finish(self) -> list[Tensor]:
        """The means of the piggybacked tensors. hvdp calls this once the codec has returned."""
        if self._piggybacked:
            self.average([])
        return self._piggybacked_means

    def _pack(self, messages: Sequence[Message]) -> Tensor:
        tensors = [tensor for message in messages for tensor in message]
        pack = self.ops.empty([_length(tensors)], "uint8")
        pack[...] = 0
        for tensor, place in zip(tensors, *self._unpack(pack, [tensors]), strict=True):
            place[...] = tensor
        return self.ops.array(pack)

    @staticmethod
    def _unpack(pack: Tensor, like: Sequence[Message]) -> list[list[Tensor]]:
        start, messages = 0, []
        for message in like:
            views = []
            for tensor in message:
                data = pack[start : start + tensor.nbytes]
                views.append(data.view(tensor.dtype).reshape(tensor.shape))
                start += _padded(tensor)
            messages.append(views)
        return messages
