"""Random training loops give one process's weights."""

import pytest

from tests.torch import generator

pytestmark = pytest.mark.xdist_group("torch")


@pytest.mark.parametrize("job", range(len(generator.JOBS)))
@pytest.mark.parametrize("first", [0, 40])
def test_generated_loops_match_one_process(first, job):
    for seed in range(first + job, first + 40, len(generator.JOBS)):
        generator.check_seed(seed)


@pytest.mark.parametrize("seed", [577, 1188, 1534])
def test_seeds_that_long_runs_have_found(seed):
    generator.check_seed(seed)
