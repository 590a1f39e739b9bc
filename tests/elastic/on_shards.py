"""A PyTorch worker that fits a plane with Adam, whose state it may shard, until it is stopped."""

import os
import time

import torch

import hvdp.torch as hvd
from tests.elastic.on_numpy import BATCH, RECORD

WIDTH, OUTPUTS = 64, 32


def build(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(WIDTH, OUTPUTS, dtype=torch.float64)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)


def step(model, optimizer, scheduler, first, count):
    """The loss is convex, so that rounding errors do not grow over a long run."""
    samples = torch.arange(first, first + count, dtype=torch.float64)
    waves = torch.sin(torch.outer(samples + 1, torch.arange(1.0, WIDTH + OUTPUTS + 1).double()))
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(waves[:, :WIDTH]), waves[:, WIDTH:]).backward()
    optimizer.step()
    scheduler.step()


def norm(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).norm().item()


def norms_in_one_process(history):
    """The norm of the weights after each step."""
    parts, used, norms = build(0), 0, []
    for size, _ in RECORD.iter_unpack(history):
        step(*parts, used, BATCH * size)
        used += BATCH * size
        norms.append(norm(parts[0]))
    return norms


@hvd.elastic.run
def train(state):
    faults.resumed(state.step)
    while not faults.may_stop(state.step):
        faults.reach(state.step)
        step(state.model, state.optimizer, state.scheduler, state.used + BATCH * hvd.rank(), BATCH)
        mark = hvd.broadcast_object(int.from_bytes(os.urandom(4), "big"))
        record = RECORD.pack(hvd.size(), mark)
        state.history += record
        state.used += BATCH * hvd.size()
        state.step += 1
        faults.phase("update")  # with shard_gradients, the weights are still on their way
        state.commit()
        faults.note("committed", step=state.step, record=record.hex(), norm=norm(state.model))
        time.sleep(faults.SETTINGS.get("pause", 0))


def main():
    hvd.init()
    faults.note("started", stand_in=int(os.environ["TEST_STAND_IN"]))
    model, optimizer, scheduler = build(hvd.rank())
    model.weight.register_hook(lambda _: faults.phase("backward"))
    hvd.DistributedOptimizer(optimizer, model.named_parameters(), **faults.SETTINGS["options"])
    state = hvd.elastic.TorchState(
        model, optimizer, scheduler=scheduler, history=b"", used=0, step=0
    )
    faults.commit_as_planned(state)
    train(state)
    faults.note("done", step=state.step, norm=norm(model), history=state.history.hex())


if __name__ == "__main__":
    from tests.elastic import faults

    main()
