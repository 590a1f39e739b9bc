import functools

import pytest

from tests.gpu import ranks, stand_in


@pytest.fixture(scope="session")
def pretending(tmp_path_factory):
    """`on_ranks` for ranks that each have a pretend GPU, and the stand-in as their NCCL."""
    folder = tmp_path_factory.mktemp("stand-in")
    stand_in.build(folder)
    return functools.partial(ranks.on_pretend_gpus, folder)
