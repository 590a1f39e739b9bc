"""Unusual tensors, and state outside the weights, on GPUs."""

import pytest
import torch
from torch import nn

import hvdp.torch as hvd
from tests.gpu.test_torch import place
from tests.torch import loops
from tests.torch.test_model_state import Buffered
from tests.torch.test_unusual_tensors import ON_ANY_DEVICE, same

pytestmark = pytest.mark.xdist_group("gpu")


@pytest.mark.parametrize("check", ON_ANY_DEVICE, ids=lambda check: check.__name__)
def test_unusual_tensors(gpus, check):
    gpus(3, lambda: check(place()))


class Shifted(nn.Module):
    def get_extra_state(self):
        return {"shift": self.shift}

    def set_extra_state(self, state):
        self.shift = state["shift"]


def test_buffers_and_extra_state_arrive_on_this_ranks_gpu(gpus):
    def run():
        rank, table = hvd.rank(), torch.arange(3.0)
        layers = loops.mlp(rank), Buffered(table if rank == 1 else None, False), Shifted()
        model = nn.Sequential(*layers).to(place())
        model[2].shift = (table + rank).to(place())
        hvd.broadcast_parameters(model, 1)
        hvd.check_replicas(model)
        assert model[1].table.device == model[2].shift.device == place()
        same(model[1].table, table)
        same(model[2].shift, table + 1)

    gpus(3, run)
