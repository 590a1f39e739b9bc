"""Compression in PyTorch training loops on real ranks."""

import copy
import io

import pytest
import torch
from torch import nn

import hvdp.torch as hvd
from tests.harness import on_ranks
from tests.torch.loops import World, check, replicas, with_buckets

pytestmark = pytest.mark.xdist_group("torch")

CODECS = {
    "onebit": hvd.Compression.onebit(min_elements=256),
    "topk": hvd.Compression.topk(0.05, min_elements=256),
    "powersgd": hvd.Compression.powersgd(rank=2, min_elements=256),
}
every_codec = pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(16, 48), nn.Tanh(), nn.Linear(48, 32), nn.Tanh(), nn.Linear(32, 2)
    )


class Trainer:
    def __init__(self, compression, kind=torch.optim.SGD, **options):
        self.model = network()
        settings = {"lr": 0.03, "momentum": 0.9} if kind is torch.optim.SGD else {"lr": 0.01}
        self.optimizer = hvd.DistributedOptimizer(
            kind(self.model.parameters(), **settings),
            self.model.named_parameters(),
            compression,
            **options,
        )

    def loss(self, step, rows=16):
        generator = torch.Generator().manual_seed(1000 * step + hvd.rank())
        x = torch.randn(rows, 16, generator=generator)
        return (self.model(x) - x[:, :2].sin()).square().mean()

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.loss(step).backward()
            self.optimizer.step()
        return self.weights()

    def scaled_step(self, step, scaler, overflow=False):
        self.model.zero_grad()
        loss = self.loss(step) * (float("inf") if overflow and hvd.rank() == 1 else 1)
        scaler.scale(loss).backward()
        scaler.step(self.optimizer)
        scaler.update()

    def weights(self):
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()

    def residual(self, name):
        part = self.optimizer.state_dict()["hvdp_compression"]["ranks"][hvd.rank()]
        return part[name]["residual"]

    def save(self):
        file = io.BytesIO()
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file)
        return file.getvalue()

    def load(self, data):
        model, optimizer = torch.load(io.BytesIO(data))
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
        return self


def run(function, size=2):
    """Small buckets make the codecs work while the backward pass runs."""
    return on_ranks(size, with_buckets, 500, function, init=False, timeout=90)


def assert_all_equal(tensors):
    for other in tensors[1:]:
        torch.testing.assert_close(other, tensors[0], rtol=0, atol=0)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, hvd.LAMB])
@every_codec
def test_training_reaches_the_loss_of_dense_training(codec, kind):
    def train():
        losses = []
        for compression in (hvd.Compression.none, codec):
            trainer = Trainer(compression, kind)
            start = trainer.loss(-1, 512).item()
            weights = trainer.train(range(120))
            losses.append(trainer.loss(-1, 512).item())
        return start, *losses, weights

    results = run(train, size=3)
    start, dense, compressed, _ = results[0]
    assert dense < start / 4 and dense != compressed < dense + 0.05 * (start - dense)
    assert_all_equal([weights for *_, weights in results])


def test_full_density_is_one_process_on_the_joined_batches():
    def loop(world: World):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten(), nn.Linear(16, 2))
        model = model.to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        codec = hvd.Compression.topk(1, min_elements=1)
        optimizer = world.wrap(optimizer, model, compression=codec, backward_passes_per_step=2)
        for step in range(4):
            optimizer.zero_grad()
            for part in range(2):
                x, y = world.batch(2 * step + part, width=27)
                (model(x.float().view(-1, 3, 3, 3)) - y).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        return model

    check(loop, size=3, tolerance=1e-5)


@every_codec
def test_a_loss_scaler_with_overflows_and_growth_changes_nothing(codec):
    def train():
        trainer, scaler = Trainer(codec), torch.amp.GradScaler("cpu", growth_interval=2)
        scales = set()
        for step in range(7):
            for _ in range({0: 1, 3: 3}.get(step, 0)):
                trainer.scaled_step(step, scaler, overflow=True)
            trainer.scaled_step(step, scaler)
            scales.add(scaler.get_scale())
        assert len(scales) > 2
        return [trainer.weights(), Trainer(codec).train(range(7))]

    assert_all_equal([weights for pair in run(train) for weights in pair])


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@every_codec
def test_further_backward_passes_lose_nothing(codec, op):
    def train():
        trainer, plain = Trainer(codec, op=op), Trainer(None, op=op)
        trainer.train([0])
        plain.model.load_state_dict(trainer.model.state_dict())
        before = hvd.allreduce(trainer.residual("2.weight"), op=op)
        for each in (trainer, plain):
            each.optimizer.zero_grad()
            for step in (1, 2, 3):
                each.loss(step).backward()
            each.optimizer.step()
        after = hvd.allreduce(trainer.residual("2.weight"), op=op)
        return trainer.model[2].weight.grad + after - before, plain.model[2].weight.grad

    torch.testing.assert_close(*run(train)[0])


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("through", ["model", "optimizer"])
def test_gradients_that_were_thrown_away_leave_no_residual(through, to_none):
    def train():
        trainer = Trainer(CODECS["topk"])
        for step in range(4):
            trainer.loss(50 + step).backward()  # as a generator's loss does to a discriminator
            getattr(trainer, through).zero_grad(set_to_none=to_none)
            trainer.loss(step).backward()
            trainer.optimizer.step()
        return [trainer.weights(), Trainer(CODECS["topk"]).train(range(4))]

    assert_all_equal(run(train)[0])


@every_codec
def test_exact_resume_after_one_collective_call(codec):
    def train():
        first = Trainer(codec)
        first.train(range(3))
        first.optimizer.consolidate_state_dict()
        data = hvd.broadcast_object(first.save() if hvd.rank() == 0 else None)
        everywhere, at_root = Trainer(codec).load(data), Trainer(codec)
        if hvd.rank() == 0:
            at_root.load(data)
        hvd.broadcast_parameters(at_root.model.state_dict(), 0)
        hvd.broadcast_optimizer_state(at_root.optimizer, 0)
        own = Trainer(codec).load(first.save())
        weights = [each.train(range(3, 6)) for each in (first, everywhere, at_root)]
        held = list(first.optimizer.state_dict()["hvdp_compression"]["ranks"])
        assert held == ([hvd.rank()] if hvd.rank() else [0, 1, 2])
        return [*weights, own.train(range(3, 6))]

    assert_all_equal([weights for rank in run(train, size=3) for weights in rank])


def test_exact_resume_under_a_loss_scaler_that_has_just_grown():
    def train():
        first, scaler = Trainer(CODECS["onebit"]), torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(2):
            first.scaled_step(step, scaler)
        first.optimizer.consolidate_state_dict(to=None)
        data, scaler_state = first.save(), scaler.state_dict()
        first.scaled_step(2, scaler)
        expected = first.weights()
        unscaled = Trainer(CODECS["onebit"]).load(data).train([2])
        disabled = Trainer(CODECS["onebit"]).load(data)
        disabled.scaled_step(2, torch.amp.GradScaler("cpu", enabled=False))
        second, scaler = Trainer(CODECS["onebit"]).load(data), torch.amp.GradScaler("cpu")
        scaler.load_state_dict(scaler_state)
        second.scaled_step(2, scaler)
        return [expected, second.weights(), unscaled, disabled.weights()]

    assert_all_equal(run(train)[0])


@pytest.mark.parametrize("consolidate", [False, True])
@every_codec
def test_rank_zeros_checkpoint_resumes_on_more_ranks_and_in_a_plain_optimizer(codec, consolidate):
    def save():
        trainer = Trainer(codec)
        trainer.train(range(60))
        if consolidate:
            trainer.optimizer.consolidate_state_dict()
        return trainer.save(), trainer.loss(-1, 512).item()

    data, before = run(save)[0]

    def resume():
        trainer, losses = Trainer(codec).load(data), []
        for step in range(60, 80):
            weights = trainer.train([step])
            losses.append(trainer.loss(-1, 512).item())
        return max(losses), weights

    results = run(resume, size=3)
    assert results[0][0] < 1.2 * before
    assert_all_equal([weights for _, weights in results])
    plain = torch.optim.SGD(network().parameters())
    plain.load_state_dict(torch.load(io.BytesIO(data))[1])
    assert plain.param_groups[0]["momentum"] == 0.9 and len(plain.state) == 6


def test_a_dense_checkpoint_loads_and_copies_are_plain():
    def train():
        dense, trainer = Trainer(None), Trainer(CODECS["topk"])
        dense.train(range(2))
        trainer.train(range(2))
        assert "hvdp_compression" not in copy.deepcopy(trainer.optimizer).state_dict()
        data = dense.save()
        return [each.load(data).train([2]) for each in (trainer, Trainer(CODECS["topk"]))]

    assert_all_equal(run(train)[0])


@pytest.mark.parametrize("name", CODECS)
def test_a_joined_rank_serves_the_rounds_and_pays_its_residual_once(name):
    codec = copy.copy(CODECS[name])
    codec.warmup_steps = 2

    def train():
        trainer = Trainer(codec)
        trainer.train(range([7, 4, 1][hvd.rank()]))
        hvd.join()
        zeros = Trainer(codec)
        for step in range(7):
            zeros.optimizer.zero_grad()
            takes_part = [step < steps for steps in (7, 4, 1)]
            (zeros.loss(step) * takes_part[hvd.rank()] * 3 / sum(takes_part)).backward()
            zeros.optimizer.step()
        weights = [trainer.weights(), zeros.weights()]
        hvd.broadcast_parameters(trainer.model.state_dict(), 0)
        hvd.broadcast_optimizer_state(trainer.optimizer, 0)
        return weights, trainer.train(range(7, 9))

    results = run(train, size=3)
    torch.testing.assert_close(*results[0][0], rtol=0, atol=1e-6)
    assert_all_equal([later for _, later in results])


def test_unused_frozen_and_sparse_parameters():
    def loop(world):
        torch.manual_seed(0)
        table, layers = nn.Embedding(40, 30, sparse=True), [nn.Linear(30, 30) for _ in range(3)]
        model = nn.ModuleList([table, *layers])
        layers[2].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = world.wrap(optimizer, model, compression=CODECS["onebit"])
        for step in range(4):
            optimizer.zero_grad()
            layers[step % 2 * hvd.rank()](table(torch.tensor([step]))).square().sum().backward()
            assert (layers[1].weight.grad is None) == (step % 2 == 0)
            assert table.weight.grad.is_sparse
            optimizer.step()
        return model

    assert all(value.isfinite().all() for value in replicas(loop, bucket_bytes=500))


@pytest.mark.quick
def test_bf16_and_a_pair_of_functions():
    class Halved:
        compress = staticmethod(lambda tensor: (tensor / 2, None))
        decompress = staticmethod(lambda tensor, _: tensor * 2)

    def train():
        third = torch.full([3], 1 / 3)
        assert hvd.allreduce(third, compression=hvd.Compression.bf16).equal(
            third.bfloat16().float()
        )
        return [Trainer(each).train(range(3)) for each in (None, Halved, hvd.Compression.bf16)]

    dense, halved, bf16 = run(train)[0]
    assert dense.equal(halved) and 0 < (dense - bf16).abs().max() < 1e-3


def test_what_cannot_work_says_so():
    def train():
        with pytest.raises(ValueError, match="LBFGS does not converge with OneBit"):
            Trainer(CODECS["onebit"], torch.optim.LBFGS)
        with pytest.raises(ValueError, match="optimizer or a gradient tape"):
            hvd.allreduce(torch.ones(3), compression=CODECS["topk"])
        with pytest.raises(hvd.HorovodInternalError, match=r"(?s)density=0.25.*density=0.5"):
            Trainer(hvd.Compression.topk(0.25 * (1 + hvd.rank()))).train([0])

    run(train)


def test_topk_with_adam_gets_one_warning(capsys):
    def wrap():
        for codec in CODECS.values():
            Trainer(codec), Trainer(codec, torch.optim.AdamW)

    run(wrap)
    assert capsys.readouterr().out.count("converges more slowly with Adam") == 1
