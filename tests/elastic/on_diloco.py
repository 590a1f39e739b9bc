"""A worker under streaming DiLoCo, each of whose steps adds its rank's number, from 1."""

import horovod.torch as hvd
import torch

STEPS, SETTINGS = 14, {"sync_every": 4, "delay": 2, "alpha": 0.5}


@hvd.elastic.run
def train(state):
    faults.resumed(state.step)
    while state.step < STEPS:
        faults.reach(state.step)
        faults.phase("compute")
        state.optimizer.zero_grad()
        (-(hvd.rank() + 1) * state.policy(torch.ones(2))).backward()
        state.optimizer.step()
        state.step += 1
        state.commit()
        faults.pause_if_planned(state.step, state)
    state.optimizer.synchronize()


if __name__ == "__main__":
    from tests.elastic import faults

    hvd.init()
    model = torch.nn.Linear(2, 1)
    for param in model.parameters():
        torch.nn.init.constant_(param, hvd.rank())
    optimizer = hvd.DiLoCo(torch.optim.SGD(model.parameters(), 1), fragments=2, **SETTINGS)
    train(hvd.elastic.TorchState(policy=model, optimizer=optimizer, step=0))
    faults.note("done", weights=torch.nn.utils.parameters_to_vector(model.parameters()).tolist())
