"""LARS, LAMB and the warm-up on each backend of Keras 3 and on tf-keras, against optax and timm."""

import importlib

import numpy as np
import pytest

from hvdp.core import runtime
from tests.adapters.support import POOLS, on_pool
from tests.large_batch import oracles
from tests.large_batch.test_torch import timm_module, train

pytestmark = pytest.mark.xdist_group("adapters")


def timm_lars(params):
    named = dict(zip(oracles.SHAPES, params, strict=True))
    exempt = {"params": [named.pop("bias"), named.pop("kernel")], "weight_decay": 0}
    options = {"momentum": 0.9, "weight_decay": 0.1, "trust_coeff": 0.02, "eps": 0}
    return timm_module("lars").Lars([{"params": list(named.values())}, exempt], 0.3, **options)


@pytest.mark.parametrize("pool", POOLS)
def test_optimizers_and_schedule(pool, tmp_path):
    def run():
        if runtime.rank() == 0:
            return importlib.import_module("tests.large_batch.keras_checks").results(tmp_path)

    results = on_pool(pool, run)[0]
    oracles.assert_same(results["lars"], oracles.optax_lars())
    oracles.assert_same(results["lamb"], oracles.optax_lamb())
    oracles.assert_same(results["lars with decay"], train(timm_lars, schedule=False))
    assert results["rates"] == pytest.approx([0.5, 1, 1.5, 2, 1, 0.5])
    for continued, loaded in results["resumed"]:
        np.testing.assert_equal(loaded, continued)
