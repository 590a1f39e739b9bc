"""A PyTorch worker with a codec, that makes another optimizer for each phase of its training."""

import horovod.torch as hvd
import torch

from tests.elastic import faults

STEPS = 8


def optimizer_for(step):
    plain = torch.optim.SGD([weight], 1.0 if step < 2 else 0.5)
    return hvd.DistributedOptimizer(plain, [("weight", weight)])


@hvd.elastic.run
def train(state):
    faults.resumed(state.step)
    optimizer = first if state.step < 2 else optimizer_for(state.step)
    while state.step < STEPS:
        faults.reach(state.step)
        faults.pause_if_planned(state.step, state)
        state.model.zero_grad()
        (weight.sum() + (coded * torch.linspace(1, 2, 8)).sum()).backward()
        optimizer.step()
        state.optimizer.step()
        faults.phase("compute")
        state.step += 1
        state.commit()
        if state.step == 2:
            optimizer = optimizer_for(state.step)


hvd.init()
faults.note("started")
model = torch.nn.ParameterList([torch.zeros(1), torch.zeros(8)])
weight, coded = model
first = optimizer_for(0)
codec = hvd.Compression.topk(0.25, min_elements=1)
compressing = hvd.DistributedOptimizer(torch.optim.SGD([coded], 1.0), [("coded", coded)], codec)
train(hvd.elastic.TorchState(model, compressing, step=0))
owed = compressing.state_dict()["hvdp_compression"]["ranks"][0]["coded"]["residual"]
faults.note("done", weight=weight.item(), coded=coded.tolist(), owed=owed.tolist())
