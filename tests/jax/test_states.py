"""Error feedback follows the state of a transformation, however the script handles that."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import hvdp.jax as hvd
from tests.jax.support import same, three_ranks, two_ranks

pytestmark = pytest.mark.xdist_group("adapters")

momenta = pytest.mark.parametrize("momentum", [None, 0.5], ids=["no arrays", "momentum"])
START = np.zeros((8, 8), np.float32)


def make(momentum, codec=None, **options):
    codec = codec or hvd.Compression.topk(0.1, min_elements=1)
    return hvd.DistributedOptimizer(optax.sgd(0.3, momentum), compression=codec, **options)


def gradients(seed, steps=4):
    return np.random.default_rng([seed, hvd.rank()]).normal(size=(steps, 8, 8)).astype("float32")


def stepper(optimizer):
    def step(network, gradient):
        weight, state = network
        update, state = optimizer.update(gradient, state, weight)
        return optax.apply_updates(weight, update), state

    return step


def run(step, network, gradients):
    for gradient in gradients:
        network = step(network, gradient)
    return network


def alone(momentum, gradients, weight=START, **options):
    """The judge: a network that has an optimizer to itself."""
    optimizer = make(momentum, **options)
    return run(stepper(optimizer), (weight, optimizer.init(weight)), gradients)


@momenta
@pytest.mark.parametrize("way", ["eager", "jit", "vmap", "without params", "edited"])
@two_ranks
def test_two_networks_that_share_a_transformation_are_refused(way, momentum):
    optimizer, both = make(momentum), np.stack([gradients(0), gradients(1)], 1)

    def step(network, gradient):
        weight, state = network
        update, state = optimizer.update(gradient, state, None if way[0] == "w" else weight)
        return (weight + update) * (0.9 if way == "edited" else 1), state

    if way == "vmap":
        networks = jax.vmap(lambda w: (w, optimizer.init(w)))(np.stack([START, START]))
        step_both = jax.vmap(step)
    else:
        networks = [(START, optimizer.init(START)) for _ in range(2)]
        each = jax.jit(step) if way == "jit" else step

        def step_both(networks, gradients):
            return jax.block_until_ready(list(map(each, networks, gradients)))

    with pytest.raises(Exception, match="Give each network a DistributedOptimizer of its own"):
        jax.block_until_ready(run(step_both, networks, both))


@momenta
@three_ranks
def test_networks_of_different_shapes_share_a_transformation(members, momentum):
    optimizer, starts = make(momentum, process_set=members), [START, START[:5]]
    networks = [(weight, optimizer.init(weight)) for weight in starts]
    both = [gradients(0), gradients(1)[:, :5]]
    found = run(lambda n, g: list(map(stepper(optimizer), n, g)), networks, zip(*both, strict=True))
    same(
        found,
        [alone(momentum, *pair, process_set=members) for pair in zip(both, starts, strict=True)],
    )


@momenta
@pytest.mark.parametrize("passes", [1, 2])
@two_ranks
def test_a_reset_or_a_step_back_drops_what_was_owed(momentum, passes):
    codec = hvd.Compression.topk(0.1, min_elements=1)
    optimizer = make(momentum, codec, backward_passes_per_step=passes)
    step = jax.jit(stepper(optimizer))
    weight, state = run(step, (START, optimizer.init(START)), gradients(0, 3))
    # One rank alone resets, and broadcasts.
    state = hvd.broadcast_parameters(state if hvd.rank() else optimizer.init(weight), 0)
    found = run(step, (weight, state), gradients(1))
    same(found[0], alone(momentum, gradients(1), weight, backward_passes_per_step=passes)[0])

    stored = pickle.dumps(found)
    run(step, found, gradients(2))
    weight, state = pickle.loads(stored)
    judge = make(momentum, backward_passes_per_step=passes)
    expected = run(stepper(judge), (weight, state), gradients(3))
    same(run(step, (weight, state), gradients(3)), expected)
    assert len(hvd.compression_state(codec, to=None)["users"]) == 1


@momenta
@two_ranks
def test_a_reset_inside_the_compiled_step(momentum):
    optimizer = make(momentum)

    def step(network, given):
        (weight, state), (gradient, resets) = network, given
        state = jax.lax.cond(resets, lambda: optimizer.init(weight), lambda: state)
        return stepper(optimizer)((weight, state), gradient), None

    given = gradients(0), np.arange(4) == 2
    (found, _), _ = jax.lax.scan(step, (START, optimizer.init(START)), given)
    same(found, alone(momentum, given[0][2:], alone(momentum, given[0][:2])[0])[0])


@momenta
@pytest.mark.parametrize("edited", ["weights", "state", "both"])
@two_ranks
def test_edits_between_steps_keep_what_is_owed(momentum, edited):
    optimizer, total = make(momentum), gradients(0)[0]
    weight, state, sent = START, optimizer.init(START), 0
    for gradient in [total] + [START] * 10:
        update, state = optimizer.update(gradient, state, weight)
        weight, sent = (weight + update) * (1 if edited == "state" else 0.9), sent + update
        if edited != "weights":
            state = jax.tree.map(lambda leaf: leaf * 1e-9, state)
    reached = -0.3 * hvd.allreduce(total)
    if momentum and edited == "weights":
        reached, sent = reached * 2, sent - 0.3 * state[0].trace
    same(sent, reached)


@two_ranks
def test_states_that_cannot_be_told_apart_are_refused():
    optimizer = make(None)
    step, network = stepper(optimizer), (START, optimizer.init(START))
    first, _ = step(network, gradients(0)[0]), step(network, gradients(1)[0])
    with pytest.raises(hvd.HorovodInternalError, match="updating several states"):
        step(first, START)


@momenta
@two_ranks
def test_an_exact_checkpoint_has_the_residuals_of_the_last_state(momentum):
    codec, later = (hvd.Compression.topk(0.1, min_elements=1) for _ in range(2))
    optimizer = make(momentum, codec)
    for seed in range(2):
        network = run(stepper(optimizer), (START, optimizer.init(START)), gradients(seed)[:2])
    hvd.load_compression_state(later, hvd.compression_state(codec, to=None))
    resumed = make(momentum, later)
    network = serialization.from_bytes(
        (START, resumed.init(START)), serialization.to_bytes(network)
    )
    same(run(stepper(resumed), network, gradients(1)[2:]), alone(momentum, gradients(1)))


@momenta
@two_ranks
def test_every_state_has_the_leaves_and_paths_of_the_wrapped_one(momentum):
    optimizer, plain = make(momentum), optax.sgd(0.3, momentum).init(START)
    first, second = optimizer.init(START), optimizer.init(START)
    assert jax.tree.structure(first) == jax.tree.structure(second) == jax.tree.structure(plain)
    same(optax.tree_map_params(optimizer, jnp.negative, first), plain)


@three_ranks
def test_each_rank_keeps_its_accumulated_gradients_across_a_broadcast(members):
    optimizer = hvd.DistributedOptimizer(
        optax.sgd(1.0), backward_passes_per_step=2, process_set=members
    )
    step, both = stepper(optimizer), gradients(0, 2)
    network = step((START, optimizer.init(START)), both[0])
    hvd.check_replicas(network, members)
    weight, _ = step(hvd.broadcast_parameters(network, 0, members), both[1])
    same(weight, -hvd.allreduce(both.sum(0), process_set=members))
    only_on_root = (START, optimizer.init(START)) if hvd.rank() else network
    with pytest.raises(ValueError, match=r"Rank 0 broadcasts .* middle of an accumulation"):
        hvd.broadcast_parameters(only_on_root, 0, members)
    same(hvd.broadcast_parameters(only_on_root, 1, members), (START, optimizer.init(START)))
    with pytest.raises(ValueError, match="MultiSteps"):
        jax.vmap(step)(jax.vmap(lambda w: (w, optimizer.init(w)))(both), both)


@momenta
@two_ranks
def test_an_update_that_is_dropped_uses_up_no_residual(momentum):
    optimizer = make(momentum)
    step = jax.jit(stepper(optimizer))
    network = (START, optimizer.init(START))
    for number, gradient in enumerate(gradients(0, 6)):
        for trial in gradients(9, number % 3):
            step(network, trial)
        network = step(network, gradient)
    same(network[0], alone(momentum, gradients(0, 6))[0])
