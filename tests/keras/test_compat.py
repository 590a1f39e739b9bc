"""Keras's private names are used in one file, and one that is missing fails loudly."""

import ast
import re
from contextlib import contextmanager

import pytest

import hvdp.keras as hvd
from hvdp.keras.backend import keras
from tests.adapters import support
from tests.adapters.support import my_batches, ranks
from tests.adapters.trainers import fit, keras_model
from tests.harness import ROOT

pytestmark = pytest.mark.xdist_group("adapters")


def test_only_compat_uses_private_names_of_keras():
    files = {*(ROOT / "hvdp/keras").rglob("*.py"), *(ROOT / "hvdp/tensorflow/keras").glob("*.py")}
    found = []
    for path in files - {ROOT / "hvdp/keras/compat.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in (
                "self",
                "super()",
            ):
                found.append(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                found.append(node.value)
            elif isinstance(node, ast.ImportFrom):
                assert ".src" not in node.module
    private = {name for name in found if re.fullmatch(r"_(?!hvdp)[a-z]\w+", name)}
    assert private == {"_compression", "_in_epoch", "_track_defaults"}  # of hvdp's elastic state


@contextmanager
def without(kind, name):
    with pytest.MonkeyPatch.context() as patch:
        for base in kind.__mro__:
            if name in vars(base):
                patch.delattr(base, name)
        yield


def fails(name, feature):
    version = re.escape(keras.__version__)
    words = rf"(?i)keras {version}, which lacks \w+\.{name}\..*{feature}.*install \S*keras \d"
    return pytest.raises(ImportError, match=words)


@ranks
def test_without_its_hook_batch_normalisation_is_not_left_local(pool):
    with without(keras.layers.BatchNormalization, "_moments"):
        with fails("_moments", "synchronised batch normalisation"):
            hvd.SyncBatchNormalization()
        if pool in ("tensorflow", "tf-keras"):
            model = keras.Sequential([keras.layers.BatchNormalization(synchronized=True)])
            model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
            with fails("_moments", "synchronised batch normalisation"):
                model.make_train_function()


@ranks
def test_without_its_hook_weights_are_not_decayed_twice(pool):
    with without(keras.optimizers.Optimizer, "_apply_weight_decay"):
        for kind in (hvd.LARS, hvd.LAMB):
            with fails("_apply_weight_decay", "LARS and LAMB"):
                kind(0.1, weight_decay=0.1)


@support.both_packages
@ranks
def test_momentum_correction_is_not_skipped(pool):
    model = keras_model(support.weights())
    model.compile(hvd.DistributedOptimizer(keras.optimizers.RMSprop(0.1, momentum=0.9)), "mse")
    fit(model, my_batches(1))
    schedule = hvd.callbacks.LearningRateScheduleCallback(0.05, 1.0)
    schedule.set_model(model)
    del vars(model.optimizer)["_momentums"]
    with fails("_momentums", "momentum_correction"):
        schedule.on_batch_begin(0)


@ranks(pool="jax")
def test_a_commit_on_jax_does_not_take_stale_weights():
    model = keras_model(support.weights())
    with without(keras.Model, "jax_state_sync"), fails("jax_state_sync", "committing"):
        hvd.elastic.KerasState(model)
