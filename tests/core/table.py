"""One table of checks that every transport must pass. NumPy in one process is the judge."""

import functools

import ml_dtypes
import numpy as np
import pytest

from hvdp.core import calls, ops
from hvdp.core.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.errors import HorovodInternalError

DTYPES = [
    *[
        "bool",
        "uint8",
        "int8",
        "int16",
        "uint16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
    ],
    *("complex64", "complex128", ml_dtypes.bfloat16),
]
# Around the limits for travelling inside a message, in a pack, and in several pieces.
SHAPES = [(), (0,), (3, 0), (1,), (5, 3), (9001,), (70001,)]


@functools.lru_cache(maxsize=32)
def _draws(rank, shape, seed):
    return np.random.default_rng([seed, rank]).integers(0, 4, shape)


def data(rank, shape, dtype, seed=0):
    """Small whole numbers, so that every dtype holds their sums and products exactly."""
    values = [0, 1 + 1j, 2, 3 + 1j] if np.dtype(dtype).kind == "c" else range(4)
    return np.asarray(np.array(values).astype(dtype).take(_draws(rank, shape, seed)))


def engine_of(comm):
    """Ranks that are threads have no default engine."""
    return comm._abandon.__self__


def everyone(comm, shape, dtype, seed=0):
    return [data(rank, shape, dtype, seed) for rank in range(comm.size)]


def run(comm, request, name=None):
    return calls.run(comm, request, request.kind, name)


def same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert np.array_equal(actual, expected), (actual, expected)


def allreduce_of_every_dtype_and_op(comm):
    judges = {ops.Sum: np.sum, ops.Min: np.min, ops.Max: np.max, ops.Product: np.prod}
    for dtype in DTYPES:
        is_complex = np.dtype(dtype).kind == "c"
        for shape in SHAPES:
            arrays = everyone(comm, shape, dtype)
            wide = np.array(arrays, complex if is_complex else float)
            for op, judge in judges.items():
                if not (is_complex and op in (ops.Min, ops.Max)):
                    (out,) = run(comm, Allreduce(comm, [arrays[comm.rank]], op=op))
                    same(out, np.asarray(judge(wide, axis=0)).astype(dtype))
            same(arrays[comm.rank], data(comm.rank, shape, dtype))


def average_with_scales(comm):
    for dtype, tolerance in (("float64", 1e-14), ("float32", 1e-6), ("float16", 2e-3)):
        for count in (7, 700_001):
            arrays = [a + np.dtype(dtype).type(0.5) for a in everyone(comm, count, dtype)]
            expected = np.mean(np.array(arrays, float) * 0.5, axis=0) * 3
            mine = arrays[comm.rank]
            run(comm, Allreduce(comm, [mine], [mine], ops.Average, 0.5, 3.0))
            np.testing.assert_allclose(mine, expected, rtol=tolerance)


def averages_do_not_overflow_or_lose_bits(comm):
    for count in (2, 40_000):
        for value, dtype in ((60000, "float16"), (200, "uint8"), (2**60 + 1, "int64")):
            mine = np.full(count, value, dtype)
            same(run(comm, Allreduce(comm, [mine]))[0], mine)
        mine = np.full(count, -(2 * comm.size - 1) if comm.rank == 0 else 0, "int32")
        same(run(comm, Allreduce(comm, [mine]))[0], np.full(count, -1, "int32"))
        mine = np.full(count, 3, "int32")
        (out,) = run(comm, Allreduce(comm, [mine], op=ops.Sum, prescale=0.5))
        same(out, np.full(count, comm.size, "int32"))


def replicas_are_equal_bit_for_bit(comm):
    for count in (100, 30_000, 1_500_000):
        mine = np.random.default_rng(comm.rank).standard_normal(count, np.float32)
        (first,), (second,) = (run(comm, Allreduce(comm, [mine])) for _ in range(2))
        same(first, second)
        for copy in run(comm, Allgather([first[None]]))[0]:
            same(copy, first)


def groups_of_mixed_dtypes(comm):
    layout = [((50 * n * n,), DTYPES[5 + n % 5]) for n in range(40)]
    arrays = [data(comm.rank, *tensor, seed) for seed, tensor in enumerate(layout)]
    outs = run(comm, Allreduce(comm, arrays, op=ops.Sum))
    copies = run(comm, Broadcast(comm, arrays, None, comm.ranks[-1]))
    for seed, (shape, dtype) in enumerate(layout):
        same(outs[seed], sum(everyone(comm, shape, dtype, seed)))
        same(copies[seed], data(comm.size - 1, shape, dtype, seed))


def many_in_flight_in_any_order(comm):
    order = np.random.default_rng(comm.rank).permutation(60).tolist()
    requests = {
        n: calls.start(
            comm, Allreduce(comm, [data(comm.rank, 300 * n, "float32", n)], op=ops.Sum), "x", str(n)
        )
        for n in order
    }
    for n in sorted(order):
        same(calls.wait(requests[n])[0], sum(everyone(comm, 300 * n, "float32", n)))


def allgather_of_uneven_rows(comm):
    for dtype in DTYPES:
        for rows in (0, 1, 40_003):
            arrays = [data(rank, (rows * rank, 3), dtype) for rank in range(comm.size)]
            same(run(comm, Allgather([arrays[comm.rank]]))[0], np.concatenate(arrays))


def broadcast_from_each_root(comm):
    for index, root in enumerate(comm.ranks):
        for dtype in DTYPES:
            for shape in (*SHAPES, (300_000,)):
                mine = data(comm.rank, shape, dtype)
                run(comm, Broadcast(comm, [mine], [mine], root))
                same(mine, data(index, shape, dtype))


def alltoall_with_splits(comm):
    for dtype, most in (("bool", 3), (ml_dtypes.bfloat16, 10), ("float64", 50_000)):
        splits = np.random.default_rng(most).integers(0, most, (comm.size, comm.size))
        arrays = [data(rank, (row.sum() + 1, 2), dtype) for rank, row in enumerate(splits)]
        out, received = run(comm, Alltoall(comm, arrays[comm.rank], splits[comm.rank]))
        parts = [
            np.split(a, np.cumsum(row))[comm.rank] for a, row in zip(arrays, splits, strict=True)
        ]
        same(out, np.concatenate(parts))
        same(received, splits[:, comm.rank].astype("int32"))


def reducescatter_gives_first_ranks_the_extra_rows(comm):
    for dtype in ("int32", "float16", "float32", "complex64"):
        for rows in (0, 1, 7, 100_003):
            arrays = everyone(comm, (rows, 3), dtype)
            (out,) = run(comm, Reducescatter(comm, [arrays[comm.rank]], ops.Sum))
            same(out, np.array_split(sum(arrays), comm.size)[comm.rank])


def long_messages(comm):
    values = list(comm.gather("long", bytes([comm.rank]) * (700_000 * comm.rank)).values())
    assert values == [bytes([rank]) * (700_000 * rank) for rank in range(comm.size)]


def disagreements_fail_one_collective_on_all_ranks(comm):
    odd, last = comm.rank == comm.size - 1, comm.ranks[-1]
    ones = np.ones(3, "float32")
    cases = [
        (Allreduce(comm, [np.ones(4, "float32") if odd else ones]), "shape", "(4,)"),
        (Allreduce(comm, [np.ones(3) if odd else ones]), "dtype", "float64"),
        (Allreduce(comm, [ones], op=ops.Max if odd else ops.Sum), "op", "Max"),
        (Allreduce(comm, [ones], prescale=1 + odd), "prescale_factor", "2.0"),
        (Allreduce(comm, [ones] * (1 + odd)), "number of tensors", "2"),
        (Broadcast(comm, [ones], None, last if odd else comm.ranks[0]), "root rank", last),
        (Allgather([np.ones((1, 2 + odd))]), "shape", "('any', 3)"),
        (Allgather([ones]) if odd else Allreduce(comm, [ones]), "kind of collective", "allgather"),
    ]
    for request, what, value in cases:
        with pytest.raises(HorovodInternalError) as caught:
            calls.run(comm, request, "any", "weights")
        for words in (f"the {what} in 'any.weights'", f"rank {last} sent {value}"):
            assert words in str(caught.value), caught.value
        same(run(comm, Allreduce(comm, [ones], op=ops.Sum), "weights")[0], ones * comm.size)


def joined_ranks_are_neutral(comm):
    engine = engine_of(comm)
    for count in (3, 50_000):
        if comm.rank:
            mine = np.full(count, -2.0)
            others = comm.size - 1
            for op, expected in (
                (ops.Average, -2 * others / comm.size),
                (ops.Max, -2),
                (ops.Product, (-2) ** others),
            ):
                same(run(comm, Allreduce(comm, [mine], op=op))[0], np.full(count, float(expected)))
            with pytest.raises(HorovodInternalError, match=r"rank 0 called join\(\)"):
                run(comm, Allgather([mine]))
        last = engine.join()
        assert last != 0
        assert run(comm, Allreduce(comm, [np.array(last)], op=ops.Min))[0] == last


def subsets_run_beside_the_world(comm):
    engine = engine_of(comm)
    members = [0, comm.size - 1] if comm.size > 2 else [1]
    set_id = engine.add_set(members)
    world = calls.start(comm, Allreduce(comm, [np.ones(50_000)], op=ops.Sum), "allreduce", "x")
    if comm.rank in members:
        subset = engine.communicators[set_id]
        (out,) = run(subset, Allreduce(subset, [np.ones(50_000)], op=ops.Sum), "x")
        same(out, np.full(50_000, float(len(members))))
        allgather_of_uneven_rows(subset)
    same(calls.wait(world)[0], np.full(50_000, float(comm.size)))
    engine.remove_set(set_id)


CHECKS = [
    allreduce_of_every_dtype_and_op,
    average_with_scales,
    averages_do_not_overflow_or_lose_bits,
    replicas_are_equal_bit_for_bit,
    groups_of_mixed_dtypes,
    many_in_flight_in_any_order,
    allgather_of_uneven_rows,
    broadcast_from_each_root,
    alltoall_with_splits,
    reducescatter_gives_first_ranks_the_extra_rows,
    long_messages,
    disagreements_fail_one_collective_on_all_ranks,
    joined_ranks_are_neutral,
    subsets_run_beside_the_world,
]
