import os
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.core.table", "tests.torch.catalogue")


@pytest.fixture(scope="session")
def mpich_python():
    """MPICH's wheel and Open MPI's cannot share an environment, so ci/test makes a second one."""
    python = Path(os.environ.get("HVDP_TEST_MPICH", f"{sys.prefix}-mpich"), "bin", "python")
    assert python.exists(), f"{python} is missing; run the tests with ci/test."
    return python
