"""Code that runs inside or around the backward pass, and the check that replicas stay equal."""

import io
import pkgutil
import threading
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import hvdp.torch as hvd
from hvdp.gradients.round import Round
from hvdp.torch.distributed.padding import watch_fabric
from hvdp.torch.grads import sync
from hvdp.torch.grads.autograd import notify_at_end
from hvdp.torch.grads.parameters import Parameters
from tests.harness import on_ranks
from tests.torch.loops import World, check, mlp, sgd, with_buckets

pytestmark = [pytest.mark.xdist_group("torch"), pytest.mark.filterwarnings("ignore:Using backward")]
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
def test_a_hook_whose_result_differs_between_ranks_is_an_error_that_names_the_remedy(op):
    def loop(world):
        model, factor = mlp(), world.ranks[0] + 1 if world.distributed else 1
        optimizer = world.wrap(sgd(model), model, op=op)

        def weigh(param):
            param.grad.mul_(factor)

        if world.distributed:
            hook = model[2].bias.register_post_accumulate_grad_hook(weigh)
            with pytest.raises(hvd.HorovodInternalError, match=r"'2.bias'.*register_hook\(\)"):
                world.loss(model, 0).backward()
            hook.remove()
        for param in model.parameters():
            param.register_hook(lambda grad: grad * factor)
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
        with pytest.raises(hvd.HorovodInternalError, match=r"'4\.bias'.*updated inside backward"):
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

        watch_fabric()  # whose hook, from init_process_group(), sees the compiler's own modules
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
        sum(params).sum().mul(0).backward()  # from which the ranks learn their buckets
        optimizer.step()
        optimizer.zero_grad()
        follow, errors, (hook,) = Parameters.follow, [], params[2]._backward_hooks.values()

        def arrive():
            try:
                hook(None)
                params[2].grad = torch.full((100,), 2.0 * hvd.rank())
            except Exception as error:
                errors.append(error)

        second = threading.Thread(target=arrive)

        def slowly(parameters):
            if second.ident is None:
                second.start()
                time.sleep(0.1)
            return follow(parameters)

        hidden = params[0] * 1
        hidden.register_hook(lambda _: second.join())
        is_main = lambda: threading.current_thread() is not second  # noqa: E731
        with (
            mock.patch.object(Parameters, "follow", slowly),
            mock.patch.object(
                sync, "notify_at_end", lambda each: is_main() and notify_at_end(each)
            ),
        ):
            (hidden + params[3] * 1).sum().backward()
        optimizer.step()
        return errors, [param[0].item() for param in params]

    assert on_ranks(2, with_buckets, 200, run, init=False) == [([], [-1, 0, -1, -1])] * 2


def test_buckets_leave_during_a_compiled_backward_pass():
    def loop(world):
        model, events, release = mlp(), [], Round.release
        optimizer = world.wrap(sgd(model), model)
        backend = hvd.compile_backend("aot_eager")
        forward = torch.compile(model, backend=backend) if world.distributed else model

        def noted(opened, *arguments, **named):
            events.append("bucket")
            release(opened, *arguments, **named)

        for step in range(3):
            events.clear()
            optimizer.zero_grad()
            x, y = world.batch(step)
            x.requires_grad_().register_hook(lambda _: events.append("first layer"))
            with mock.patch.object(Round, "release", noted):
                (forward(x) - y).square().mean().backward()
            optimizer.step()
        assert not world.distributed or events.index("first layer") >= 2
        torch.compiler.reset()
        return model

    check(loop)
