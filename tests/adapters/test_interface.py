"""What an adapter gets from the shared code, and what it must say about private names."""

import ast
import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest

from hvdp.adapter import basics
from tests.adapters import numpy_adapter as hvd
from tests.adapters.support import all_close, ranks

pytestmark = pytest.mark.xdist_group("adapters")


def test_a_whole_adapter_is_small_and_stays_above_the_core():
    source = Path(hvd.__file__).read_text()
    nodes = list(ast.walk(ast.parse(source)))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {module.split(".")[1] for module in modules} == {"adapter", "compression", "gradients"}
    assert len(source.splitlines()) < 150
    assert set(basics.__all__) <= set(dir(hvd))


@ranks
def test_it_gets_the_collectives_and_their_gradient_rules():
    """On three ranks, whose values 1, 2 and 3 average 2 and add up to 6."""
    rank = hvd.rank()

    def check(result, expected, upstream, gradient):
        found = [result, *hvd.FRAMEWORK.rule(np.broadcast_to(upstream, result.shape) * (rank + 1))]
        assert [each.tolist() for each in found] == [expected, gradient]

    def mine(count):
        return np.full(count, rank + 1.0)

    check(hvd.allreduce(mine(1), hvd.Sum), [6], 1.0, [6])
    gathered = hvd.allgather(mine(rank + 1))
    check(gathered, [1, 2, 2, 3, 3, 3], np.arange(6.0), [[0], [6, 12], [18, 24, 30]][rank])
    check(hvd.broadcast(mine(1), 1), [2], 1.0, [6 * (rank == 1)])
    check(hvd.alltoall(mine(4), [0, 1, 2]), np.repeat([1, 2, 3], rank).tolist(), 1.0, [2, 3, 3, 0])
    check(hvd.reducescatter(mine(4), hvd.Sum), [6] * (2 if rank == 0 else 1), 1.0, [1, 1, 2, 3])
    all_close([hvd.allreduce(mine(1) / 3, compression=hvd.Compression.fp16)], [2 / 3], 1e-3)


def load_anew(module):
    spec = importlib.util.find_spec(module)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.mark.parametrize(
    ("pool", "owner", "name", "message"),
    [
        ("jax", "jax._src.dispatch", "runtime_tokens", r"JAX \d.*runtime_tokens.*has failed"),
        (
            "tensorflow",
            "tensorflow.python.eager.record",
            "record_operation",
            r"TensorFlow \d.*record_operation.*forward-mode",
        ),
    ],
)
@ranks
def test_a_missing_private_name_stops_the_import(pool, owner, name, message):
    importlib.import_module(f"hvdp.{pool}")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(sys.modules[owner], name)
        with pytest.raises(
            ImportError, match=rf"hvdp does not work with {message}.*install \w+ \d"
        ):
            load_anew(f"hvdp.{pool}.compat")


@ranks
def test_what_tensorflow_would_lose_silently_is_an_error():
    import tensorflow as tf

    import hvdp.tensorflow as hvd
    from hvdp.tensorflow import compat

    with tf.Graph().as_default() as graph:
        del graph.experimental_acd_manager
        with pytest.raises(ImportError, match="trace in different orders"):
            hvd.allreduce(1.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf.raw_ops, "Snapshot", lambda input: input)
        compat._require_copying_snapshot.cache_clear()
        with pytest.raises(ImportError, match="reducing gradients in place"):
            compat.exclusive(tf.ones(2))
    variable = tf.keras.Variable(1.0)
    del vars(variable)["_value"]
    with pytest.raises(ImportError, match=r"Keras \d.*Variable._value"):
        hvd.broadcast_([variable], 0)
