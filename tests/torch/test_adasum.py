import copy

import pytest
import torch

import hvdp.torch as hvd
from tests.harness import on_ranks
from tests.torch.loops import World, mlp, replicas

pytestmark = pytest.mark.xdist_group("torch")


def adasum(tensors):
    """The definition, pair by pair."""
    if len(tensors) == 1:
        return tensors[0]
    half = 1 << (len(tensors) - 1).bit_length() - 1
    a, b = adasum(tensors[:half]), adasum(tensors[half:])
    norms = [(x * x).sum() for x in (a, b)]
    keep_a, keep_b = (1 - (a * b).sum() / (2 * norm) if norm > 1e-16 else 1 for norm in norms)
    return keep_a * a + keep_b * b


@pytest.mark.parametrize("size", [2, 3, 4])
def test_allreduce_follows_the_tree_for_each_tensor(size):
    def run():
        rank = hvd.rank()
        torch.manual_seed(0)
        groups = [torch.randn(size, *shape).double() + 0.5 for shape in ((), (7, 3), (1_100_000,))]
        groups[1][1] = 0
        results = hvd.grouped_allreduce([group[rank] for group in groups], op=hvd.Adasum)
        torch.testing.assert_close(results, [adasum(list(group)) for group in groups])
        equal = torch.arange(5.0).bfloat16()
        torch.testing.assert_close(hvd.allreduce(equal, op=hvd.Adasum), equal)
        torch.testing.assert_close(
            hvd.allreduce(torch.eye(size)[rank], op=hvd.Adasum), torch.ones(size)
        )
        with pytest.raises(ValueError, match="floating"):
            hvd.allreduce(torch.ones(2).long(), op=hvd.Adasum)

    on_ranks(size, run)


@pytest.mark.parametrize("compression", [hvd.Compression.none, hvd.Compression.fp16])
def test_the_optimizer_combines_each_ranks_change_to_the_weights(compression):
    def local_step(world, model, optimizer, step):
        def closure():
            optimizer.zero_grad()
            loss = world.loss(model, step)
            loss.backward()
            return loss

        return optimizer.step(closure) if step % 2 else (closure(), optimizer.step())[0]

    def loop(world):
        model = mlp()
        plain = torch.optim.Adam(model.parameters(), 0.01)
        optimizer = world.wrap(plain, model, op=hvd.Adasum, compression=compression)
        assert optimizer.op == hvd.Adasum
        for step in range(3):
            twin = copy.deepcopy(model)
            loss = world.loss(twin, step)
            loss.backward()
            assert local_step(world, model, optimizer, step) == loss
            optimizer.synchronize()
            assert torch.equal(model[0].bias.grad, twin[0].bias.grad)
        return model

    shared, models = mlp(), [mlp() for _ in range(3)]
    optimizers = [torch.optim.Adam(model.parameters(), 0.01) for model in models]
    for step in range(3):
        for rank, model in enumerate(models):
            model.load_state_dict(shared.state_dict())
            local_step(World(3, rank), model, optimizers[rank], step)
        for name, weight in shared.state_dict().items():
            weight += adasum([model.state_dict()[name] - weight for model in models])
    tolerance = 1e-10 if compression is hvd.Compression.none else 1e-4
    expected = list(shared.state_dict().values())
    torch.testing.assert_close(replicas(loop, 3), expected, rtol=0, atol=tolerance)


def test_a_codec_is_refused_when_wrapping():
    def wrap():
        optimizer = torch.optim.SGD(mlp().parameters())
        with pytest.raises(ValueError, match="op=Adasum combines whole changes"):
            hvd.DistributedOptimizer(optimizer, None, hvd.Compression.onebit(), op=hvd.Adasum)

    on_ranks(3, wrap)
