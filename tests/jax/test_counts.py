"""`update(..., count=)` against one process on the joined batches, also with Flax NNX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import hvdp.jax as hvd
import hvdp.jax.nnx
from tests.adapters import counts, support
from tests.adapters.support import assert_identical
from tests.jax.support import same, three_ranks, two_ranks

pytestmark = pytest.mark.xdist_group("adapters")

four_ranks = support.ranks(pool="jax on 4")


@jax.jit
@jax.grad
def summed_gradient(parameters, x, y, mask):
    w1, b1, w2, b2 = parameters
    return jnp.mean((jnp.tanh(x @ w1 + b1) @ w2 + b2 - y) ** 2, 1) @ mask


def train(batches, clip=1e9, wrap=jax.jit, **options):
    chain = optax.chain(optax.clip_by_global_norm(clip), optax.sgd(0.1, 0.9))
    optimizer, parameters = hvd.DistributedOptimizer(chain, **options), support.weights()
    state = optimizer.init(parameters)

    @wrap
    def step(parameters, state, gradients, mask):
        updates, state = optimizer.update(gradients, state, parameters, count=mask.sum())
        return optax.apply_updates(parameters, updates), state

    for number, batch in enumerate(batches):
        x, y, mask = counts.padded(*batch)
        parameters, state = step(parameters, state, summed_gradient(parameters, x, y, mask), mask)
        if number == 0 and list(options) == ["backward_passes_per_step"]:
            hvd.check_replicas(state)  # each rank's counts are its own, like its gradients
            state = hvd.broadcast_parameters(state, 0)
    return jax.block_until_ready(parameters)


@four_ranks
def test_uneven_batches_with_clipping_accumulation_and_join():
    same(train(counts.my_batches(), backward_passes_per_step=2), counts.one_process(2))
    result = train(counts.my_batches()[: 2 if hvd.rank() == 0 else 4], clip=0.8)
    hvd.join()
    if hvd.rank():
        same(result, counts.one_process(present=lambda n, rank: rank or n < 2, clip=0.8))


@two_ranks
def test_uneven_batches_with_compression_and_alone():
    codec = hvd.Compression.topk(1, min_elements=1)
    same(train(counts.my_batches(), compression=codec), counts.one_process())
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    result = train(counts.my_batches(), compression=hvd.Compression.int8(), **options)
    same(result, counts.one_process(2), 5e-3)
    assert_identical(result)
    alone = train(counts.my_batches(), process_set=hvd.add_process_set([0]), **options)
    same(alone, counts.one_process(2, [hvd.rank()]))


@two_ranks
def test_a_summed_loss_and_a_derivative_get_the_same_divisor():
    count, one = 1 + 2 * hvd.rank(), jnp.ones(())
    echo = optax.GradientTransformationExtraArgs(lambda _: (), lambda g, s, p, value: (g, value))
    same(hvd.DistributedOptimizer(echo).update(6 * one, (), count=count, value=10 * one), [3, 5])
    plain = hvd.DistributedOptimizer(optax.identity())
    same(jax.jvp(lambda g: plain.update(g, (), count=count)[0], [one], [8 * one]), [0.5, 4])
    same(plain.update(0 * one, (), count=0)[0], 0)


@two_ranks
def test_wrong_counts_are_named():
    one, plain = jnp.ones(()), hvd.DistributedOptimizer(optax.identity())
    for count in (-1, "3", jnp.ones(2), -one):
        with pytest.raises(ValueError, match="one number of 0 or more"):
            plain.update(one, (), count=count)
    with pytest.raises(ValueError, match="together with value_fn="):
        plain.update(one, (), count=1, value_fn=jnp.sum)
    with pytest.raises(Exception, match="none from rank 0"):
        plain.update(one, (), count=hvd.rank() or None)
    adding = hvd.DistributedOptimizer(optax.identity(), backward_passes_per_step=3)
    for first, second, message in [
        (1, None, "Only some"),
        (None, 0, "Only some"),
        (1, 0.5, "whole"),
    ]:
        _, state = adding.update(one, adding.init(one), count=first)
        with pytest.raises(ValueError, match=message):
            adding.update(one, state, count=second)


class Network(nnx.Module):
    def __init__(self, seed, norm):
        rngs = nnx.Rngs(seed)
        self.first = nnx.Linear(4, 5, use_bias=False, rngs=rngs)
        self.norm, self.last = norm(5, momentum=0.5, rngs=rngs), nnx.Linear(5, 2, rngs=rngs)

    def errors(self, x, y, mask):
        hidden = self.norm(self.first(x), mask=mask[:, None] > 0)
        return jnp.mean((self.last(jnp.tanh(hidden)) - y) ** 2, 1) * mask


@three_ranks
def test_flax_nnx_trains_evaluates_and_resumes_as_one_process(members, tmp_path):
    def build(seed, norm, transformation):
        model = Network(seed, norm)
        return model, nnx.Optimizer(model, transformation, wrt=nnx.Param)

    def norm(*args, **kwargs):
        return hvdp.jax.nnx.SyncBatchNorm(*args, process_set=members, **kwargs)

    @nnx.jit(static_argnums=2)
    def step(model, optimizer, distributed, x, y, mask):
        divisor, count = (1, {"count": mask.sum()}) if distributed else (mask.sum(), {})
        gradients = nnx.grad(lambda each: each.errors(x, y, mask).sum() / divisor)(model)
        optimizer.update(model, gradients, **count)

    def share(parts):
        nnx.update(parts, hvd.broadcast_parameters(nnx.state(parts), 0, members))

    def evaluate(model, x, y):
        model.eval()
        return model.errors(x, y, jnp.ones(len(x))).mean()

    adam, path = optax.adam(0.05), tmp_path / "checkpoint.msgpack"
    wrapped = hvd.DistributedOptimizer(adam, process_set=members)
    parts, expected = build(hvd.rank(), norm, wrapped), build(0, nnx.BatchNorm, adam)
    share(parts)
    for number in range(4):
        everyone = [counts.padded(*counts.batch(number, rank)) for rank in range(3)]
        step(*parts, True, *everyone[hvd.rank()])
        step(*expected, False, *map(np.concatenate, zip(*everyone, strict=True)))
        if number == 1:  # rank 0 saves, and it alone loads into a new model
            saved, parts = nnx.to_pure_dict(nnx.state(parts)), build(9 + hvd.rank(), norm, wrapped)
            if hvd.rank() == 0:
                path.write_bytes(serialization.to_bytes(saved))
                blank = nnx.state(parts)
                loaded = serialization.from_bytes(nnx.to_pure_dict(blank), path.read_bytes())
                nnx.replace_by_pure_dict(blank, loaded)
                nnx.update(parts, blank)
            share(parts)
    same(nnx.state(parts), nnx.state(expected), 1e-4)
    hvd.check_replicas(parts, members)

    held_out = counts.batch(2, 2)  # seven rows for three ranks
    x, y = hvd.shard(held_out, members)
    mean = hvd.average_metrics(evaluate(parts[0], x, y), len(x), members)
    same(mean, evaluate(expected[0], *held_out), 1e-4)
