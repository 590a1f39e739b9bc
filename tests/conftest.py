import os
import sys
from pathlib import Path

import pytest

from tests.harness import close_pools

pytest.register_assert_rewrite("tests.core.table", "tests.torch.catalogue")

# Importing a framework on every rank is most of the suite's time. Tests that use the same pools of
# ranks therefore have the same `xdist_group` mark, and run one after another in one worker. Any
# other file is a group by itself.

# Workers take the groups in this order, and then the rest, which are short. The two longest start
# at once. Beside them run the tests that mostly wait, so that no core is idle meanwhile.
_ORDER = (
    "torch",
    "adapters",
    "diagnostics/test_hangs",
    "elastic/test_faults",
    "elastic/test_hosts",
    "elastic/test_launcher",
    "hosts/",
    "launch/test_signals",
    "launch/test_debugger",
    "launch/test_one_host",
    "launch/test_other_launchers",
    "test_install",
    "trainers",
    "elastic/test_frameworks",
    "gpu",
    "core/test_transports",
    "imports",
    "tensorflow/test_deepxde",
)

_TESTS = Path(__file__).parent


def _group(item):
    mark = item.get_closest_marker("xdist_group")
    return mark.args[0] if mark else item.path.relative_to(_TESTS).as_posix()


def _turn(item):
    group = _group(item)
    return next((at for at, start in enumerate(_ORDER) if group.startswith(start)), len(_ORDER))


def pytest_runtest_teardown(item, nextitem):
    """Ranks that have imported frameworks hold gigabytes, which the other workers need."""
    group = _group(item)
    if not group.endswith(".py") and (nextitem is None or _group(nextitem) != group):
        close_pools()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(_group(item)))
    items.sort(key=_turn)


@pytest.fixture(scope="session")
def mpich_python():
    """MPICH's wheel and Open MPI's cannot share an environment, so ci/test makes a second one."""
    python = Path(os.environ.get("HVDP_TEST_MPICH", f"{sys.prefix}-mpich"), "bin", "python")
    assert python.exists(), f"{python} is missing; run the tests with ci/test."
    return python
