"""The files that each frozen release wrote still open, and mean what they meant."""

import json
import pickle
import re
import shutil

import numpy as np
import pytest

from hvdp import cli
from tests.adapters.support import on_pool
from tests.release.test_surface import every_release_with, releases_with
from tests.release.training import RUNS

pytestmark = pytest.mark.xdist_group("adapters")


def every_run(*kinds):
    cases = [
        pytest.param(release, kind, name, weights, id=f"{release.name}-{name}")
        for release in releases_with("weights.json")
        for kind, runs in json.loads((release / "weights.json").read_text()).items()
        for name, weights in runs.items()
        if kind in kinds
    ]
    return pytest.mark.parametrize(("release", "kind", "name", "weights"), cases)


@every_run("torch", "jax")
def test_resuming_gives_the_weights_that_the_release_went_on_to(
    release, kind, name, weights, tmp_path
):
    folder = shutil.copytree(release, tmp_path / "copy")
    results = on_pool(kind, lambda: RUNS[kind][name](folder, resume=True))
    np.testing.assert_allclose(results, [weights] * 2, atol=1e-5)


def _figures(text):
    """The numbers of each line that has any. The words around them may change."""
    rows = (re.findall(r"\d[\d.,]*\d|\d", line) for line in text.splitlines())
    return [row for row in rows if row]


def _assert_has_figures(text, frozen):
    assert len(_figures(frozen)) > 3
    assert [row for row in _figures(frozen) if row not in _figures(text)] == [], text


@every_release_with("timeline.json")
def test_report_reads_the_timeline(release, tmp_path, capsys):
    page = tmp_path / "page.html"
    assert cli.main(["report", str(release / "timeline.json"), "--html", str(page)]) == 0
    _assert_has_figures(capsys.readouterr().out, (release / "report.txt").read_text())
    assert "2 ranks on 1 host" in page.read_text()


@every_release_with("check.json")
def test_plan_reads_the_report_of_check(release, monkeypatch, capsys):
    command, frozen = (release / "plan.txt").read_text().split("\n", 1)
    # 41a8678 left out what casting to fp16 costs, and added latencies that bytes hide.
    for wrong, right in (
        ("2.97 s  67%  2.03 s", "3.45 s  58%  2.03 s"),
        ("3.91 s  51%  2.06 s  97%  3.23 s", "4.86 s  41%  2.06 s  97%  3.22 s"),
    ):
        frozen = frozen.replace(wrong, right)
    monkeypatch.chdir(release)
    assert cli.main(command.split()[1:]) == 0
    _assert_has_figures(capsys.readouterr().out, frozen)


@pytest.mark.parametrize("module", [b"hvdp.core.evaluation", b"hvdp.adapter.evaluation"])
def test_pickles_of_shards(module):
    stream = pickle.loads(b"c%s\n_stream\n((lI5\naI6\naI7\naI1\nI2\ntR." % module)
    assert list(stream) == [6]
    assert pickle.loads(b"c%s\n_Subset\n." % module)("abc", range(1, 3))[0] == "b"


def test_pickles_of_variables_that_were_tagged():
    assert list(pickle.loads(b"(dV_hvdp_tag\nchvdp.core.pipeline\nTag\n(tRs.")) == ["_hvdp_tag"]
