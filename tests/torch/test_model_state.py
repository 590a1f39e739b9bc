"""State outside the weights is broadcast, compared and committed."""

import copy
import dataclasses
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DistributedSampler

import hvdp.torch as hvd
from tests.harness import on_ranks

pytestmark = pytest.mark.xdist_group("torch")

X = torch.linspace(-1, 1, 8).view(2, 4)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@dataclasses.dataclass
class Settings:
    scale: float
    words: set
    table: np.ndarray


class Extra(nn.Module):
    """Hands out copies, so writing into its state dict changes nothing."""

    def __init__(self, seed):
        super().__init__()
        self.offsets = [torch.randn(4) for _ in range(seed + 1)]
        self.settings = Settings(seed + 1.0, {"a", "b", str(seed)}, np.arange(seed + 2))

    def get_extra_state(self):
        return copy.deepcopy({"offsets": self.offsets, "settings": self.settings})

    def set_extra_state(self, state):
        self.offsets, self.settings = state["offsets"], state["settings"]

    def forward(self, x):
        return x * self.settings.scale + sum(self.offsets) + self.settings.table.sum()


class Buffered(nn.Module):
    def __init__(self, value, persistent=True):
        super().__init__()
        self.register_buffer("table", value, persistent)
        self.length = 0 if value is None else len(value)

    def forward(self, x):
        return x if self.table is None else x + self.table.to_dense().sum() + self.length


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.derive()
        self.register_load_state_dict_post_hook(lambda layer, _: layer.derive())

    def derive(self):
        self.norm = self.weight.norm().item()

    def forward(self, x):
        return super().forward(x) / self.norm


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def tied(_):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, second, first)


def quantized(_):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)), {nn.Linear})


class QuantizedRecurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(4, 4)), {nn.LSTM})

    def forward(self, x):
        return self.inner(x[:, None])[0][:, 0]


LAYERS = {
    "extra state": Extra,
    "another shape": lambda seed: Buffered(torch.randn(seed + 2)),
    "None on the root": lambda seed: Buffered(None if seed == 1 else torch.randn(3)),
    "None elsewhere": lambda seed: Buffered(torch.randn(3) if seed == 1 else None),
    "expanded": lambda seed: Buffered(torch.randn(1).expand(3)),
    "sparse": lambda seed: Buffered((torch.randn(5) * (torch.arange(5) <= seed)).to_sparse()),
    "weight_norm": lambda _: nn.utils.weight_norm(nn.Linear(4, 4)),
    "spectral_norm": lambda _: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "parametrized": lambda _: nn.utils.parametrizations.orthogonal(nn.Linear(4, 4)),
    "pruned": lambda _: prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5),
    "recurrent": lambda _: Recurrent(4, 4),
    "derived on loading": lambda _: Caching(),
    "tied": tied,
    "scripted": lambda _: torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))),
    "quantized": quantized,
    "quantized recurrent": lambda _: QuantizedRecurrent(),
    "not persistent": lambda seed: Buffered(torch.randn(3) if seed else None, persistent=False),
}


def build(kind, seed):
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # several of these are deprecated
        return nn.Sequential(LAYERS[kind](seed), nn.Linear(4, 2)).eval()


@pytest.mark.parametrize("kind", LAYERS)
def test_every_rank_gets_the_roots_model(kind):
    def run():
        forms = [lambda model: model] + [nn.Module.state_dict] * (kind != "not persistent")
        for form in forms:
            model, expected = build(kind, hvd.rank()), build(kind, 1)
            model[1].load_state_dict(expected[1].state_dict())
            with pytest.raises(hvd.HorovodInternalError, match=r"'0\.\S+' differs between rank"):
                hvd.check_replicas(form(model))
            hvd.broadcast_parameters(given := form(model), 1)
            if isinstance(getattr(model[0], "weight", None), torch.Tensor):
                same(model[0].weight, expected[0].weight)
            same(model(X), expected(X))
            for checked in (given, model, model.state_dict()):
                hvd.check_replicas(checked)

    on_ranks(3, run)


def test_what_a_dictionary_cannot_carry_is_refused_on_every_rank():
    def run():
        model = build("extra state", int(hvd.rank() == 2))
        with pytest.raises(ValueError, match=r"0._extra_state.* ranks 0-1 and rank 2.*the model"):
            hvd.broadcast_parameters(dict(model.state_dict()), 0)
        with pytest.raises(ValueError, match="'epoch' differs between"):
            hvd.broadcast_parameters({"epoch": hvd.rank(), "weight": torch.ones(2)}, 0)
        hvd.broadcast_parameters(nested := {"a": {"b": [torch.tensor(hvd.rank()), 7]}}, 2)
        assert nested == {"a": {"b": [2, 7]}}
        model = build("sparse", hvd.rank())
        hvd.broadcast_parameters(dict(model.state_dict()), 1)
        same(model(X), build("sparse", 1)(X))

        model = nn.Linear(2, 2, device="meta" if hvd.rank() == 1 else "cpu")
        for call in (hvd.check_replicas, lambda given: hvd.broadcast_parameters(given, 0)):
            for given in (model, model.state_dict(), list(model.named_parameters())):
                with pytest.raises(ValueError, match=r"On rank 1: '\w+' is a meta tensor"):
                    call(given)
        first = torch.randn(3)
        pair = [first, first if hvd.rank() == 1 else torch.randn(3)]
        with pytest.raises(ValueError, match=r"On rank 1: .* share memory"):
            hvd.broadcast_parameters(pair, 0)
        hvd.broadcast_parameters(pair, 1)
        same(pair[0], pair[1])

    on_ranks(3, run)


class Noisy(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.level, self.python = seed, random.Random(seed)
        self.first, self.second = (torch.Generator().manual_seed(seed) for _ in range(2))

    def get_extra_state(self):
        return [self.level, self.first, self.second.get_state(), self.python.getstate()]

    def set_extra_state(self, state):
        self.level, self.first = state[:2]
        self.second.set_state(state[2])
        self.python.setstate(state[3])

    def draw(self):
        draws = [torch.rand((), generator=each).item() for each in (self.first, self.second)]
        return [*draws, self.python.random()]


def test_generators_and_running_statistics_stay_each_ranks_own():
    def run():
        model = nn.ModuleList(
            [Noisy(hvd.rank()), nn.BatchNorm1d(4), torch.ao.quantization.FakeQuantize()]
        )
        model.labels, model.declared = torch.arange(2) + hvd.rank(), torch.tensor(hvd.rank())
        hvd.keep_local(model.declared)
        with pytest.raises(hvd.HorovodInternalError, match=r"'labels' differs between.*keep_local"):
            hvd.broadcast_parameters(model, 0)
        hvd.keep_local(model.labels)
        hvd.broadcast_parameters(model, 0)
        assert model[0].level == 0 and model[0].draw() == Noisy(hvd.rank()).draw()
        assert model.labels[0] == hvd.rank()
        hvd.check_replicas(model.state_dict())
        loss = model[1](X * hvd.rank()).square().sum()
        model[2](X * hvd.rank())
        hvd.check_replicas(model)
        with pytest.raises(hvd.HorovodInternalError, match=r"1\.running_mean"):
            hvd.check_replicas(model.state_dict())
        model.last_batch = X * hvd.rank()
        hvd.broadcast_parameters(model, 0)
        loss.backward()

    on_ranks(3, run)


class Counting(nn.Module):
    """Keeps the very state that it is given, and changes it."""

    def __init__(self):
        super().__init__()
        self.seen = {"calls": 0}

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state

    def forward(self, x):
        self.seen["calls"] += 1
        return x * self.seen["calls"]


def test_an_elastic_state_syncs_and_restores_all_of_it():
    def run():
        kinds = ("extra state", "None elsewhere", "not persistent", "pruned", "quantized")

        def models(seed):
            return nn.ModuleList([*(build(kind, seed) for kind in kinds), Counting()])

        model, expected = models((hvd.rank() + 1) % 3), [part(X) for part in models(1)]
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        sampler = DistributedSampler(range(9), hvd.size(), hvd.rank())
        state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, sampler=sampler)
        if hvd.rank() == 0:
            optimizer.step()
            scheduler.step()
            sampler.set_epoch(4)
        state.sync()
        for _ in range(3):
            same([part(X) for part in model], expected)
            assert state.sampler is sampler and (sampler.epoch, sampler.rank) == (4, hvd.rank())
            assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (1, 0.5)
            model[1][0].table = None
            model[2][0].table, model[2][0].length = torch.ones(7), 7
            sampler.set_epoch(5)
            state.restore()

    on_ranks(3, run)
