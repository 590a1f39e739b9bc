import os
import re
import sys
from pathlib import Path

import pytest

from tests.harness import close_pools

pytest.register_assert_rewrite("tests.core.table", "tests.torch.catalogue")

# Importing a framework on every rank is most of the suite's time. Tests that use the same pools of
# ranks therefore have the same `xdist_group` mark, and run one after another in one worker. Any
# other file is a group by itself. These folders have no marks yet; the longest match decides.
_UNMARKED_GROUPS = {
    "torch": ("compression/", "core/test_runtime", "core/test_timeline", "torch/"),
    "adapters": ("adapters/", "compression/test_adapters"),
    "gpu": ("gpu/",),
    "imports": ("torch/test_example.py::test_the_same_script",),
}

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

# What `-m quick` runs in the folders without marks: regular expressions to search for in
# "file::test[parameters]". Most name a test and not its file, so that the file may be renamed.
# Starting ranks costs more than a test on them, so the selection keeps to a few pools.
_QUICK = {
    "adapters": (
        r"clipping_acts_on_the_average\[(?!.*tf-keras)",
        r"accumulation_communicates_only_on_updates\[(pytorch|tensorflow_function|jax)",
        r"fewer_batches_joins\[(pytorch|tensorflow_eager|jax)",
    ),
    "compression": (
        r"residuals_are_fed_back.*(tensorflow_function|jax_jit)",
        "what_was_sent_and_what_is_owed",
        "messages_are_fused",
        r"::test_exact_resume\[",
        "bf16_and_a_pair_of_functions",
    ),
    "core": (
        r"test_transports.*(shm-3|openmpi-2)",
        "the_job_uses_its_transport.*mpich-2",
        r"steady_negotiation.*\[\d\]",
    ),
    "gpu": (r"test_transport.*::test_table\[pretending-(?!allreduce_of_every)",),
    "torch": (
        r"::test_on_ranks\[2-",
        "each_step_reduces_each_gradient_once",
        "more_small_gradients_than",
        "a_checkpoint_loaded_on_rank_0_alone",
        "loss_scaling_closures_hooks",
    ),
}
# `ci/versions` runs these too. They depend on a library's version, and start ranks of their own.
_VERSIONED = {
    "core": ("test_transports.*two-hosts-3", "ml_dtypes_is_imported_only"),
}
_SELECTIONS = [
    (marker, folder, pattern)
    for marker, table in (("quick", _QUICK), ("versioned", _VERSIONED))
    for folder, patterns in table.items()
    for pattern in patterns
]
_TESTS = Path(__file__).parent


def _collects_everything(session):
    config = session.config
    paths = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    is_narrowed = any(config.getoption(name, None) for name in ("lf", "ignore", "ignore_glob"))
    return paths == [_TESTS.resolve()] and not is_narrowed and not session.testsfailed


def _group(item):
    if mark := item.get_closest_marker("xdist_group"):
        return mark.args[0]
    file = item.path.relative_to(_TESTS).as_posix()
    matches = [
        (len(start), group)
        for group, starts in _UNMARKED_GROUPS.items()
        for start in starts
        if f"{file}::{item.name}".startswith(start)
    ]
    return max(matches)[1] if matches else file


def _turn(item):
    group = _group(item)
    return next((at for at, start in enumerate(_ORDER) if group.startswith(start)), len(_ORDER))


def pytest_runtest_teardown(item, nextitem):
    """Ranks that have imported frameworks hold gigabytes, which the other workers need."""
    group = _group(item)
    if not group.endswith(".py") and (nextitem is None or _group(nextitem) != group):
        close_pools()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session, items):
    unused = set(_SELECTIONS)
    for item in items:
        file = item.path.relative_to(_TESTS).as_posix()
        folder, _, name = file.rpartition("/")
        for marker, place, pattern in _SELECTIONS:
            if place == folder and re.search(pattern, f"{name}::{item.name}"):
                item.add_marker(marker)
                unused.discard((marker, place, pattern))
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(_group(item)))
    items.sort(key=_turn)
    if unused and _collects_everything(session):
        raise pytest.UsageError(f"No test matches these patterns in conftest.py: {sorted(unused)}")


@pytest.fixture(scope="session")
def mpich_python():
    """MPICH's wheel and Open MPI's cannot share an environment, so ci/test makes a second one."""
    python = Path(os.environ.get("HVDP_TEST_MPICH", f"{sys.prefix}-mpich"), "bin", "python")
    assert python.exists(), f"{python} is missing; run the tests with ci/test."
    return python
