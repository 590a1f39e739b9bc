import os
import re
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
    "gpu": ("backend/test_gpu", "diagnostics/test_check", "gpu/"),
    "torch": (
        "backend/",
        "compression/",
        "core/test_runtime",
        "core/test_timeline",
        "elastic/test_state",
        "large_batch/",
        "lightning/",
        "torch/",
    ),
}

# What `-m quick` runs: for each folder, regular expressions that are searched for in
# "file::test[parameters]". Most name a test and not its file, so that the file may be renamed.
# Starting ranks costs more than a test on them, so the selection keeps to a few pools.
_QUICK = {
    "": ("import_circle",),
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
        r"test_transports.*(shm-3|openmpi-2|two-hosts-3)",
        "the_job_uses_its_transport.*mpich-2",
        r"steady_negotiation.*\[\d\]",
        "ml_dtypes_is_imported_only",
    ),
    "diagnostics": ("each_kind_of_advice", "seven_billion", "every_quoted_message"),
    "elastic": (r"a_death_in_every_phase\[0", "a_script_as_people_write_it", "values_are_rolled"),
    "gpu": (r"test_transport.*::test_table\[pretending-(?!allreduce_of_every)",),
    "launch": (
        "ranks_know_their_places",
        "the_last_line_names_the_failure",
        r"through_the_matching_mpirun\[Open",
        "closures_travel",
    ),
    "tensorflow": (r"allreduce_ops_and_types\[traced", "rows_move_between_ranks"),
    "torch": (
        r"::test_on_ranks\[2-",
        "each_step_reduces_each_gradient_once",
        "more_small_gradients_than",
        "a_checkpoint_loaded_on_rank_0_alone",
        "loss_scaling_closures_hooks",
    ),
}
_TESTS = Path(__file__).parent


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: a broad selection that takes under three minutes")


def _collects_everything(session):
    config = session.config
    paths = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    is_narrowed = any(config.getoption(name, None) for name in ("lf", "ignore", "ignore_glob"))
    return paths == [_TESTS.resolve()] and not is_narrowed and not session.testsfailed


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session, items):
    unused = {(folder, pattern) for folder, patterns in _QUICK.items() for pattern in patterns}
    for item in items:
        file = item.path.relative_to(_TESTS).as_posix()
        folder, _, name = file.rpartition("/")
        for pattern in _QUICK.get(folder, ()):
            if re.search(pattern, f"{name}::{item.name}"):
                item.add_marker(pytest.mark.quick)
                unused.discard((folder, pattern))
        groups = (name for name, starts in _SHARING_POOLS.items() if file.startswith(starts))
        item.add_marker(pytest.mark.xdist_group(next(groups, file)))
    if unused and _collects_everything(session):
        raise pytest.UsageError(f"No test matches these in conftest's _QUICK: {sorted(unused)}")


@pytest.fixture(scope="session")
def mpich_python():
    """MPICH's wheel and Open MPI's cannot share an environment, so ci/test makes a second one."""
    python = Path(os.environ.get("HVDP_TEST_MPICH", f"{sys.prefix}-mpich"), "bin", "python")
    assert python.exists(), f"{python} is missing; run the tests with ci/test."
    return python
