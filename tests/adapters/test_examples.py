import re

import pytest

from tests.adapters.support import on_pool
from tests.harness import run_example

pytestmark = pytest.mark.xdist_group("adapters")


@pytest.mark.parametrize(
    ("name", "pool"), [("tensorflow", "tensorflow"), ("keras", "torch"), ("jax", "jax")]
)
def test_the_digits_are_learned(name, pool):
    first, *others = on_pool(pool, run_example, f"{name}_digits.py", "--epochs", 8)
    assert float(re.search(r"Test accuracy with \d rank\(s\): ([\d.]+)%", first)[1]) > 90
    assert not any(others)
