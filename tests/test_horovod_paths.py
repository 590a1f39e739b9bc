"""The `horovod` alias, and the modules that exist only because Horovod has them."""

import importlib
import os
import sys
import threading
from itertools import islice

import pytest

import horovod
from hvdp.common import util
from hvdp.data import AsyncDataLoaderMixin, BaseDataLoader
from tests.harness import run_command

PATHS = {
    "torch": "DistributedOptimizer mpi_ops compression optimizer functions HorovodInternalError",
    "torch.mpi_ops": "init Sum ProcessSet allreduce poll synchronize is_homogeneous join barrier",
    "torch.optimizer": "DistributedOptimizer",
    "torch.functions": (
        "broadcast_parameters broadcast_optimizer_state broadcast_object allgather_object"
    ),
    "torch.compression": "Compression Compressor NoneCompressor FP16Compressor",
    "torch.sync_batch_norm": "SyncBatchNorm",
    "common.exceptions": "HorovodInternalError HostsUpdatedInterrupt HorovodVersionMismatchError",
    "common.process_sets": "ProcessSet global_process_set add_process_set remove_process_set",
    "common.util": "mpi_built gloo_built nccl_built ddl_built ccl_built gpu_available",
    "data": "BaseDataLoader AsyncDataLoaderMixin",
    "runner": "run",
    "runner.launch": "run_commandline parse_args",
    "runner.common.util.env": "get_env_rank_and_size",
    "runner.common.util.hosts": "parse_hosts get_host_assignments HostInfo SlotInfo",
    "runner.common.util.secret": "make_secret_key",
    "runner.common.util.timeout": "Timeout",
}


@pytest.mark.parametrize("path", PATHS)
def test_each_path_is_hvdps_own_module(path):
    module = importlib.import_module(f"horovod.{path}")
    assert module is importlib.import_module(f"hvdp.{path}")
    assert module.__spec__.name == f"hvdp.{path}"
    assert [name for name in PATHS[path].split() if not hasattr(module, name)] == []


def test_the_top_level():
    assert horovod.__version__ == "0.28.1"
    assert horovod.run is importlib.import_module("horovod.runner").run
    for missing in ("horovod.run.runner", "horovod.nothing", "horovod.torch.nothing"):
        with pytest.raises(ImportError):
            importlib.import_module(missing)
    result = run_command([sys.executable, "-m", "horovod.runner.launch", "-np", 1, "echo", "hello"])
    assert result.stdout == "[0]<stdout>:hello\n"


@pytest.mark.parametrize("path", ["mxnet", "spark", "spark.keras"])
def test_what_is_not_offered_says_so(path):
    with pytest.raises(ImportError, match="is not offered by hvdp"):
        importlib.import_module(f"horovod.{path}")


def test_util(monkeypatch):
    assert util.split_list(list(range(5)), 3) == [[0, 1], [2, 3], [4]]
    assert [n for n in range(10) if util.num_rank_is_power_2(n)] == [1, 2, 4, 8]
    assert util.extension_available("torch") and not util.extension_available("mxnet")
    assert not util.gpu_available("mxnet")
    util.check_extension("horovod.torch", "HOROVOD_WITH_PYTORCH", __file__, "mpi_lib_v2")
    with pytest.raises(ImportError, match="mxnet"):
        util.check_extension("horovod.mxnet", "HOROVOD_WITH_MXNET", __file__)
    monkeypatch.setenv("HVDP_A", "old")
    with util.env(HVDP_A="a", HVDP_B="b", HVDP_C=None):
        assert [os.environ.get(f"HVDP_{name}") for name in "ABC"] == ["a", "b", None]
    assert [os.environ.get(f"HVDP_{name}") for name in "ABC"] == ["old", None, None]


class Numbers(BaseDataLoader):
    def __init__(self, values):
        self.values, self.readers = values, set()

    def _iterate(self):
        self.readers.add(threading.current_thread())
        return (6 // value for value in self.values)

    def _process_batch(self, batch):
        return -batch


class Prefetched(AsyncDataLoaderMixin, Numbers):
    pass


@pytest.mark.parametrize("queue_size", [0, 1, 64])
def test_data_loaders(queue_size):
    assert list(iter(Numbers([1, 2]))) == [-6, -3]
    loader = Prefetched(queue_size, values=[1, 2, 3])
    assert [[*iter(loader)] for _ in range(3)] == [[-6, -3, -2]] * 3
    loader.close_async_loader()
    (reader,) = loader.readers
    assert (reader is threading.current_thread()) == reader.is_alive() == (queue_size == 0)
    broken = Prefetched(queue_size, values=[1, 0])
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            list(iter(broken))


@pytest.mark.parametrize("queue_size", [0, 1, 64])
def test_a_loader_reads_each_epoch_as_it_is_set_when_the_loop_begins(queue_size):
    loader = Prefetched(queue_size, values=[])
    for values in ([1, 2], [3, 6], [2, 1]):
        loader.values = values
        assert list(islice(loader, 2)) == [-6 // value for value in values]  # it never sees the end
    loader.close_async_loader()


def test_batches_that_were_read_ahead_are_not_lost():
    loader = Prefetched(values=iter([1, 2, 3]))
    assert [next(iter(loader)), *iter(loader)] == [-6, -3, -2]
    loader.close_async_loader()
