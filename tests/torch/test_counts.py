"""`add_count` gives the gradient of the mean over all items, however unevenly they are spread."""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import hvdp.torch as hvd
from hvdp.errors import MismatchError
from tests.harness import on_ranks
from tests.torch.generator import out_of_memory
from tests.torch.loops import World, _values, check, mlp, sgd

pytestmark = pytest.mark.xdist_group("torch")

HOSTS = ("-H", "localhost:2,127.0.0.1:1")


def rows(step, rank, at_pass=0):
    """A batch of 0 to 6 rows."""
    seed = 1000 * step + 10 * rank + at_pass
    count = random.Random(seed).choice([0, 1, 2, 3, 6]) + (rank == at_pass == 0)
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return x, x[:, :2].sin()


def summed(model, batch):
    x, y = (part.to(next(model.parameters()).device) for part in batch)
    return (model(x) - y).square().sum()


def judged(world, model, batches):
    """The reference: one pass over the mean of all ranks' batches."""
    x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
    return summed(model, (x, y)) / len(x)


def counted(world, model, optimizer, step, passes=1, context=contextlib.nullcontext):
    if not world.distributed:
        batches = [rows(step, rank, at) for rank in world.ranks for at in range(passes)]
        judged(world, model, batches).backward()
        return
    for at_pass in range(passes):
        batch = rows(step, world.ranks[0], at_pass)
        optimizer.add_count(torch.tensor(len(batch[0])))
        with context() if at_pass < passes - 1 else contextlib.nullcontext():
            summed(model, batch).backward()


def clip(model, optimizer):
    if hasattr(optimizer, "clip_grad_norm_"):
        return optimizer.clip_grad_norm_(0.3)
    return clip_grad_norm_(model.parameters(), 0.3)


def accumulating(how, **options):
    def train(world):
        model, norms = mlp().to(world.device), []
        passes = 3 if how == "declared" else 1
        optimizer = world.wrap(sgd(model), model, backward_passes_per_step=passes, **options)
        context = optimizer.no_sync if how == "no_sync" else contextlib.nullcontext
        for step in range(8):
            counted(world, model, optimizer, step, 1 if how == "none" else 3, context)
            norms.append(clip(model, optimizer))
            if step % 5 != 2:  # a step that is skipped leaves no count behind
                optimizer.step()
            (model if step % 2 else optimizer).zero_grad(set_to_none=step % 4 < 2)
        return model, norms

    return train


@pytest.mark.parametrize("how", ["none", "declared", "no_sync", "undeclared"])
@pytest.mark.parametrize(("size", "flags"), [(1, ()), (2, ()), (4, ()), (3, HOSTS)])
def test_uneven_batches_with_accumulation_and_clipping(size, flags, how):
    if size == 1:  # which needs no other process
        hvd.init()
        try:
            alone, expected = (_values(accumulating(how)(World(1, rank))) for rank in (0, None))
        finally:
            hvd.shutdown()
        torch.testing.assert_close(alone, expected, rtol=1e-10, atol=1e-10)
    else:
        check(accumulating(how), size, flags=flags)


@pytest.mark.parametrize("how", ["none", "undeclared"])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"compression": hvd.Compression.fp16}, 5e-3),
        ({"compression": hvd.Compression.topk(1, min_elements=1)}, 1e-5),
        ({"shard_optimizer": True}, 1e-10),
        ({"gradient_predivide_factor": 4.0}, 1e-10),
    ],
    ids=["fp16", "codec", "sharded", "predivide"],
)
def test_with_other_options(options, tolerance, how):
    check(accumulating(how, **options), 3, tolerance)


def test_sums_are_divided_before_they_are_cast_to_16_bits():
    def run():
        param = nn.Parameter(torch.zeros(3))
        optimizer = torch.optim.SGD([param], 1.0)
        optimizer = hvd.DistributedOptimizer(optimizer, compression=hvd.Compression.fp16)
        optimizer.add_count(100_000)
        (param.sum() * 100_000).backward()
        return param.grad.tolist()

    assert on_ranks(2, run) == [[1.0] * 3] * 2


@pytest.mark.parametrize("clearer", ["model", "optimizer"])
def test_loss_scaling_with_an_overflow_on_one_rank(clearer):
    def train(world):
        model = mlp()
        optimizer, scaler = world.wrap(sgd(model), model), torch.amp.GradScaler("cpu", 256)
        for step in range(5):
            batches = [rows(step, rank) for rank in world.ranks]
            if world.distributed:
                optimizer.add_count(len(batches[0][0]))
            loss = summed(model, *batches) if world.distributed else judged(world, model, batches)
            (model if clearer == "model" else optimizer).zero_grad(set_to_none=False)
            scaler.scale(loss * (torch.inf if step == 2 and 0 in world.ranks else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return model, scaler.get_scale()

    check(train, 3)


@pytest.mark.parametrize("then", ["no pass", "retry", "retry and count", "skip", "join"])
def test_the_odd_thing_on_one_rank(then):
    def train(world):
        model = mlp()
        optimizer = world.wrap(sgd(model), model)
        for step in range(4):
            is_odd = step >= 2 if then == "join" else step == 2
            optimizer.zero_grad()
            if not world.distributed:
                ranks = world.ranks[1:] if is_odd and "retry" not in then else world.ranks
                judged(world, model, [rows(step, rank) for rank in ranks]).backward()
            elif not is_odd or world.ranks != [0]:
                counted(world, model, optimizer, step)
            elif then == "join":
                break
            elif then == "no pass":
                optimizer.add_count(0)
            else:
                x, y = rows(step, 0)
                optimizer.add_count(len(x))
                hidden = model[:2](x)
                hidden.register_hook(out_of_memory)
                with pytest.raises(MemoryError):
                    summed(model[2:], (hidden, y)).backward()
                optimizer.zero_grad()
                if then == "retry and count":
                    optimizer.add_count(len(x))
                if then != "skip":
                    summed(model, (x, y)).backward()
            optimizer.step()
        if world.distributed and then == "join":
            hvd.join()
        return model

    check(train, 3)


@pytest.mark.parametrize("kind", ["two losses", "by hand", "late parts", "hooks", "sparse"])
def test_gradients_that_arrive_in_other_ways(kind):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp()
            self.table = nn.Embedding(2, 2, sparse=kind == "sparse").double()

        def forward(self, x):
            hidden = self.layers[:2](x)
            for _ in range(2):  # each nested pass adds to the same weights
                middle = self.layers[2:4]
                is_nested = kind == "late parts"
                hidden = (
                    checkpoint(middle, hidden, use_reentrant=True) if is_nested else middle(hidden)
                )
            return self.layers[4](hidden) + self.table((x[:, 0] > 0).long())

    def clamp(param):
        param.grad.clamp_(-0.05, 0.05)

    def train(world):
        model = Network()
        optimizer = world.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        params = list(model.parameters())
        for param in params[:3] if kind == "hooks" else ():
            param.register_post_accumulate_grad_hook(clamp)
        for step in range(4):
            optimizer.zero_grad()
            if not world.distributed or kind not in ("two losses", "by hand"):
                counted(world, model, optimizer, step)
            else:
                x, y = rows(step, world.ranks[0])
                optimizer.add_count(len(x))
                errors = (model(x) - y).square()
                if kind == "by hand":
                    grads = torch.autograd.grad(errors.sum(), params)
                    for param, grad in zip(params, grads, strict=True):
                        param.grad = grad
                else:
                    errors[:, 0].sum().backward(retain_graph=True)
                    errors[:, 1].sum().backward()
            optimizer.step()
        return model

    check(train, 3)


def test_a_line_search_sees_the_mean_loss():
    def train(world):
        model = mlp()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        optimizer = world.wrap(optimizer, model)
        batches = [rows(0, rank) for rank in world.ranks]

        def closure():
            optimizer.zero_grad()
            if world.distributed:
                optimizer.add_count(len(batches[0][0]))
            loss = summed(model, *batches) if world.distributed else judged(world, model, batches)
            loss.backward()
            return loss

        return optimizer.step(closure), model

    check(train, 3, tolerance=1e-8)


def test_a_count_that_no_pass_has_used_is_dropped_or_refused():
    def run():
        model = mlp()
        optimizer = hvd.DistributedOptimizer(sgd(model))
        for count in (3, 2):
            optimizer.zero_grad()
            optimizer.add_count(count)
        model.zero_grad()
        with pytest.raises(ValueError, match=r"called twice.*optimizer\.zero_grad"):
            optimizer.add_count(5)
        return optimizer.pending_count

    assert on_ranks(2, run) == [2] * 2


def test_no_items_at_all_give_zeros():
    def run():
        model = mlp()
        optimizer = hvd.DistributedOptimizer(sgd(model))
        optimizer.add_count(0)
        model(torch.empty(0, 6).double()).sum().backward()
        return [param.grad.count_nonzero().item() for param in model.parameters()]

    assert on_ranks(2, run) == [[0] * 6] * 2


def test_mistakes_are_named():
    def run():
        def begin(**options):
            model = mlp()
            return model, hvd.DistributedOptimizer(sgd(model), model.named_parameters(), **options)

        batch = rows(0, 0)
        model, optimizer = begin()
        for count in (-1, float("nan"), torch.ones(2), "3", None):
            with pytest.raises(ValueError, match="one number of 0 or more"):
                optimizer.add_count(count)
        if hvd.rank() != 1:
            optimizer.add_count(2)
        with pytest.raises(MismatchError, match="none from rank 1"):
            summed(model, batch).backward()

        model, optimizer = begin()
        summed(model, batch).backward()
        optimizer.add_count(2)
        with pytest.raises(ValueError, match="before the backward pass"):
            optimizer.step()

        model, optimizer = begin()
        counted(World(3, hvd.rank()), model, optimizer, 0)
        optimizer.step()
        optimizer.add_count(2)
        with pytest.raises(ValueError, match="zero_grad"):
            summed(model, batch).backward()

        with pytest.raises(ValueError, match="op=Average"):
            begin(op=hvd.Sum)[1].add_count(1)
        return True

    assert all(on_ranks(3, run))
