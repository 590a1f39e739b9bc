"""Scripts pass these arguments by position and by name, so each one is promised for ever."""

import inspect

import pytest

import hvdp.torch as hvd

pytestmark = pytest.mark.xdist_group("torch")

SCALES = "prescale_factor=1.0, postscale_factor=1.0"
REDUCE = f"average=None, name=None, op=None, {SCALES}, process_set=G"
COMPRESSED = f"average=None, name=None, compression=none, op=None, {SCALES}, process_set=G"
SCATTER = f"op=0, process_set=G, {SCALES}"
SIGNATURES = {
    "init": "comm=None, process_sets=None",
    "shutdown is_initialized size rank local_size local_rank cross_size cross_rank": "",
    "mpi_enabled gloo_enabled mpi_threads_supported": "",
    "mpi_built gloo_built nccl_built ddl_built ccl_built cuda_built rocm_built": "verbose=False",
    "ProcessSet": "ranks_or_comm",
    "add_process_set remove_process_set": "process_set",
    "allreduce": f"tensor, {COMPRESSED}",
    "allreduce_ allreduce_async allreduce_async_": f"tensor, {REDUCE}",
    "grouped_allreduce": f"tensors, {COMPRESSED}",
    "grouped_allreduce_ grouped_allreduce_async grouped_allreduce_async_": f"tensors, {REDUCE}",
    "sparse_allreduce_async": "tensor, name, op, process_set=G",
    "allgather allgather_async": "tensor, name=None, process_set=G",
    "grouped_allgather grouped_allgather_async": "tensors, name=None, process_set=G",
    "broadcast broadcast_ broadcast_async broadcast_async_": (
        "tensor, root_rank, name=None, process_set=G"
    ),
    "alltoall alltoall_async": "tensor, splits=None, name=None, process_set=G",
    "reducescatter": f"tensor, name=None, compression=none, {SCATTER}",
    "reducescatter_async": f"tensor, name=None, {SCATTER}",
    "grouped_reducescatter": f"tensors, name=None, compression=none, {SCATTER}",
    "grouped_reducescatter_async": f"tensors, name=None, {SCATTER}",
    "join": "device=-1",
    "barrier": "process_set=G",
    "poll synchronize": "handle",
    "DistributedOptimizer": (
        "optimizer, named_parameters=None, compression=none, backward_passes_per_step=1, op=0, "
        "gradient_predivide_factor=1.0, num_groups=0, groups=None, sparse_as_dense=False, "
        "process_set=G, shard_optimizer=False, shard_gradients=False"
    ),
    "start_timeline": "file_path, mark_cycles=False",
    "stop_timeline": "",
    "broadcast_parameters": "params, root_rank, process_set=G",
    "broadcast_optimizer_state": "optimizer, root_rank, model=None, process_set=G",
    "broadcast_object": "obj, root_rank=0, name=None, process_set=G",
    "allgather_object": "obj, name=None, process_set=G",
    "SyncBatchNorm": "num_features, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True",
}


def spell(parameter):
    if parameter.default is parameter.empty:
        return parameter.name
    short = {id(hvd.global_process_set): "G", id(hvd.Compression.none): "none"}
    return f"{parameter.name}={short.get(id(parameter.default), parameter.default)}"


@pytest.mark.parametrize(
    ("name", "expected"),
    [(name, text) for names, text in SIGNATURES.items() for name in names.split()],
)
def test_signature(name, expected):
    assert name in hvd.__all__
    parameters = dict(inspect.signature(getattr(hvd, name)).parameters)
    if name.removeprefix("grouped_") in ("allgather", "broadcast", "reducescatter"):
        added = parameters.pop("horovod_gradient")
        assert added.kind == added.KEYWORD_ONLY and added.default is False
    assert ", ".join(map(spell, parameters.values())) == expected


def test_the_ops_are_horovods_integers():
    assert (hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product) == tuple(range(6))
