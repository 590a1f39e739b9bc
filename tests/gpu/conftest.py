import functools
import importlib.util
import os

import pytest

from hvdp.transport.cuda import gpu_count
from tests.gpu import cards, ranks, stand_in


@pytest.fixture(scope="session")
def pretending(tmp_path_factory):
    """`on_ranks` for ranks that each have a pretend GPU, and the stand-in as their NCCL."""
    # Each file that imports this fixture gets its own. With one folder they still share ranks.
    folder = tmp_path_factory.getbasetemp() / "stand-in"
    if not folder.exists():
        folder.mkdir()
        stand_in.build(folder)
    run = functools.partial(ranks.on_pretend_gpus, folder)
    run.cards = 8
    return run


@pytest.fixture
def real(request):
    """The same on real GPUs, which ranks share through NCCL if there are too few."""
    if folder := os.environ.get(cards.STAND_IN):  # set by `ci/gpu --rehearse`
        run = functools.partial(ranks.on_pretend_gpus, folder, one_card=True)
        run.cards = 1
    else:
        run = functools.partial(ranks.on_real_gpus)
        run.cards = gpu_count()
    if not run.cards:
        pytest.skip("this machine has no NVIDIA GPU")
    for framework in ("tensorflow", "jax"):
        if framework in request.node.name and not importlib.util.find_spec(framework):
            pytest.skip(f"{framework} is not installed")
    return run


@pytest.fixture(params=["pretending", pytest.param("real", marks=pytest.mark.gpu)])
def gpus(request):
    return request.getfixturevalue(request.param)
