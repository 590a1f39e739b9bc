"""A release's names and checkpoints for Lightning and transformers, on ranks that have those."""

import shutil

import numpy as np
import pytest

from tests.backend.support import on_group
from tests.backend.test_trainers import fresh_accelerate
from tests.harness import on_ranks
from tests.release import surface
from tests.release.test_files import every_run
from tests.release.test_surface import TRAINERS, sections
from tests.release.training import RUNS

pytestmark = pytest.mark.xdist_group("trainers")


@sections("names.json", lambda module: module in TRAINERS)
def test_public_names_keep_their_arguments(release, key, frozen):
    assert frozen and on_ranks(2, surface.broken_names, key, frozen) == [{}, {}]


@every_run("trainers")
def test_resuming_gives_the_weights_that_the_release_went_on_to(
    release, kind, name, weights, tmp_path
):
    folder = shutil.copytree(release, tmp_path / "copy")

    def resume():
        with fresh_accelerate():
            return RUNS[kind][name](folder, resume=True)

    np.testing.assert_allclose(on_group(2, resume), [weights] * 2, atol=1e-5)
