"""Asynchronous collectives whose handles never reach `synchronize`."""

import copy
import weakref

import pytest
import torch

import hvdp.torch as hvd
from tests.harness import on_ranks

pytestmark = pytest.mark.xdist_group("torch")


def test_results_arrive_and_the_tensors_are_let_go():
    def run():
        rank = hvd.rank()
        tensors = [torch.full((3,), rank + 1.0) for _ in range(4)]
        if rank == 1:
            hvd.barrier()  # so the others drop their handles before the collectives can run
        hvd.allreduce_async_(tensors[0], op=hvd.Sum)
        hvd.broadcast_async_(tensors[1], 2)
        hvd.grouped_allreduce_async_([tensors[2]])
        late = hvd.allreduce_async_(tensors[3], op=hvd.Max)
        hvd.allgather_async(tensors[3])
        if rank != 1:
            hvd.barrier()
        hvd.barrier()
        del late
        values, left = [tensor.tolist() for tensor in tensors], list(map(weakref.ref, tensors))
        del tensors
        hvd.barrier()
        return values, [each() for each in left]

    assert on_ranks(3, run) == [([[6] * 3, [3] * 3, [2] * 3, [3] * 3], [None] * 4)] * 3


def test_shutdown_finishes_what_was_dropped_and_delivers_what_is_held():
    def run():
        held, dropped = torch.ones(1), torch.ones(1)
        handle = hvd.allreduce_async_(held, op=hvd.Sum)
        hvd.barrier()
        hvd.allreduce_async_(dropped, op=hvd.Sum)
        hvd.shutdown()
        return held.item(), dropped.item(), hvd.synchronize(handle).item()

    assert on_ranks(3, run) == [(3, 3, 3)] * 3


def test_dropping_a_copy_of_a_handle_leaves_the_handle_alone():
    def run():
        handle = hvd.allreduce_async(torch.ones(1), op=hvd.Sum)
        assert copy.deepcopy(handle) == handle
        return hvd.synchronize(handle).item()

    assert on_ranks(3, run) == [3] * 3


@pytest.mark.parametrize("then", ["another call", "shutdown"])
def test_a_failure_that_nobody_waits_for_is_raised_later(then):
    def run():
        hvd.allreduce_async_(torch.ones(1 + (hvd.rank() == 1)), name="uneven")
        hvd.barrier()
        with pytest.raises(hvd.HorovodInternalError, match=r"never given to synchronize.*uneven"):
            hvd.shutdown() if then == "shutdown" else hvd.allreduce_async(torch.ones(1))

    on_ranks(3, run)
