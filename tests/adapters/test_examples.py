import re
import runpy
import sys
from contextlib import redirect_stdout
from io import StringIO
from unittest import mock

import pytest

from tests.adapters.support import on_pool
from tests.harness import ROOT


def run_example(name):
    path = str(ROOT / "examples" / f"{name}_digits.py")
    with (
        mock.patch.object(sys, "argv", [path, "--epochs", "8"]),
        redirect_stdout(StringIO()) as out,
    ):
        runpy.run_path(path, run_name="__main__")
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "pool"), [("tensorflow", "tensorflow"), ("keras", "torch"), ("jax", "jax")]
)
def test_the_digits_are_learned(name, pool):
    first, *others = on_pool(pool, run_example, name)
    assert float(re.search(r"Test accuracy with \d rank\(s\): ([\d.]+)%", first)[1]) > 90
    assert not any(others)
