"""On three ranks, so that the ranks' values 1, 2 and 3 average 2 and add up to 6."""

import numpy as np
import pytest
import tensorflow as tf

import hvdp.tensorflow as hvd
from hvdp.core import calls
from hvdp.core.arrays import aligned_empty
from hvdp.tensorflow import bridge
from tests.adapters.support import all_close, close, ranks
from tests.tensorflow.modes import every_mode, in_graphs

pytestmark = pytest.mark.xdist_group("adapters")


def mine(shape=(), dtype=tf.float32):
    return tf.cast(tf.fill(shape, hvd.rank() + 1), dtype)


def gradient(function, x, upstream=1.0):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(function(x) * upstream)
    return tape.gradient(loss, x) if tf.executing_eagerly() else tf.gradients(loss, x)[0]


@pytest.mark.quick
@every_mode
@ranks
def test_allreduce_ops_and_types(run):
    ops = [hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product]
    all_close(run(lambda: [hvd.allreduce(mine([2]), op=op) for op in ops]), [2, 6, 1, 3, 6])
    types = [
        "uint8",
        "int8",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
    ]
    for shape in ([], [0, 2], [300, 100]):
        results = run(lambda s=shape: hvd.grouped_allreduce([mine(s, t) for t in types]))
        assert [(r.dtype.name, list(r.shape)) for r in results] == [(t, shape) for t in types]
        assert all((result == 2).all() for result in results)
    results = run(
        lambda: [
            hvd.allreduce(mine(), prescale_factor=0.5, postscale_factor=10),
            hvd.allreduce(mine() / 3, compression=hvd.Compression.fp16),
            hvd.allreduce(tf.one_hot(hvd.rank(), 3), op=hvd.Adasum),
            hvd.mpi_ops._allreduce(mine()),
            hvd.allreduce(-hvd.rank() * hvd.rank()),
        ]
    )
    all_close(results, [10, 2 / 3, [1, 1, 1], 6, -1], 1e-3)
    assert hvd.grouped_allreduce([]) == []


@pytest.mark.quick
@every_mode
@ranks
def test_rows_move_between_ranks(run):
    rank = hvd.rank()
    results = run(
        lambda: [
            hvd.allgather(mine([rank, 1])),
            *hvd.grouped_allgather([mine([1], tf.uint16), tf.constant([rank == 1])]),
            hvd.broadcast(mine([2]), 1),
            hvd.alltoall(tf.range(3) + 10 * rank),
            *hvd.alltoall(mine([4]), [0, 1, 2]),
            hvd.reducescatter(tf.range(4.0) * mine()),
            *hvd.grouped_reducescatter([mine([2]), mine([3])], op=hvd.Sum, prescale_factor=2),
        ]
    )
    expected = [[[2], [3], [3]], [1, 2, 3], [0, 1, 0], [2, 2], [rank, 10 + rank, 20 + rank]]
    expected += [np.repeat([1, 2, 3], rank), [rank] * 3, [[0, 2], [4], [6]][rank]]
    expected += [[12] * (rank < 2), [12]]
    assert [result.tolist() for result in results] == [np.array(e).tolist() for e in expected]


@every_mode
@ranks
def test_gradients_are_the_true_ones_or_horovods(run):
    rank = hvd.rank()

    def both(x):
        return hvd.grouped_allreduce([tf.ones(2, tf.int32), x, 2 * x], op=hvd.Sum)[2]

    def scaled(**how):
        uneven, rows = mine([rank + 1]), tf.range(6.0) * mine()
        return [
            gradient(lambda x: hvd.allgather(x, **how), uneven, rows),
            gradient(lambda x: hvd.grouped_allgather([x], **how)[0], uneven, rows),
            gradient(lambda x: hvd.broadcast(x, 1, **how), mine([2]), mine()),
            gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum, **how), mine([4]), mine()),
            gradient(lambda x: hvd.reducescatter(x, postscale_factor=6, **how), mine([4]), mine()),
            gradient(lambda x: hvd.grouped_reducescatter([x], **how)[0], mine([3]), 3 * mine()),
        ]

    results = run(
        lambda: [
            gradient(hvd.allreduce, mine([2]), mine()),
            gradient(both, mine([2]), mine()),
            gradient(lambda x: hvd.alltoall(x, [0, 1, 2])[0], mine([4]), mine()),
            gradient(lambda x: gradient(lambda y: hvd.allreduce(y) ** 3, x), mine([2])),
            *scaled(),
            *scaled(horovod_gradient=True),
        ]
    )
    own = [[0], [6, 12], [18, 24, 30]][rank]
    true = [own, own, 6 * (rank == 1), [1, 1, 2, 3], [2, 2, 4, 6], [1, 2, 3]]
    horovods = list(map(np.multiply, true, [1 / 3] * 3 + [3] * 3))
    all_close(results, [2, 12, [2, 3, 3, 0], 12, *true, *horovods])
    with pytest.raises(ValueError, match="op=Max has no derivative"):
        run(lambda: gradient(lambda x: hvd.allreduce(x, op=hvd.Max), mine([2])))


@ranks
def test_a_tape_differentiates_through_a_traced_collective():
    close(gradient(tf.function(lambda x: hvd.allreduce(x * x)), mine([2])), 2 * (hvd.rank() + 1))


@every_mode
@ranks
def test_indexed_slices_are_gathered(run):
    def reduce():
        slices = tf.IndexedSlices(
            mine([2, 1]) * 3, tf.constant([0, hvd.rank()]), tf.constant([4, 1])
        )
        with pytest.raises(NotImplementedError):
            hvd.allreduce(slices, op=hvd.Max)
        average = hvd.allreduce(slices)
        plain, total = hvd.grouped_allreduce([mine(), slices], op=hvd.Sum)
        return [average.values, average.indices, plain, tf.convert_to_tensor(total)]

    expected = [[[1], [1], [2], [2], [3], [3]], [0, 0, 0, 1, 0, 2], 6, [[21], [6], [9], [0]]]
    all_close(run(reduce), expected)


@in_graphs
@ranks
def test_static_shapes_are_kept(run):
    def shapes():
        x = tf.compat.v1.placeholder_with_default(tf.ones([3, 2, 5]), [3, None, 5])
        kept = [hvd.allreduce(x), hvd.broadcast(x, 0), *hvd.grouped_allreduce([x])]
        kept += [gradient(hvd.allgather, x)]
        assert all(out.shape.as_list() == [3, None, 5] for out in kept)
        free = [hvd.allgather(x), hvd.alltoall(x), hvd.reducescatter(x)]
        assert all(out.shape.as_list() == [None, None, 5] for out in free)
        assert hvd.size_op().shape == []
        return kept + free

    assert [len(out) for out in run(shapes)] == [3, 3, 3, 3, 9, 3, 1]


@in_graphs
@ranks
def test_ranks_may_trace_in_different_orders(run):
    def chains():
        results = {}
        for number in np.random.default_rng(hvd.rank()).permutation(6).tolist():
            first = hvd.allreduce(mine() * number, name=f"first{number}")
            results[number] = hvd.allreduce(first * mine(), name=f"second{number}")
        return results

    assert run(chains) == {number: 4 * number for number in range(6)}


@ranks
def test_names_in_graphs():
    def scoped():
        with tf.name_scope(f"rank{hvd.rank()}"):
            free = hvd.allreduce(mine(), name="x", ignore_name_scope=True)
        return free, hvd.allreduce(mine(), name="x"), hvd.allreduce(3 * mine(), name="x")

    all_close(tf.function(scoped)(), [2, 2, 6])
    inner = tf.function(lambda x: hvd.allreduce(x))
    all_close(tf.function(lambda x: [hvd.allreduce(x), inner(2 * x), inner(x)])(mine()), [2, 4, 2])


@ranks
def test_collectives_in_loops_and_unused_ones_all_run():
    @tf.function
    def loop():
        results = tf.TensorArray(tf.int32, 30)
        for number in tf.range(30):
            hvd.allreduce(0, name="unused")
            results = results.write(number, hvd.allreduce(number, op=hvd.Sum))
        return results.stack()

    close(loop(), np.arange(30) * 3)
    if hvd.rank():
        tf.function(lambda: hvd.allreduce(1.0, name="barrier") is None)()
    else:
        assert hvd.allreduce(4.0, name="barrier") == 2


@every_mode
@ranks
def test_mistakes_raise_the_listed_errors(run):
    errors, rank = tf.errors, hvd.rank()
    pair = hvd.add_process_set([0, 1])
    cases = [
        (errors.FailedPreconditionError, "rank 2", lambda: hvd.allreduce(mine([rank // 2]))),
        (errors.FailedPreconditionError, "root", lambda: hvd.broadcast(mine(), rank)),
        (errors.FailedPreconditionError, "0-d", lambda: hvd.allgather(mine())),
        (errors.InvalidArgumentError, "root_rank=7", lambda: hvd.broadcast(mine(), 7)),
        (errors.InvalidArgumentError, "splits", lambda: hvd.alltoall(mine([3]), [2, 2, 2])),
        (errors.InvalidArgumentError, "evenly", lambda: hvd.alltoall(mine([4]))),
        (errors.AbortedError, "Max", lambda: hvd.reducescatter(mine([3]), op=hvd.Max)),
        (TypeError, "int32", lambda: hvd.alltoall(mine([3]), tf.ones(3, tf.int64))),
        (TypeError, "string", lambda: hvd.allreduce("text")),
        (ValueError, "Both", lambda: hvd.allreduce(mine(), average=True, op=hvd.Sum)),
    ]
    for kind, text, mistake in cases:
        with pytest.raises(kind, match=text):
            run(mistake)
    if rank == 2:
        with pytest.raises(errors.InvalidArgumentError, match="not in"):
            run(lambda: hvd.allreduce(mine(), process_set=pair))
    else:
        close(run(lambda: hvd.allreduce(mine(), process_set=pair)), 1.5)
    calls.barrier()
    if rank:
        with pytest.raises(errors.UnknownError, match=r"PeerError: .*Rank \d has exited"):
            run(lambda: hvd.allreduce(mine()))
    hvd.shutdown()
    with pytest.raises(errors.FailedPreconditionError, match="init"):
        run(lambda: hvd.allreduce(1.0))


@every_mode
@ranks
def test_run_time_ops_and_join(run):
    rank, pair = hvd.rank(), hvd.add_process_set([0, 2]).process_set_id
    results = run(
        lambda: [
            *(op() for op in (hvd.size_op, hvd.rank_op, hvd.local_size_op, hvd.local_rank_op)),
            hvd.size_op(pair),
            *map(hvd.process_set_included_op, (pair, 9)),
        ]
    )
    assert results == [3, rank, 3, rank, 2, rank != 1, -3]
    assert {result.dtype.name for result in results} == {"int32"}
    if rank == 1:
        close(run(lambda: hvd.allreduce(mine(), name="alone")), 2 / 3)
    assert run(hvd.join) == 1
    hvd.shutdown()
    assert run(hvd.process_set_included_op) == -1


@ranks
def test_join_in_a_function_follows_its_collectives():
    total, last = tf.function(lambda: (hvd.allreduce(mine(), op=hvd.Sum), hvd.join()))()
    assert total == 6 and len(set(hvd.allgather_object(int(last)))) == 1


@ranks
def test_variables_and_objects_are_broadcast():
    rank = hvd.rank()
    variables = [tf.Variable(mine([2])), tf.keras.Variable(mine()), tf.Variable(rank == 2)]

    @tf.function
    def step(first):
        if first:
            hvd.broadcast_variables(variables, root_rank=2)

    step(tf.constant(False))
    close(variables[0], rank + 1)
    step(tf.constant(True))
    all_close([variable.numpy() for variable in variables], [3, 3, 1])
    variables[0].assign(mine([2]))
    all_close([*hvd.broadcast_(variables[:1], 0), variables[0]], [1, 1])
    with pytest.raises(RuntimeError, match="broadcast_variables"):
        hvd.broadcast_global_variables(0)
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        both = [tf.compat.v1.Variable(mine(), use_resource=kind) for kind in (True, False)]
        with pytest.raises(ValueError, match="reference"):
            hvd.broadcast_(both, 0)
        session.run(tf.compat.v1.global_variables_initializer())
        session.run(hvd.broadcast_global_variables(1))
        assert session.run(both) == [2, 2]
        send = hvd.broadcast_object_fn(1, session)
        graph.finalize()
        assert send({"rank": rank}) == {"rank": 1}
        assert hvd.broadcast_object(None if rank else "root", session=session) == "root"
        assert hvd.allgather_object(rank, session) == [0, 1, 2]


@ranks
def test_large_tensors_cross_without_copies():
    def address(array):
        return np.asarray(array).ctypes.data

    for dtype in (tf.float32, tf.bfloat16):
        tensor, seen = mine([100_000], dtype), []

        def host(array, seen=seen):
            seen += [array, aligned_empty(array.shape, array.dtype)]
            return seen[-1:]

        def call(x, host=host):
            return bridge.blocking_call(host, [x], [x.dtype])[0]

        for function in (call, tf.function(call)):
            result = function(tensor)
            assert [address(tensor), address(result)] == list(map(address, seen[-2:]))
    crooked = aligned_empty((100_008,), np.dtype("float32"))[8:]
    crooked[...] = 1
    assert tf.reduce_sum(bridge.to_tensor(crooked) + 1) == 200_000


@ranks
def test_xla_is_refused_at_once_and_works_around_a_collective():
    with pytest.raises(ValueError, match="jit_compile=False"):
        tf.function(lambda x: hvd.allreduce(x), jit_compile=True)(mine())
    square = tf.function(lambda x: x * x, jit_compile=True)
    close(tf.function(lambda x: square(hvd.allreduce(square(x))))(mine()), (14 / 3) ** 2)
