"""Runs one training loop on N ranks and in one process on the joined batches, and compares."""

import contextlib
import time
from unittest import mock

import torch
from torch import nn

import hvdp.torch as hvd
from hvdp.core import runtime
from hvdp.gradients.transfer import Transfer
from hvdp.torch.sharding.gather import WeightFlat
from tests.harness import on_ranks

ROWS = 4  # in each rank's batch


class World:
    """What a loop may ask. With `ranks` set to all of them, it is the reference process."""

    def __init__(self, size, rank=None, device="cpu"):
        self.size, self.options, self.device = size, {}, torch.device(device)
        # The pretend GPU has no sparse tensors.
        self.sparse_device = self.device if self.device.type == "cuda" else torch.device("cpu")
        self.distributed = rank is not None
        self.ranks = [rank] if self.distributed else list(range(size))

    def shard(self, step, rank, width=6):
        generator = torch.Generator().manual_seed(1000 * step + rank)
        x = torch.randn(ROWS, width, generator=generator, dtype=torch.float64)
        return x.to(self.device), x[:, :2].sin().to(self.device)

    def batch(self, step, width=6):
        shards = [self.shard(step, rank, width) for rank in self.ranks]
        return tuple(torch.cat(parts) for parts in zip(*shards, strict=True))

    def loss(self, model, step):
        x, y = self.batch(step)
        return (model(x) - y).square().mean()

    def mean(self, loss_of_rank):
        """The mean over ranks of losses that differ in form. None counts as 0."""
        losses = [loss for rank in self.ranks if (loss := loss_of_rank(rank)) is not None]
        return sum(losses) / len(self.ranks) if losses else None

    def average(self, value):
        return hvd.allreduce(value.detach()) if self.distributed else value.detach()

    def wrap(self, optimizer, model=None, **options):
        if not self.distributed:
            optimizer.synchronize = lambda: None
            optimizer.skip_synchronize = optimizer.no_sync = contextlib.nullcontext
            return optimizer
        names = model.named_parameters() if model else None
        return hvd.DistributedOptimizer(optimizer, names, **options, **self.options)


def mlp(seed=0, width=6, out=2):
    torch.manual_seed(seed)
    layers = nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, out)
    return nn.Sequential(*layers).double()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def _values(result):
    if isinstance(result, nn.Module):
        return [tensor.detach().to("cpu", copy=True) for tensor in result.state_dict().values()]
    if isinstance(result, list | tuple):
        return [value for part in result for value in _values(part)]
    return [torch.as_tensor(result).detach().cpu()]


def overlap(is_on=True):
    """Have shared memory send buckets beside the backward pass, as a network does."""
    if (transport := runtime.communicator().transport).processor_bound:
        transport.overlaps = is_on


def with_buckets(bucket_bytes, function, *args):
    """Small buckets make even a tiny model's reductions overlap its backward pass."""
    with mock.patch.dict("os.environ", HOROVOD_FUSION_THRESHOLD=str(bucket_bytes)):
        hvd.init()
    overlap(bucket_bytes < 1 << 20)
    return function(*args)


def replicas(loop, size=2, bucket_bytes=200, **options):
    def run():
        return _values(loop(World(size, hvd.rank())))

    results = on_ranks(size, with_buckets, bucket_bytes, run, init=False, timeout=60, **options)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
    return results[0]


def check(loop, size=2, tolerance=1e-10, **options):
    """`loop(world)` returns models, tensors or numbers."""
    expected = _values(loop(World(size)))
    actual = replicas(loop, size, **options)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@contextlib.contextmanager
def late_gathers(seconds=0.005):
    """As on a slow link, each bucket of weights takes a while to arrive."""
    run = WeightFlat.gather

    def slowly(bucket, transport):
        time.sleep(0 if transport.processor_bound else seconds)
        return run(bucket, transport)

    with mock.patch.object(WeightFlat, "gather", slowly):
        yield


@contextlib.contextmanager
def counting_elements():
    """Yields a list of the sizes of the arrays of gradients that this rank all-reduces."""
    counts, send = [], Transfer.send

    def counted(transfer, transport, bucket):
        counts.extend(len(each.source) for each in bucket if not each.counts)
        return send(transfer, transport, bucket)

    with mock.patch.object(Transfer, "send", counted):
        yield counts
