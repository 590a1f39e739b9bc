"""Unusual tensors, and state outside the weights, on GPUs."""

import pytest
import torch
from torch import nn

import hvdp.torch as hvd
from tests.gpu.test_torch import place
from tests.torch import loops
from tests.torch.test_checkpoint import Reader
from tests.torch.test_model_state import Buffered
from tests.torch.test_unusual_tensors import ON_ANY_DEVICE, same

pytestmark = pytest.mark.xdist_group("gpu")


@pytest.mark.parametrize("check", ON_ANY_DEVICE, ids=lambda check: check.__name__)
def test_unusual_tensors(gpus, check):
    gpus(3, lambda: check(place()))


def test_a_ranks_own_state_comes_back_on_its_gpu_from_a_checkpoint_and_a_commit(gpus, tmp_path):
    def run():
        reader, model = Reader(), nn.Linear(40, 40).requires_grad_(False).to(place())
        hvd.broadcast_parameters(model, 0)
        reader.position = {"sum": (mine := torch.full((2,), 1.0 + hvd.rank())).to(place())}
        state = hvd.elastic.TorchState(model, reader=reader)
        state.commit_to(tmp_path / "commits")
        hvd.elastic.run(lambda state: state.commit())(state)
        hvd.save(tmp_path / "run.pt", model=model, reader=reader)
        for name in ("", "run.pt", "commits"):
            reader.position = None
            hvd.load(tmp_path / name, model=model, reader=reader) if name else state.restore()
            assert reader.position["sum"].device == place()
            same(reader.position["sum"], mine)

    gpus(3, run)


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


def test_diloco_moves_weights_on_a_gpu_as_on_the_host(gpus):
    def train(where):
        model, world = loops.mlp().to(where), loops.World(2, hvd.rank(), where)
        optimizer = hvd.DiLoCo(loops.sgd(model), sync_every=2, fragments=2, delay=1)
        for step in range(5):
            optimizer.zero_grad()
            world.loss(model, step).backward()
            optimizer.step()
        assert {each.device for each in model.state_dict().values()} == {where}
        optimizer.synchronize()
        return [param.detach().cpu() for param in model.parameters()]

    gpus(3, lambda: torch.testing.assert_close(train(place()), train(torch.device("cpu"))))
