"""The tutorial's scripts, as they stand on its page."""

import re
import sys

import pytest

from tests.harness import ROOT, run_command

SIGNAL_RANK_1_IN_THE_SECOND_EPOCH = """
import itertools, os, runpy, signal
from torch.optim.optimizer import register_optimizer_step_post_hook

def count(*_, steps=itertools.count(1)):
    if next(steps) == 21 and os.environ["HOROVOD_RANK"] == "1":
        signal.raise_signal(signal.SIGTERM)

register_optimizer_step_post_hook(count)
runpy.run_path("train.py")
"""


def test_a_job_on_two_hosts_stops_and_resumes_to_one_processs_loss(cluster, tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    plain, added, resumable = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert set(added.splitlines()) <= set(resumable.splitlines())
    (tmp_path / "train.py").write_text(resumable)
    words = (sys.executable, "-c", SIGNAL_RANK_1_IN_THE_SECOND_EPOCH)
    stopped = cluster.horovodrun([1, 1, 0], *words, cwd=tmp_path, timeout=240)
    assert (stopped.returncode, stopped.stdout) == (143, ""), stopped.stderr
    assert (tmp_path / "run.pt").exists()
    # One interpreter runs both, since importing PyTorch is most of their time.
    done = run_command([sys.executable, "-c", f"{plain}\n{resumable}\nprint(saved)"], cwd=tmp_path)
    assert "{'epoch': 1}" in done.stdout, done.stderr
    alone, resumed = map(float, re.findall(r"loss (\S+)", done.stdout))
    assert resumed == pytest.approx(alone, abs=1.1e-4) and alone < 0.5
