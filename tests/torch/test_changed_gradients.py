"""Gradients that the user sets, replaces, scales or clears, and gradients of unusual kinds."""

import contextlib
import itertools
import multiprocessing
import os

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import hvdp.torch as hvd
from tests.harness import on_ranks
from tests.torch.loops import check

pytestmark = pytest.mark.xdist_group("torch")

SETTINGS = {
    "plain": {},
    "sum": {"op": hvd.Sum},
    "fp16": {"compression": hvd.Compression.fp16},
    "codec": {"compression": hvd.Compression.onebit(min_elements=1)},
    "sharded": {"shard_optimizer": True},
}
every_setting = pytest.mark.parametrize("options", SETTINGS.values(), ids=SETTINGS)
small_and_large = pytest.mark.parametrize("count", [8, 100_000])


def trained(options, count=1, shape=(64, 64)):
    """Weights that have had some steps, so that the first check of the replicas is past."""
    weights = [nn.Parameter(torch.zeros(shape)) for _ in range(count)]
    names = [(f"w{at}", weight) for at, weight in enumerate(weights)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, 1.0), names, **options)
    for _ in range(3):
        backward(weights, optimizer)
        optimizer.step()
    return weights, optimizer


def backward(weights, optimizer):
    optimizer.zero_grad()
    sum((weight * 1).sum() for weight in weights).backward()


WAYS = {
    "assign": lambda weight, values: setattr(weight, "grad", values),
    "copy": lambda weight, values: weight.grad.copy_(values),
    "copy to data": lambda weight, values: weight.grad.data.copy_(values),
    "assign data": lambda weight, values: setattr(weight.grad, "data", values),
}


@every_setting
@pytest.mark.parametrize("after_backward", [False, True])
def test_a_ranks_own_values_are_reduced_however_they_are_put_there(options, after_backward):
    def run():
        summing = options.get("op") == hvd.Sum
        for way, put in WAYS.items():
            (weight,), optimizer = trained(options)
            before = weight[0, 0].item()
            if after_backward:
                backward([weight], optimizer)
            own = torch.full_like(weight, 4.0 + hvd.rank())
            own[1:] = 8 - hvd.rank()
            put(weight, own)
            if summing and after_backward:
                with pytest.raises(hvd.HorovodInternalError, match=r"'w0'.*op=Sum.*cannot tell"):
                    optimizer.step()
                assert weight[0, 0] == before
                continue
            optimizer.step()
            hvd.check_replicas([weight])
            if "onebit" not in repr(options).lower():
                assert before - weight[0, 0] == (15 if summing else 5), way

    on_ranks(3, run)


@every_setting
@pytest.mark.parametrize("deed", ["add", "clear", "replace", "zero_grad"])
def test_a_change_on_one_rank_is_an_error_on_all_that_names_it(options, deed):
    def run():
        weights, optimizer = trained(options, 2)
        backward(weights, optimizer)
        before = weights[1].clone()
        if hvd.rank() == 1:
            {
                "add": lambda: weights[1].grad.add_(torch.rand(64, 64)),
                "clear": lambda: setattr(weights[1], "grad", None),
                "replace": lambda: setattr(weights[1], "grad", weights[1].grad * 2),
                "zero_grad": optimizer.zero_grad,
            }[deed]()
        verb = "changed" if deed in ("add", "replace") else "cleared"
        with pytest.raises(hvd.StepAbortedError, match=f"rank 1 alone {verb}"):
            optimizer.step()
        assert weights[1].equal(before)
        backward(weights, optimizer)
        optimizer.step()
        hvd.check_replicas(weights)

    on_ranks(3, run)


@small_and_large
def test_one_rank_may_find_the_norm_by_clipping_to_infinity(count):
    def run():
        weights, optimizer = trained({}, 2, (count,))
        backward(weights, optimizer)
        if hvd.rank() == 1:
            nn.utils.clip_grad_norm_(weights, torch.inf)
        optimizer.step()
        return weights[1].unique().tolist()

    assert on_ranks(3, run) == [[-4]] * 3


@small_and_large
@pytest.mark.parametrize("factors", [(2, 3, 2), (0.5, 0.5, 0.503)], ids=str)
def test_factors_that_differ_between_ranks_are_an_error_before_the_step(factors, count):
    def run():
        for way in ("copy", "copy to data", "assign"):
            weights, optimizer = trained({}, 2, (count,))
            optimizer.zero_grad()
            sum((weight * torch.rand(count)).sum() for weight in weights).backward()
            WAYS[way](weights[1], weights[1].grad * factors[hvd.rank()])
            with pytest.raises(hvd.HorovodInternalError, match=r"'w1' by different factors"):
                optimizer.step()
            assert weights[1].unique().tolist() == [-3]

    on_ranks(3, run)


@pytest.mark.parametrize("how", ["own term in place", "same values anew"])
def test_under_sum_a_doubtful_gradient_from_the_last_step_is_refused(how):
    def run():
        (weight,), _ = trained({"op": hvd.Sum})
        if how == "own term in place":
            weight.grad.fill_(hvd.rank() + 1)
        else:
            weight.grad = weight.grad * 0.5
        with pytest.raises(hvd.HorovodInternalError, match=r"'w0'.*op=Sum.*zero_grad"):
            weight.sum().backward()

    on_ranks(3, run)


def test_under_sum_equal_terms_are_not_taken_for_a_gradient_from_the_last_step():
    def run():
        (weight,), optimizer = trained({"op": hvd.Sum, "backward_passes_per_step": 2})
        weight.grad = None
        for _ in range(2):
            weight.sum().backward()
        optimizer.step()
        return weight.unique().tolist()

    assert on_ranks(3, run) == [[-15]] * 3


EARLY_CHANGES = {
    "norm": lambda weights: nn.utils.clip_grad_norm_(weights, 1),
    "through data": lambda weights: weights[0].grad.data.clamp_(-0.5, 0.5),
    "replaced": lambda weights: setattr(weights[0], "grad", weights[0].grad / 2),
}


@pytest.mark.parametrize(
    ("when", "change"),
    [
        *itertools.product(["short window", "between passes", "after no_sync"], EARLY_CHANGES),
        ("by hand", "norm"),
    ],
)
def test_changing_gradients_before_their_reduction_is_an_error(when, change):
    def run():
        passes = 2 if when in ("short window", "between passes") else 1
        weights, optimizer = trained({"backward_passes_per_step": passes})
        if when == "by hand":
            (weights[0].grad,) = torch.autograd.grad(weights[0].square().sum(), weights)
        else:
            with optimizer.no_sync() if when == "after no_sync" else contextlib.nullcontext():
                backward(weights, optimizer)
        if hvd.rank() == 1:
            EARLY_CHANGES[change](weights)
        with pytest.raises(hvd.HorovodInternalError, match=r"rank 1.*'w0'.*before its reduction"):
            weights[0].sum().backward() if when == "between passes" else optimizer.step()
        assert weights[0].unique().tolist() == [-3]

    on_ranks(3, run)


def test_under_no_sync_a_rank_may_change_its_own_gradients():
    def run():
        weights, optimizer = trained({})
        with optimizer.no_sync():
            backward(weights, optimizer)
            weights[0].grad.mul_(hvd.rank() + 1)
        optimizer.step()
        return weights[0].unique().tolist()

    assert on_ranks(3, run) == [[-5]] * 3


ODD_GRADIENTS = {
    "expanded": lambda values: values[:1].expand(len(values)),
    "strided": lambda values: values.repeat_interleave(2)[::2],
    "inside another": lambda values: torch.cat([values, values])[3 : 3 + len(values)],
    "negated lazily": lambda values: torch.complex(values, -values).conj().imag,
    "sparse": lambda values: values.to_sparse(),
    "from inference mode": torch.inference_mode()(torch.clone),
}


@small_and_large
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])
def test_unusual_gradients_on_one_rank_or_all(op, count):
    def run():
        for name, odd in ODD_GRADIENTS.items():
            for ranks in ([1], range(3)):
                weight = nn.Parameter(torch.zeros(count))
                optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0), op=op)
                values = torch.full((count,), hvd.rank() + 1.0)
                weight.grad = odd(values) if hvd.rank() in ranks else values
                optimizer.step()
                assert weight.unique().tolist() == [-6 if op == hvd.Sum else -2], name

    on_ranks(3, run)


@small_and_large
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("by_hand", [False, True])
def test_two_gradients_on_one_memory_on_one_rank(by_hand, groups, count):
    def loop(world):
        first, second = (nn.Parameter(torch.zeros(count).double()) for _ in range(2))
        optimizer = world.wrap(torch.optim.SGD([first, second], 1.0), groups=groups)

        def loss_of(rank):
            if rank == 1:
                total = first.view(1, -1) + second.view(1, -1)
                return (total * torch.full_like(total, 5)).sum()
            return (first * rank + second * 7).sum()

        if by_hand and world.ranks == [1]:
            first.grad = second.grad = torch.full_like(first, 5)
        else:
            world.mean(loss_of).backward()
        optimizer.step()
        return first, second

    check(loop, 3)


@small_and_large
@pytest.mark.parametrize("kind", ["wrapper", "freed"])
def test_a_gradient_without_memory_is_refused_and_the_job_goes_on(kind, count):
    def run():
        weights, optimizer = trained({}, 2, (count,))
        if hvd.rank() == 1:
            if kind == "wrapper":
                weights[1].grad = TwoTensor(torch.ones(count), torch.ones(count))
            else:
                weights[1].grad = torch.ones(count + 2000)[2000:]
                weights[1].grad.untyped_storage().resize_(0)
            with pytest.raises(ValueError, match=r"gradient of 'w1'.*no memory of its own"):
                optimizer.step()
        backward(weights, optimizer)
        optimizer.step()
        return weights[1].unique().tolist()

    assert on_ranks(3, run) == [[-4]] * 3


def test_a_sparse_parameter():
    def loop(world):
        weight = nn.Parameter(torch.eye(6).double()[:2].to_sparse())
        optimizer = world.wrap(torch.optim.SGD([weight], 0.1))
        for step in range(3):
            optimizer.zero_grad()
            x, y = world.batch(step)
            (torch.sparse.mm(weight, x.T).T - y).square().mean().backward()
            optimizer.step()
        return weight.to_dense()

    check(loop)


def test_a_forked_child_may_compute_gradients_but_not_step():
    def run():
        weights, optimizer = trained({})
        handle = hvd.allreduce_async(torch.ones(1), name="late") if hvd.rank() == 0 else None

        def child():
            refusals = 0
            backward(weights, optimizer)
            for call in (optimizer.step, optimizer.synchronize, lambda: hvd.synchronize(handle)):
                with contextlib.suppress(AssertionError):
                    with pytest.raises(hvd.HorovodInternalError, match="forked child"):
                        call()
                    refusals += 1
            os._exit(refusals)

        if hvd.rank() == 0:
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join(30)
            process.kill()
            assert process.exitcode == 3
        hvd.barrier()
        hvd.synchronize(handle or hvd.allreduce_async(torch.ones(1), name="late"))
        backward(weights, optimizer)
        optimizer.step()
        return weights[0].unique().tolist()

    assert on_ranks(2, run) == [[-4]] * 2
