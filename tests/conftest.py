import os
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.core.table", "tests.torch.catalogue")

# Importing a framework on every rank is most of the suite's time. Files that use the same pools of
# ranks therefore run one after another in one worker.
_SHARING_POOLS = {
    "adapters": (
        "adapters/",
        "compression/test_adapters",
        "jax/",
        "keras/",
        "launch/test_hints",
        "large_batch/test_evaluation",
        "large_batch/test_keras",
        "release/",
        "tensorflow/test_collectives",
        "tensorflow/test_tapes",
    ),
    "gpu": ("diagnostics/test_check", "gpu/"),
    "torch": (
        "compression/",
        "core/test_runtime",
        "core/test_timeline",
        "elastic/test_state",
        "large_batch/",
        "torch/",
    ),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        file = item.path.relative_to(Path(__file__).parent).as_posix()
        groups = (name for name, starts in _SHARING_POOLS.items() if file.startswith(starts))
        item.add_marker(pytest.mark.xdist_group(next(groups, file)))


@pytest.fixture(scope="session")
def mpich_python():
    """MPICH's wheel and Open MPI's cannot share an environment, so ci/test makes a second one."""
    python = Path(os.environ.get("HVDP_TEST_MPICH", f"{sys.prefix}-mpich"), "bin", "python")
    assert python.exists(), f"{python} is missing; run the tests with ci/test."
    return python
