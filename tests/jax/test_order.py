"""A compiled training step declares no effect, and its calls still run once each and in order."""

import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src.callback import io_callback_impl

import hvdp.jax as hvd
from hvdp.core.communicator import Communicator
from hvdp.gradients.buffers import PackStore
from hvdp.gradients.functional import FunctionalStore
from tests.adapters import support
from tests.jax.support import same, two_ranks

pytestmark = pytest.mark.xdist_group("adapters")


def averaging(**options):
    optimizer = hvd.DistributedOptimizer(optax.identity(), **options)
    return lambda tree: optimizer.update(tree, ())[0]


def submitted_by(function, *arguments):
    """The result, and the kinds and names of the reductions that made it."""
    with mock.patch.object(Communicator, "submit", autospec=True, side_effect=Communicator.submit):
        result = jax.block_until_ready(function(*arguments))
        calls = [call.args for call in Communicator.submit.call_args_list]
    return result, [name for _, request, name, *_ in calls if request.kind != "gather"]


def slowly(value):
    return value + 0 * jnp.linalg.inv(jnp.eye(300) + value.sum())[0, 0]


@two_ranks
def test_a_step_keeps_the_fast_dispatch_of_jit_and_leaves_its_arguments_alone():
    average = averaging()
    step = jax.jit(lambda x: (average([x, x]), hvd.allreduce(x.sum()), x + 1))
    x = jnp.full(100_000, hvd.rank(), jnp.bfloat16)
    for _ in range(2):
        means, _, plus_one = step(x)
    same([*means, plus_one, x], [0.5, 0.5, hvd.rank() + 1, hvd.rank()])
    with mock.patch("jax._src.pjit._run_python_pjit", side_effect=AssertionError):
        same(step(x)[0], [0.5, 0.5])


@two_ranks
def test_a_collective_keeps_the_fast_dispatch_too_and_jax_copies_no_large_array_for_one():
    alone, x = jax.jit(hvd.allreduce), jnp.full(100_000, hvd.rank(), jnp.float32)
    same(alone(x), 0.5)
    with mock.patch("jax._src.pjit._run_python_pjit", side_effect=AssertionError):
        same(alone(x), 0.5)
    # A rank with one core would wait for that copy for ever.
    with mock.patch.object(jax._src.callback, "io_callback_impl", wraps=io_callback_impl) as copy:
        same(jax.jit(lambda x: jax.lax.map(hvd.allreduce, x[None]))(x), 0.5)
    assert {each.size for call in copy.call_args_list for each in call.args} == {1}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["flat", "nested"])
@two_ranks
def test_independent_and_unused_reductions_run_in_the_order_of_the_script(wrap):
    averages = [wrap(averaging()) for _ in range(3)]

    def step(x):
        # Left to XLA, each rank would begin with what is quick there.
        inputs = [slowly(x) if at % 2 == hvd.rank() else x for at in range(4)]
        first, metric = averages[0](inputs[0]), hvd.allreduce(inputs[1] * 2, name="metric")
        averages[1](inputs[2])
        return first, metric, averages[2](inputs[3] * 3)

    step, x = jax.jit(step), jnp.full(3, hvd.rank(), jnp.float32)
    _, expected = submitted_by(step.__wrapped__, x)
    assert len(set(expected)) == 4
    for _ in range(3):
        results, names = submitted_by(step, x)
        assert names == expected
        same(results, [0.5, 1, 1.5])


@two_ranks
def test_equal_reductions_are_not_merged_and_checkpoint_does_not_repeat_one():
    average, x = averaging(), jnp.full(3, hvd.rank(), jnp.float32)
    results, names = submitted_by(jax.jit(lambda x: [average(x), average(x)]), x)
    same(results, [0.5, 0.5])
    assert len(names) == 2
    cubed = jax.checkpoint(lambda x: jnp.sum(average(x) ** 3))
    gradient, names = submitted_by(jax.jit(jax.grad(cubed)), x)
    same(gradient, 0.75)
    assert sum(name.startswith("gradients.optimizer") for name in names) == 1


@two_ranks
def test_join_waits_for_steps_whose_results_were_dropped():
    optimizer = hvd.DistributedOptimizer(optax.identity())
    step = jax.jit(lambda x: optimizer.update(x, ())[0])
    late = jax.jit(slowly)
    results = [step(late(jnp.full(3, hvd.rank() + 1.0))) for _ in range(3)]
    step(late(results[-1]))
    last = step(late(jnp.full(3, 7.0))) if hvd.rank() else 7
    assert hvd.join() == 1
    same([*results, last], [1.5, 1.5, 1.5, 7])


@two_ranks
def test_a_compressor_may_keep_what_it_is_given():
    kept = []

    class Keeping:
        @staticmethod
        def compress(tensor):
            kept.append(tensor)
            return tensor.copy(), None

        @staticmethod
        def decompress(tensor, _):
            return tensor

    step = jax.jit(averaging(compression=Keeping))
    for number in range(3):
        step(jnp.full(100_000, number + hvd.rank(), jnp.float32)).block_until_ready()
    assert [np.unique(each).tolist() for each in kept] == [[n + hvd.rank()] for n in range(3)]


@pytest.mark.parametrize("compression", ["none", "fp16", "topk"])
@two_ranks
def test_steps_that_reduce_in_place_have_the_bits_of_eager_ones(compression):
    how = hvd.Compression.topk() if compression == "topk" else getattr(hvd.Compression, compression)
    shapes = {"float32": [(), (0, 2), (3, 5), (300, 400), (7,)], "bfloat16": [(4,), (2, 2)]}
    rng = np.random.default_rng(hvd.rank())
    trees = [
        [jnp.asarray(rng.normal(size=s), dtype) for dtype in shapes for s in shapes[dtype]]
        for _ in range(3)
    ]
    compiled, eager = (averaging(compression=how) for _ in range(2))
    expected, compiled = list(map(eager, trees)), jax.jit(compiled)
    found = jax.block_until_ready(list(map(compiled, trees)))
    assert jax.tree.all(jax.tree.map(np.array_equal, found, expected))
    with mock.patch.object(PackStore, "cut_up", side_effect=AssertionError):
        jax.block_until_ready(compiled(trees[0]))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["flat", "nested"])
@two_ranks
def test_between_hosts_buckets_leave_in_the_order_in_which_they_are_computed(wrap):
    def gradients(x):
        return {name: (x := x * 2) for name in "acbd"}

    def finish_last(store, finish=FunctionalStore.finish):
        deadline = time.monotonic() + 30
        while len(sent) < 4:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return finish(store)

    support.restart_with(HOROVOD_FUSION_THRESHOLD="100000")
    average, x = averaging(), jnp.full(20_000, hvd.rank(), jnp.float32)
    step = jax.jit(wrap(lambda x: average(gradients(x))))
    with support.sent_buckets(overlapping=True) as sent:
        same(step(x), [1, 4, 2, 8])
        sent.clear()
        with mock.patch.object(FunctionalStore, "finish", finish_last):
            same(step(x * 2), [2, 8, 4, 16])
    assert sorted(bucket.specs[0].name for bucket in sent) == [f"['{name}']" for name in "abcd"]
    assert sent[0].plan.order == (0, 2, 1, 3)
