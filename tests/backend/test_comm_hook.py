"""hvdp's compressors under DDP. The judge is DistributedOptimizer with the same compressor."""

import copy
import io
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import hvdp.torch as hvd
from hvdp.errors import MismatchError
from tests.backend.support import Net, batch, loss_of, on_group, same_weights, sgd, train
from tests.compression.support import CODECS

pytestmark = pytest.mark.xdist_group("torch")

TOPK = CODECS["topk"]


def hooked(compression, net=None, make=sgd, **options):
    model = DDP(net or Net(), bucket_cap_mb=0.02, **options)
    optimizer = make(model.parameters())
    return model, optimizer, hvd.register_comm_hook(model, optimizer, compression)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def every_compressor():
    dense = Net()
    train(dense, sgd(dense.parameters()), range(5), everyone=True)
    casts = (
        hvd.Compression.none,
        hvd.Compression.fp16,
        hvd.Compression.bf16,
        hvd.Compression.int8(),
    )
    for compression, view in zip((*casts, *CODECS.values()), itertools.cycle((False, True))):
        model, optimizer, _ = hooked(compression, gradient_as_bucket_view=view)
        train(model, optimizer, range(5))
        judge = Net()
        wrapped = hvd.DistributedOptimizer(
            sgd(judge.parameters()), judge.named_parameters(), compression
        )
        train(judge, wrapped, range(5))
        same_weights(model, judge, 1e-5)
        is_exact = torch.allclose(judge.layers[1].weight, dense.layers[1].weight, 0, 1e-7)
        assert is_exact == (compression is hvd.Compression.none)


@pytest.mark.parametrize("size", [2, 3])
def test_each_compressor_gives_the_weights_of_a_wrapped_optimizer(size):
    on_group(size, every_compressor)


def plain_sgd(params):
    return torch.optim.SGD(params, 1.0)


class Sums(nn.Module):
    """Its gradients do not depend on its weights, so what is owed can be added up."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.zeros(64, 70)) for _ in range(2))

    def forward(self, values, both):
        return (self.first * values).sum() + ((self.second * values).sum() if both else 0)


def nothing_is_lost():
    """What was applied and what is still owed add up to all the gradients of all the steps."""
    model, optimizer, hook = hooked(TOPK, Sums(), plain_sgd, find_unused_parameters=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)
    totals = {"first": torch.zeros(64, 70), "second": torch.zeros(64, 70)}
    for step, event in enumerate(["", "twice", "overflow", "unused", "dropped", "one rank", ""]):
        optimizer.zero_grad()
        for number in range(1 + (event == "twice")):
            torch.manual_seed(10 * step + number)
            values = torch.randn(hvd.size(), 64, 70)
            users = {"unused": [], "one rank": [1]}.get(event, list(range(hvd.size())))
            mine = values[hvd.rank()] / (event != "overflow" or hvd.rank() != 1)
            scaler.scale(model(mine, hvd.rank() in users)).backward()
            if event not in ("overflow", "dropped"):
                totals["first"] += values.mean(0)
                totals["second"] += values[users].sum(0) / hvd.size()
        if event != "dropped":
            scaler.step(optimizer)
            scaler.update()
    hook.consolidate_state_dict(to=None)
    ranks = optimizer.state_dict()["hvdp_compression"]["ranks"].values()
    for name, param in model.module.named_parameters():
        owed = sum(part[name]["residual"] / part[name]["scale"] for part in ranks) / hvd.size()
        assert owed.abs().mean() > 0.1
        torch.testing.assert_close(owed - param, totals[name], rtol=0, atol=1e-5)


def test_error_feedback_survives_scales_overflows_accumulation_and_unused_parameters():
    on_group(3, nothing_is_lost)


def resuming():
    for codec in CODECS.values():
        model, optimizer, hook = hooked(codec)
        train(model, optimizer, range(3))
        own = reloaded(optimizer.state_dict())
        hook.consolidate_state_dict()
        whole = hvd.broadcast_object(reloaded(optimizer.state_dict()))
        weights = copy.deepcopy(model.module)
        train(model, optimizer, range(3, 6))
        for saved in (own, whole):
            resumed, second, _ = hooked(codec, copy.deepcopy(weights))
            second.load_state_dict(copy.deepcopy(saved))
            train(resumed, second, range(3, 6))
            same_weights(resumed, model, 0)

    # The same format serves a wrapped optimizer, and a newer one is refused.
    wrapped = hvd.DistributedOptimizer(sgd(weights.parameters()), weights.named_parameters(), codec)
    wrapped.load_state_dict(copy.deepcopy(whole))
    train(weights, wrapped, range(3, 6))
    same_weights(weights, model, 1e-5)
    whole["hvdp_compression"]["version"] += 1
    with pytest.raises(ValueError, match="has format"):
        second.load_state_dict(whole)


def test_a_checkpoint_resumes_exactly():
    on_group(3, resuming)


def uneven():
    model, optimizer, _ = hooked(TOPK)
    with model.join():
        train(model, optimizer, range(2 + 2 * hvd.rank()))
    judge = Net()
    # DDP's join() divides by all ranks, while hvdp's average leaves out those that have joined.
    for param in judge.parameters():
        param.register_hook(lambda grad: grad / hvd.size())
    named = judge.named_parameters()
    wrapped = hvd.DistributedOptimizer(sgd(judge.parameters()), named, TOPK, op=hvd.Sum)
    train(judge, wrapped, range(2 + 2 * hvd.rank()))
    hvd.broadcast_parameters(judge.state_dict(), hvd.join())
    same_weights(model, judge, 1e-5)


def test_a_rank_that_has_joined_sends_what_it_owes():
    on_group(2, uneven)


def mistakes():
    net = Net()
    with pytest.raises(ValueError, match="needs a DistributedDataParallel, not a Net"):
        hvd.register_comm_hook(net, sgd(net.parameters()), TOPK)
    with pytest.raises(ValueError, match=r"through gloo.*hvd.init_process_group"):
        hooked(TOPK, process_group=dist.new_group(backend="gloo"))
    with pytest.raises(ValueError, match="plain optimizer"):
        hooked(TOPK, make=lambda params: hvd.DistributedOptimizer(sgd(params)))
    model, _, _ = hooked(hvd.Compression.topk(0.1 + 0.1 * hvd.rank()))
    with pytest.raises(MismatchError, match=r"rank 0 sent TopK.*0\.1.*rank 1 sent TopK.*0\.2"):
        loss_of(model, batch(0)).backward()


def test_mistakes_are_named():
    on_group(2, mistakes)
