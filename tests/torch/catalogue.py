"""Things that people do in a training loop."""

import contextlib
import time

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import hvdp.torch as hvd
from tests.torch.loops import mlp, sgd

STEPS = range(4)
LOOPS = []


def loop(function):
    """A loop that takes the world and `op`; under Sum it must divide its loss by `world.size`."""
    LOOPS.append(function)
    return function


def share_of(world, op):
    return 1 / world.size if op == hvd.Sum and world.distributed else 1


def start(world, op, model=None, make=sgd, **options):
    model = (model or mlp()).to(world.device)
    optimizer = world.wrap(make(model), model, op=op, **options)
    return model, optimizer, share_of(world, op)


@loop
def plain(world, op):
    model, optimizer, share = start(world, op, make=lambda m: torch.optim.AdamW(m.parameters()))
    for step in STEPS:
        optimizer.zero_grad()
        (world.loss(model, step) * share).backward()
        optimizer.step()
    return model


@loop
def every_way_of_clearing(world, op):
    model, optimizer, share = start(world, op)
    for step in range(8):
        (world.loss(model, step) * share).backward()
        optimizer.step()
        (model if step % 2 else optimizer).zero_grad(set_to_none=step % 4 < 2)
    return model


@loop
def never_clearing_and_stepping_twice(world, op):
    model, optimizer, share = start(world, op)
    for step in STEPS:
        (world.loss(model, step) * share).backward()
        optimizer.step()
        optimizer.step()
    return model


@loop
def clipping_with_and_without_the_recipe(world, op):
    model, optimizer, share = start(world, op)
    norms = []
    for step in range(6):
        optimizer.zero_grad()
        (world.loss(model, step) * share).backward()
        for _ in range(step % 3):
            optimizer.synchronize()
        norms.append(clip_grad_norm_(model.parameters(), 0.05))
        with optimizer.skip_synchronize() if step % 3 == 1 else contextlib.nullcontext():
            optimizer.step()
    return model, norms


@loop
def gradients_replaced_after_backward(world, op):
    model, optimizer, share = start(world, op)
    for step in STEPS:
        optimizer.zero_grad()
        (world.loss(model, step) * share).backward()
        for param in model.parameters():
            param.grad = param.grad.clamp(-0.02, 0.02)
        model[0].bias.grad = None
        optimizer.step()
    return model


@loop
def accumulation_with_a_short_last_window(world, op):
    model, optimizer, share = start(world, op, backward_passes_per_step=4)
    for step in range(10):
        (world.loss(model, step) * share / 4).backward()
        if step == 9:
            optimizer.synchronize()
        if step in (3, 7, 9):
            clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()
    return model


@loop
def accumulation_that_was_not_declared(world, op):
    model, optimizer, share = start(world, op)
    for step in range(9):
        with optimizer.no_sync() if step % 3 == 1 else contextlib.nullcontext():
            (world.loss(model, step) * share).backward()
        if step % 3 == 2:
            clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            model.zero_grad()
    return model


@loop
def gradients_set_by_hand(world, op):
    model, optimizer, share = start(world, op)
    params = list(model.parameters())
    for step in range(6):
        grads = torch.autograd.grad(world.loss(model, step) * share, params)
        for param, grad in zip(params, grads, strict=True):
            if step % 2:
                param.grad.copy_(grad)
            else:
                param.grad = grad
        optimizer.step()
    return model


@loop
def some_gradients_by_hand_and_some_by_backward(world, op):
    model, optimizer, share = start(world, op)
    for step in STEPS:
        optimizer.zero_grad()
        loss = world.loss(model, step) * share
        (grad,) = torch.autograd.grad(loss, model[0].weight, retain_graph=True)
        loss.backward(inputs=list(model[2:].parameters()))
        model[0].weight.grad = grad
        optimizer.step()
    return model


@loop
def gan(world, op):
    generator, g_optimizer, share = start(world, op, mlp(1, out=6))
    critic, c_optimizer, _ = start(world, op, mlp(2, out=1))
    softplus = nn.functional.softplus
    for step in STEPS:
        real, noise = world.batch(step)[0], world.batch(100 + step)[0]
        critic.zero_grad()
        (softplus(-critic(real)).mean() * share).backward()
        fake = generator(noise)
        (softplus(critic(fake.detach())).mean() * share).backward()
        c_optimizer.step()
        generator.zero_grad()
        (softplus(-critic(fake)).mean() * share).backward()
        g_optimizer.step()
    return generator, critic


@loop
def gradient_penalty_with_a_critic_frozen_in_turns(world, op):
    generator, g_optimizer, share = start(world, op, mlp(1, out=6))
    critic, c_optimizer, _ = start(world, op, mlp(2, out=1).requires_grad_(False))
    for step in STEPS:
        x = world.batch(step)[0].requires_grad_()
        critic.requires_grad_(True)
        c_optimizer.zero_grad()
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        ((slope.norm(dim=1) - 1).square().mean() * share).backward()
        clip_grad_norm_(critic.parameters(), 0.05)
        c_optimizer.step()
        critic.requires_grad_(False)
        g_optimizer.zero_grad()
        (critic(generator(x)).mean() * share).backward()
        g_optimizer.step()
    return generator, critic


def heads(count):
    torch.manual_seed(0)
    return nn.ModuleList([mlp(0, out=6), *(nn.Linear(6, 2).double() for _ in range(count))])


def head_loss(world, model, step, rank, head):
    x, y = world.shard(step, rank)
    return (model[head](model[0](x)) - y).square().mean()


@loop
def a_head_for_each_rank_and_one_for_nobody(world, op):
    model, optimizer, share = start(world, op, heads(world.size + 2))
    for step in STEPS:
        optimizer.zero_grad()
        loss = world.mean(lambda r: head_loss(world, model, step, r, 1 + r + step % 2))  # noqa: B023
        (loss * share).backward()
        clip_grad_norm_(model.parameters(), 0.05)
        assert model[-1 if step % 2 == 0 else 1].weight.grad is None
        optimizer.step()
    return model


@loop
def a_rank_with_no_backward_pass(world, op):
    model, optimizer, share = start(world, op, heads(2))
    totals, nothing = [], torch.zeros((), dtype=torch.float64, device=world.device)
    for step in range(6):
        optimizer.zero_grad()
        idle = step % world.size
        loss = world.mean(lambda r: None if r == idle else head_loss(world, model, step, r, 1))  # noqa: B023
        if loss is not None:
            (loss * share).backward()
        if step % 3 == 1:
            optimizer.synchronize()
            clip_grad_norm_(model.parameters(), 0.05)
        if step % 3:
            totals.append(world.average(nothing if loss is None else loss))
        optimizer.step()
    return model, totals


@loop
def ranks_that_use_different_optimizers(world, op):
    models = [mlp(seed) for seed in range(2)]
    optimizers = [start(world, op, model)[1] for model in models]
    share = share_of(world, op)
    for step in STEPS:

        def loss_of(rank, step=step):
            x, y = world.shard(step, rank)
            return (models[(rank + step) % 2](x) - y).square().mean()

        (world.mean(loss_of) * share).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return models


@loop
def ranks_that_split_their_backward_passes_differently(world, op):
    model, optimizer, share = start(world, op, nn.ModuleList([mlp(0), mlp(1)]))
    for step in STEPS:
        optimizer.zero_grad()
        losses = [world.loss(part, step) * share for part in model]
        for loss in losses if world.ranks == [0] else [sum(losses)]:
            loss.backward()
        optimizer.step()
    return model


@loop
def two_optimizers_that_share_an_encoder(world, op):
    model = heads(2)
    optimizers = [start(world, op, nn.ModuleList([model[0], model[n]]))[1] for n in (1, 2)]
    share = share_of(world, op)
    for step in range(6):
        model.zero_grad()
        loss = world.mean(lambda r: head_loss(world, model, step, r, 1 + step % 2))  # noqa: B023
        (loss * share).backward()
        for optimizer in optimizers if step > 3 else [optimizers[step % 2]]:
            optimizer.step()
    return model


@loop
def a_second_optimizer_replaces_the_first(world, op):
    model = mlp()
    for phase in range(2):
        _, optimizer, share = start(world, op, model)
        for step in STEPS:
            optimizer.zero_grad()
            (world.loss(model, 10 * phase + step) * share).backward()
            optimizer.step()
    return model


@loop
def unfreezing_and_adding_groups(world, op):
    model = mlp()
    model[0].requires_grad_(False)
    model[2].requires_grad_(False)
    _, optimizer, share = start(world, op, model, lambda m: sgd(m[2:]))
    if world.distributed:
        hvd.broadcast_optimizer_state(optimizer, 0)
    for step in range(6):
        if step == 2:
            model[2].requires_grad_(True)
        if step == 4:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.3})
        optimizer.zero_grad()
        (world.loss(model, step) * share).backward()
        clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return model


@loop
def a_model_converted_or_materialised_after_wrapping(world, op):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LazyLinear(8, device=world.device), nn.Tanh(), nn.Linear(8, 2))
    _, optimizer, share = start(world, op, model)
    model(torch.zeros(1, 6, device=world.device))
    model.double()
    seeded = torch.Generator().manual_seed(0)  # a GPU has drawn other numbers
    for param in model[0].parameters():
        param.data.copy_(torch.randn(param.shape, generator=seeded) / 3)
    for step in STEPS:
        optimizer.zero_grad()
        (world.loss(model, step) * share).backward()
        clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return model


def checkpointed(world, op, reentrant):
    model, optimizer, share = start(world, op, backward_passes_per_step=2)
    for step in range(6):
        x, y = world.batch(step)
        x = model[0](x)
        for _ in range(3):  # the same weights each time, so their hooks fire more than once
            x = checkpoint(model[1:3], x, use_reentrant=reentrant)
        x = checkpoint(model[3:], x, use_reentrant=reentrant)
        ((x - y).square().mean() * share).backward()
        if step % 2:
            clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()
    return model


@loop
def reentrant_checkpoints(world, op):
    return checkpointed(world, op, True)


@loop
def other_checkpoints(world, op):
    return checkpointed(world, op, False)


@loop
def gradients_that_alias_what_autograd_still_uses(world, op):
    model = nn.ModuleList([mlp(), nn.ParameterList(torch.zeros(2).double() for _ in range(2))])
    _, optimizer, share = start(world, op, model, groups=[[p] for p in model[1]])
    for step in STEPS:
        optimizer.zero_grad()

        def loss_of(rank, step=step):
            x, y = world.shard(step, rank)
            hidden = model[0](x[:1])
            hidden.register_hook(lambda _: time.sleep(0.1))
            return (hidden + model[1][0].view(1, 2) + model[1][1].view(1, 2) - y[:1]).square().sum()

        (world.mean(loss_of) * share).backward()
        optimizer.step()
    return model


@loop
def a_backward_pass_that_raises_and_is_retried(world, op):
    model, optimizer, share = start(world, op)

    def out_of_memory(_):
        raise MemoryError

    for step in STEPS:
        hidden = model[0](world.batch(50 + step)[0])
        hidden.register_hook(out_of_memory)
        with pytest.raises(MemoryError):
            model[1:](hidden).sum().backward()
        (model if step == 2 else optimizer).zero_grad(set_to_none=step % 2 == 0)
        (world.loss(model, step) * share).backward()
        clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop
def a_backward_pass_on_one_rank_under_no_sync(world, op):
    model, optimizer, share = start(world, op)
    for step in STEPS:
        if 0 in world.ranks:
            with optimizer.no_sync():
                model(world.batch(99)[0]).sum().backward()
        model.zero_grad()
        (world.loss(model, step) * share).backward()
        optimizer.step()
    return model


@loop
def line_search_with_a_closure(world, op):
    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    model, optimizer, share = start(world, op, make=lbfgs)

    def closure():
        optimizer.zero_grad()
        loss = world.loss(model, 0) * share
        loss.backward()
        return loss

    return [optimizer.step(closure) for _ in range(2)], model


@loop
def sharpness_aware_steps(world, op):
    model, optimizer, share = start(world, op)
    for step in STEPS:
        (world.loss(model, step) * share).backward()
        climbs = [0.1 * param.grad for param in model.parameters()]
        torch._foreach_add_([param.data for param in model.parameters()], climbs)
        model.zero_grad()
        (world.loss(model, step) * share).backward()
        torch._foreach_sub_([param.data for param in model.parameters()], climbs)
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop
def kept_gradients_are_not_overwritten(world, op):
    model, optimizer, share = start(world, op)
    kept = []
    for step in STEPS:
        optimizer.zero_grad()
        (world.loss(model, step) * share).backward()
        kept += [param.grad for param in model.parameters()]
        optimizer.step()
    return kept


def embeddings(world, op, **options):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Embedding(9, 6, sparse=True).double(), mlp()])
    model[0].to(world.sparse_device)
    model[1].to(world.device)
    optimizer = world.wrap(torch.optim.SGD(model.parameters(), 0.1), model, op=op, **options)
    share = share_of(world, op)
    for step in range(6):

        def loss_of(rank, step=step):
            x, y = world.shard(step, rank)
            if rank != step % 3:
                x = model[0](torch.tensor([rank, step, 0, 0]).to(world.sparse_device)).to(x.device)
            return (model[1](x) - y).square().mean()

        (world.mean(loss_of) * share).backward()
        assert model[0].weight.grad.is_sparse
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model


@loop
def sparse_gradients(world, op):
    return embeddings(world, op)


@loop
def sparse_gradients_sent_dense(world, op):
    return embeddings(world, op, sparse_as_dense=True)


@loop
def complex_and_transposed_and_empty_parameters(world, op):
    torch.manual_seed(0)
    shapes = {"turned": torch.randn(2, 6).double().T, "scalar": torch.tensor(0.5).double()}
    shapes |= {"phase": torch.randn(2, dtype=torch.complex128), "empty": torch.zeros(0).double()}
    model, optimizer, share = start(world, op, nn.ParameterDict(shapes))
    for step in STEPS:
        x, y = world.batch(step)
        out = (x @ model["turned"] * model["phase"].conj()).abs() * model["scalar"]
        ((out + model["empty"].sum() - y).square().mean() * share).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model
