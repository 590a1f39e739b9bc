import functools

import pytest

from hvdp.transport.cuda import gpu_count
from tests.gpu import ranks, stand_in


@pytest.fixture(scope="session")
def pretending(tmp_path_factory):
    """`on_ranks` for ranks that each have a pretend GPU, and the stand-in as their NCCL."""
    folder = tmp_path_factory.mktemp("stand-in")
    stand_in.build(folder)
    run = functools.partial(ranks.on_pretend_gpus, folder)
    run.count = 8
    return run


@pytest.fixture(scope="session")
def real():
    """The same on real GPUs, which ranks share if there are too few."""
    run = functools.partial(ranks.on_real_gpus)
    run.count = gpu_count()
    if not run.count:
        pytest.skip("this machine has no NVIDIA GPU")
    return run


@pytest.fixture(scope="session", params=["pretending", pytest.param("real", marks=pytest.mark.gpu)])
def gpus(request):
    return request.getfixturevalue(request.param)
