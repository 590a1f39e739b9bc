"""Code that runs inside or around the backward pass, and the check that replicas stay equal."""

import contextlib
import io
import os
import pkgutil
import threading
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import hvdp.torch as hvd
from hvdp.torch.grads import GradHooks
from tests.harness import on_ranks
from tests.torch.loops import World, check, mlp, sgd, with_buckets

pytestmark = pytest.mark.filterwarnings("ignore:Using backward")
every_op = pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])


def share(world, op):
    return 1 / world.size if op == hvd.Sum and world.distributed else 1


@every_op
@pytest.mark.parametrize("hooks_first", [False, True], ids=["after", "before"])
@pytest.mark.parametrize("by", ["a function", "a wrapped optimizer for each weight"])
def test_updates_in_post_accumulate_hooks(by, hooks_first, op):
    def loop(world):
        model = mlp()
        own = {param: torch.optim.Adam([param], 0.01) for param in model.parameters()}

        def update(param):
            own[param].step()
            own[param].zero_grad()

        for stage in ("hook", "wrap") if hooks_first else ("wrap", "hook"):
            for param in model.parameters() if stage == "hook" else ():
                param.register_post_accumulate_grad_hook(update)
            for each in (
                ([sgd(model)] if by == "a function" else own.values()) if stage == "wrap" else ()
            ):
                world.wrap(each, op=op)
        for step in range(3):
            (world.loss(model, step) * share(world, op)).backward()
        return model

    check(loop, 3)


@every_op
def test_a_hook_whose_result_differs_between_ranks_gets_the_ranks_own_gradient(op):
    def loop(world):
        model = mlp()
        optimizer = world.wrap(sgd(model), model, op=op)

        def weigh(param):
            param.grad.mul_(hvd.rank() + 1)

        for param in model.parameters() if world.distributed else ():
            param.register_post_accumulate_grad_hook(weigh)
        for step in range(3):

            def loss_of(rank, step=step):
                x, y = world.shard(step, rank)
                return (model(x) - y).square().mean() * (1 if world.distributed else rank + 1)

            optimizer.zero_grad()
            (world.mean(loss_of) * share(world, op)).backward()
            clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
        return model

    check(loop, 3)


@pytest.mark.parametrize("where", ["autograd's node", "a hook on one rank"])
def test_updates_from_unreduced_gradients_are_an_error_on_every_rank(where):
    def run():
        world, model = World(3, hvd.rank()), mlp()
        world.wrap(sgd(model), model)
        param = model[4].bias
        node = torch.autograd.graph.get_gradient_edge(param).node

        def update(*_):
            param.data.sub_(param.grad)
            param.grad = None

        if where == "autograd's node":
            node.register_hook(update)
        elif hvd.rank() == 1:
            param.register_post_accumulate_grad_hook(update)
        with pytest.raises(hvd.HorovodInternalError, match=r"updated inside backward.*'4\.bias'"):
            world.loss(model, 0).backward()

    on_ranks(3, run)


def curvature_steps(world, op, by_hand):
    model = mlp()
    params = list(model.parameters())
    optimizer = world.wrap(torch.optim.SGD(params, 0.05), model, op=op)
    for step in range(4):
        optimizer.zero_grad()
        (world.loss(model, step) * share(world, op)).backward(create_graph=True)
        signs = [torch.randint_like(param, 2) * 2 - 1 for param in params]
        products = torch.autograd.grad([param.grad for param in params], params, signs)
        if by_hand and world.distributed:
            products = hvd.grouped_allreduce(products, op=op)
        with torch.no_grad():
            for param, product in zip(params, products, strict=True):
                param.sub_(0.05 * param.grad / (product.abs() + 0.5))
        optimizer.step()
    return model


@pytest.mark.parametrize(
    ("op", "by_hand"), [(hvd.Average, False), (hvd.Average, True), (hvd.Sum, True)]
)
def test_hessian_vector_products_through_grad(op, by_hand):
    check(lambda world: curvature_steps(world, op, by_hand), 3)


def test_under_sum_unreduced_second_derivatives_are_named_as_the_cause():
    def run():
        with pytest.raises(hvd.HorovodInternalError, match=r"diverged.*second derivatives"):
            curvature_steps(World(3, hvd.rank()), hvd.Sum, False)

    on_ranks(3, run)


@pytest.mark.parametrize("autograd", [False, True], ids=["eager autograd", "compiled autograd"])
def test_a_compiled_step(autograd):
    def loop(world):
        model = mlp()
        optimizer = world.wrap(sgd(model), model)

        def step(x, y):
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()

        torch.compiler.reset()
        with pkgutil.resolve_name("torch._dynamo.config").patch(compiled_autograd=autograd):
            step = torch.compile(step, backend="eager") if world.distributed else step
            for number in range(3):
                step(*world.batch(number))
        return model

    check(loop)


@pytest.mark.parametrize("how", ["convert", "load", "swap_tensors"])
def test_parameters_that_are_swapped_after_wrapping(how):
    def loop(world):
        torch.__future__.set_swap_module_params_on_conversion(how != "swap_tensors")
        try:
            model = mlp().float() if how == "convert" else mlp()
            codec = hvd.Compression.topk(1, min_elements=1)
            optimizer = world.wrap(sgd(model), model, compression=codec)
            for step in range(3):
                if how == "convert":
                    model.double()
                elif how == "load":
                    model.load_state_dict(mlp(step).state_dict())
                else:
                    torch.utils.swap_tensors(model[2].weight, mlp(step)[2].weight)
                    optimizer.zero_grad()
                world.loss(model, step).backward()
                clip_grad_norm_(model.parameters(), 0.05)
                optimizer.step()
                model.zero_grad()
            torch.save(model, saved := io.BytesIO())
            assert b"hvdp" not in saved.getvalue()
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        return model

    check(loop, tolerance=1e-6)


def test_gradients_that_arrive_on_two_threads_at_once():
    """As with a model on two devices. The first thread is held up while it sets up the pass."""

    def run():
        params = [nn.Parameter(torch.zeros(100)) for _ in range(4)]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, 1.0))
        prepare, errors = GradHooks.prepare, []

        def arrive():
            try:
                params[2].grad = torch.full((100,), 2.0 * hvd.rank())
                with mock.patch("hvdp.torch.grads.notify_at_end"):
                    (hook,) = params[2]._post_accumulate_grad_hooks.values()
                    hook(params[2])
            except Exception as error:
                errors.append(error)

        second = threading.Thread(target=arrive)

        def slowly(sync):
            if second.ident is None:
                second.start()
                time.sleep(0.1)
            return prepare(sync)

        hidden = params[0] * 1
        hidden.register_hook(lambda _: second.join())
        with mock.patch.object(GradHooks, "prepare", slowly):
            (hidden + params[3] * 1).sum().backward()
        optimizer.step()
        return errors, [param[0].item() for param in params]

    assert on_ranks(2, with_buckets, 200, run, init=False) == [([], [-1, 0, -1, -1])] * 2


def drift(steps, begins_at, allowed="0"):
    """From some step on, rank 1 has another learning rate. Returns the error and the warnings."""
    world, model = World(3, hvd.rank()), mlp()
    optimizer = world.wrap(sgd(model), model)
    with (
        mock.patch.dict(os.environ, HVDP_ALLOW_DIVERGENCE=allowed),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        for step in range(steps):
            if step == begins_at and hvd.rank() == 1:
                optimizer.param_groups[0]["lr"] = 0.3
            optimizer.zero_grad()
            try:
                world.loss(model, step).backward()
            except hvd.HorovodInternalError as error:
                return step, str(error)
            optimizer.step()
    return None, said.getvalue()


@pytest.mark.parametrize(("begins_at", "found_at"), [(0, 2), (5, 8), (130, 256)])
def test_replicas_that_part_are_an_error_that_blames_no_broadcast(begins_at, found_at):
    for step, text in on_ranks(3, drift, 260, begins_at):
        assert step == found_at and "between rank 0 and rank 1" in text
        assert "have diverged" in text and "Broadcast the weights" not in text


def test_divergence_may_be_allowed():
    results = on_ranks(3, drift, 20, 3, "1")
    assert [(step, text.count("have diverged")) for step, text in results] == [
        (None, 1),
        (None, 0),
        (None, 0),
    ]


@pytest.mark.parametrize("kind", ["climbs on its own gradient", "takes local steps"])
def test_replicas_that_part_on_purpose_are_not_blamed(kind):
    def run():
        world, model = World(3, hvd.rank()), mlp()
        params = [param.data for param in model.parameters()]
        optimizer = world.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        with contextlib.redirect_stderr(io.StringIO()) as said:
            for step in range(10):
                before = [param.clone() for param in params]
                optimizer.zero_grad()
                with optimizer.no_sync():
                    world.loss(model, step).backward()
                if kind == "takes local steps":
                    with (
                        optimizer.skip_synchronize() if step % 3 == 2 else contextlib.nullcontext()
                    ):
                        optimizer.step()
                    continue
                torch._foreach_add_(params, [param.grad for param in model.parameters()])
                optimizer.zero_grad()
                world.loss(model, step).backward()
                torch._foreach_copy_(params, before)
                optimizer.step()
        return said.getvalue()

    assert on_ranks(3, run) == [""] * 3
