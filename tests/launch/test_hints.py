"""A script that fails for want of tf-keras or of MPI is told so, and no other script is."""

import os
import runpy
import sys

import pytest

from hvdp.control.process import hints
from tests.adapters.support import POOLS, on_pool
from tests.launch.support import last_line, launch

pytestmark = pytest.mark.xdist_group("adapters")

REMEDY = "hvdp[tf-keras], set TF_USE_LEGACY_KERAS=1"
SETUP = """
import numpy as np, tensorflow as tf
from tensorflow import keras
import horovod.tensorflow.keras as hvd
hvd.init()
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
opt = hvd.DistributedOptimizer(keras.optimizers.Adam())
model.compile(opt, "mse")
plain = keras.optimizers.Adam()  # as beside a tape; a wrapped one has variables() again
x = np.ones((2, 2), "float32")
"""
RANK_0_WAITS = """
import os
if os.environ["HOROVOD_RANK"] == "0":  # which spares it the import of TensorFlow
    from hvdp.core import calls, runtime
    runtime.init()
    calls.barrier()
"""
IN_A_GRAPH = "@tf.function\ndef step():\n    {}\nstep()"
KERAS_2 = [
    "list(plain.variables())",
    IN_A_GRAPH.format("len(plain.variables())"),
    "opt.lr",
    IN_A_GRAPH.format("opt.lr"),
    "opt.minimize",
    "model.compile(opt, 'mse', experimental_run_tf_function=False)",
    "model.fit(x, x, workers=1, verbose=0)",
    "model.fit_generator",
    "model.weights[0].ref()",
    "keras.optimizers.legacy.SGD(0.1)",
    "keras.optimizers.experimental.SGD(0.1)",
    "keras.optimizers.SGD(lr=0.1)",
    "keras.backend.get_value(opt.lr)",
    "keras.backend.set_value(opt.learning_rate, 0.1)",
    "keras.backend.learning_phase()",
    "keras.metrics.Mean().reset_states()",
    "keras.layers.BatchNormalization(fused=False)",
    "keras.callbacks.ModelCheckpoint('checkpoint-{epoch}.ckpt')",
    "from tensorflow.keras.layers.experimental import preprocessing",
]
UNRELATED = [
    "list()()",
    "len(model.variables) + model.layers()",
    IN_A_GRAPH.format("model.layers()"),
    "opt.learningrate",
    "keras.backend.get_valeu",
    "model.lr",
    "type('Adam', (), {})().lr",
    "model.fit(x, x, epoch=2)",
    "'text'.name",
    "raise ValueError('keras is fine, the data is not')",
]


def _outcomes(folder, cases):
    """Whether each case names the remedy; None if it does not fail at all."""
    found = {}
    for index, case in enumerate(cases):
        path = folder / f"case{index}_{os.getpid()}.py"
        path.write_text(SETUP + case + "\n")
        try:
            runpy.run_path(str(path))
            found[case] = None
        except Exception as error:
            found[case] = REMEDY in hints.for_error(error)
    return found


def test_only_what_keras_3_dropped_gets_the_hint(tmp_path):
    expected = dict.fromkeys(KERAS_2, True) | dict.fromkeys(UNRELATED, False)
    assert on_pool("tensorflow", _outcomes, tmp_path, list(expected))[0] == expected


def test_the_remedy_cures_each_of_them(tmp_path):
    expected = dict.fromkeys(KERAS_2) | dict.fromkeys(UNRELATED, False)
    assert on_pool("tf-keras", _outcomes, tmp_path, list(expected))[0] == expected


def test_the_last_line_names_the_remedy(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(RANK_0_WAITS + SETUP + IN_A_GRAPH.format("plain.variables()") + "\n")
    done = launch("-np", 2, sys.executable, script, env=POOLS["tensorflow"][1])
    assert done.returncode == 1 and REMEDY in last_line(done)


@pytest.mark.parametrize(
    ("message", "hinted"),
    [
        ("compile() got an unexpected keyword argument 'experimental_run_tf_function'", True),
        ("'Adam' object has no attribute 'lr'", False),  # which PyTorch's says too
    ],
)
def test_before_init_the_message_alone_decides(message, hinted):
    done = launch("-np", 1, sys.executable, "-c", f"raise TypeError({message!r})")
    assert message in last_line(done) and (REMEDY in last_line(done)) == hinted


@pytest.mark.parametrize(
    ("start", "handler", "hinted"),
    [
        ("hvdp.core.runtime.init()", "raise RuntimeError('cannot run in parallel') from e", True),
        ("", "raise SystemExit('Please install mpi4py')", True),
        ("hvdp.core.runtime.init()", "raise ValueError('a bad batch')", False),
    ],
)
def test_a_library_that_rewords_the_refusal_of_mpi4py_keeps_the_remedy(start, handler, hinted):
    script = f"import hvdp.core.runtime\n{start}\ntry: from mpi4py import MPI\n"
    done = launch("-np", 2, sys.executable, "-c", f"{script}except ImportError as e: {handler}")
    assert done.returncode == 1 and ("horovodrun --mpi" in last_line(done)) == hinted


def test_the_remedy_for_a_missing_mpi4py_is_to_install_it(monkeypatch):
    assert hints.for_message("A ProcessSet takes ranks or an mpi4py communicator") == ""
    assert "horovodrun --mpi" in hints.for_message("mpi4py is not installed")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert "hvdp[openmpi]" in hints.for_message("mpi4py is not installed")
