"""The names, argument orders and defaults that scripts written for Horovod rely on."""

import importlib
import inspect
import subprocess
import sys
from operator import attrgetter

import horovod.keras
import horovod.tensorflow as hvd
import horovod.tensorflow.keras
import pytest
import tensorflow as tf

from hvdp.adapter import basics

DEVICES = "device_dense='', device_sparse='', compression=NONE"
FACTORS = "prescale_factor=1.0, postscale_factor=1.0"
NAMING = "name=None, ignore_name_scope=False, process_set=G"
TAPE = (
    f"gradtape, {DEVICES}, sparse_as_dense=False, op=0, gradient_predivide_factor=1.0, "
    "num_groups=0, groups=None, process_set=G"
)
KERAS = (
    f"optimizer, name=None, {DEVICES}, sparse_as_dense=False, gradient_predivide_factor=1.0, op=0"
)
PASSES = "backward_passes_per_step=1, average_aggregated_gradients=False"
GROUPS = "num_groups=0, groups=None"
SCALE = "scale_local_gradients=True"

TENSORFLOW = {
    "allreduce": f"tensor, average=None, {DEVICES}, op=None, {FACTORS}, name=None, "
    "process_set=G, ignore_name_scope=False",
    "grouped_allreduce": f"tensors, average=None, {DEVICES}, op=None, {FACTORS}, "
    "process_set=G, ignore_name_scope=False, name=None",
    "allgather": f"tensor, {NAMING}",
    "grouped_allgather": f"tensors, {NAMING}",
    "broadcast": f"tensor, root_rank, {NAMING}",
    "broadcast_": "variables, root_rank, name=None, process_set=G",
    "alltoall": f"tensor, splits=None, {NAMING}",
    "reducescatter": "tensor, device_dense='', compression=NONE, op=0, name=None, process_set=G, "
    f"ignore_name_scope=False, {FACTORS}",
    "grouped_reducescatter": "tensors, device_dense='', compression=NONE, op=0, process_set=G, "
    + FACTORS,
    "join": "",
    "size_op": "process_set_id=0, name=None",
    "rank_op": "name=None",
    "local_size_op": "name=None",
    "local_rank_op": "name=None",
    "process_set_included_op": "process_set_id=0, name=None",
    "broadcast_variables": "variables, root_rank, process_set=G, inplace=False",
    "broadcast_global_variables": "root_rank",
    "BroadcastGlobalVariablesHook": "root_rank, device=''",
    "broadcast_object": "obj, root_rank=0, session=None, name=None, process_set=G",
    "broadcast_object_fn": "root_rank=0, session=None, name=None, process_set=G",
    "allgather_object": "obj, session=None, name=None, process_set=G",
    "SyncBatchNormalization.__init__": "self, fused=False, **kwargs",
    "DistributedGradientTape": f"{TAPE}, {SCALE}",
    "PartialDistributedGradientTape": f"{TAPE}, local_layers=None, {SCALE}",
    "DistributedOptimizer": f"optimizer, name=None, use_locking=False, {DEVICES}, "
    "sparse_as_dense=False, backward_passes_per_step=1, op=0, gradient_predivide_factor=1.0, "
    f"average_aggregated_gradients=False, {GROUPS}, process_set=G, {SCALE}",
    "mpi_ops._allreduce": f"tensor, name=None, op=1, {FACTORS}, ignore_name_scope=False, "
    "process_set=G",
}
BOTH_KERAS = {
    "PartialDistributedOptimizer": f"{KERAS}, {PASSES}, groups=None, process_set=G, "
    f"local_layers=None, {SCALE}",
    "allreduce": f"value, name=None, average=None, {FACTORS}, op=None, compression=NONE",
    "allgather": "value, name=None",
    "broadcast": "value, root_rank, name=None",
    "reducescatter": "value, name=None, op=0",
    "broadcast_global_variables": "root_rank",
    "load_model": "filepath, custom_optimizers=None, custom_objects=None, compression=NONE, "
    "legacy_opts=False",
    "callbacks.BroadcastGlobalVariablesCallback": "root_rank, device='', local_variables=None",
    "callbacks.MetricAverageCallback": "device=''",
    "callbacks.LearningRateScheduleCallback": "initial_lr, multiplier, start_epoch=0, "
    "end_epoch=None, staircase=True, momentum_correction=True, steps_per_epoch=None",
    "callbacks.LearningRateWarmupCallback": "initial_lr, warmup_epochs=5, "
    "momentum_correction=True, steps_per_epoch=None, verbose=0",
    "callbacks.BestModelCheckpoint": "monitor='val_loss', verbose=0, save_weights_only=False, "
    "mode='auto', save_freq='epoch'",
}
SIGNATURES = {
    hvd: TENSORFLOW,
    horovod.keras: {**BOTH_KERAS, "DistributedOptimizer": f"{KERAS}, {GROUPS}"},
    horovod.tensorflow.keras: {
        **BOTH_KERAS,
        "DistributedOptimizer": f"{KERAS}, {PASSES}, {GROUPS}, process_set=G, {SCALE}",
    },
}


def written(function):
    """Arguments that can only be given by keyword are hvdp's additions."""
    parameters = inspect.signature(function).parameters.values()
    text = ", ".join(
        str(each.replace(annotation=each.empty))
        for each in parameters
        if each.kind != each.KEYWORD_ONLY
    )
    return text.replace(repr(hvd.global_process_set), "G").replace(
        repr(hvd.Compression.none), "NONE"
    )


@pytest.mark.parametrize("module", SIGNATURES, ids=lambda module: module.__name__)
def test_signatures(module):
    expected = SIGNATURES[module]
    assert {name: written(attrgetter(name)(module)) for name in expected} == expected
    public = {name for name in expected if "." not in name}
    assert {*basics.__all__, "Compression", *public} <= set(module.__all__)


def test_the_tapes_methods():
    tape = hvd.DistributedGradientTape(tf.GradientTape())
    expected = "target, sources, output_gradients=None, use_generic_names=False"
    assert written(tape.gradient) == written(tape.get_local_and_global_gradients) == expected
    assert written(tape.register_local_source) == "var"


def test_module_paths():
    paths = {
        "tensorflow.mpi_ops": "init Sum size_op rank_op allgather grouped_allgather broadcast "
        "broadcast_ alltoall join ProcessSet is_homogeneous",
        "tensorflow.functions": "broadcast_variables broadcast_object broadcast_object_fn "
        "allgather_object",
        "tensorflow.compression": "Compression Compressor NoneCompressor FP16Compressor",
        "tensorflow.sync_batch_norm": "SyncBatchNormalization",
        "tensorflow.keras.callbacks": "MetricAverageCallback",
        "keras.callbacks": "MetricAverageCallback",
        "jax": "init allreduce broadcast_parameters DistributedOptimizer",
    }
    for path, names in paths.items():
        module = importlib.import_module(f"horovod.{path}")
        assert module is sys.modules[f"hvdp.{path}"]
        assert set(names.split()) <= set(module.__all__)


@pytest.mark.parametrize("name", ["tensorflow", "keras", "jax"])
def test_a_missing_framework_names_the_extra(name):
    code = f"import sys; sys.modules[{name!r}] = None; import horovod.{name}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ModuleNotFoundError" in done.stderr and f"hvdp[{name}]" in done.stderr
