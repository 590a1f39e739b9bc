"""A worker under streaming DiLoCo, each of whose steps adds its rank's number, from 1."""

from unittest import mock

import horovod.torch as hvd
import torch

from hvdp.elastic import ranks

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
        state.first_rank = hvd.rank() if state.step == 4 else state.first_rank
        with mock.patch.object(ranks, "collect", wraps=ranks.collect) as collect:
            state.commit()
        assert not any("hvdp_diloco" in call.args[0] for call in collect.call_args_list)
        faults.pause_if_planned(state.step, state)
    state.optimizer.synchronize()


if __name__ == "__main__":
    from tests.elastic import faults

    hvd.init()
    model = torch.nn.Linear(2, 1)
    for param in model.parameters():
        torch.nn.init.constant_(param, hvd.rank())
    optimizer = hvd.DiLoCo(torch.optim.SGD(model.parameters(), 1), fragments=2, **SETTINGS)
    state = hvd.elastic.TorchState(policy=model, optimizer=optimizer, step=0, first_rank=None)
    train(state)
    faults.note("kept", rank=state.first_rank)
    faults.note("done", weights=torch.nn.utils.parameters_to_vector(model.parameters()).tolist())
