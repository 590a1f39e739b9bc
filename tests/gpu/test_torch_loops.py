"""A selection of `python -m tests.gpu.all_loops`."""

import pytest

from tests.gpu import all_loops

pytestmark = pytest.mark.xdist_group("gpu")

CASES = {name: case for name, *case in all_loops.cases(range(40))}
SELECTED = [
    "every_way_of_clearing Sum",
    "every_way_of_clearing shard_gradients Sum",
    "a_head_for_each_rank_and_one_for_nobody shard_gradients",
    "a_rank_with_no_backward_pass backend",
    "reentrant_checkpoints Average",
    "a_backward_pass_that_raises_and_is_retried Average",
    "kept_gradients_are_not_overwritten Average",
    "sparse_gradients_sent_dense one-bucket",
    "complex_and_transposed_and_empty_parameters shard_gradients",
    "add_count none shard_gradients fp16",
    "seed 10 plain",
    "seed 35 plain",
    "seed 10 shard_gradients",
    "seed 34 shard_gradients",
]


@pytest.mark.parametrize("name", SELECTED)
def test_loop_on_gpus_matches_one_process(gpus, name):
    function, arguments, options = CASES[name]
    function(gpus, 3, *arguments, **options)
