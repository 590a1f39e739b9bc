import re
import sys
from pathlib import Path

import pytest
import torch

from tests.harness import ROOT, horovodrun, on_ranks, run_command, run_example


def train(launcher, folder, *arguments, python=sys.executable):
    command = [*launcher, python, ROOT / "examples/pytorch_digits.py", *arguments]
    result = run_command(command, cwd=folder, env={"HOROVOD_LOG_LEVEL": "INFO"})
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.xdist_group("torch")
def test_the_example_learns_and_resumes_exactly(tmp_path):
    launcher = horovodrun("-np", 2)
    whole = train(launcher, tmp_path, "--checkpoint", "whole.pt")
    assert "uses: shared memory" in whole
    assert float(re.search(r"with 2 rank\(s\): ([\d.]+)%", whole)[1]) >= 95
    example = (run_example, "pytorch_digits.py", "--checkpoint", tmp_path / "digits.pt")
    on_ranks(2, *example, "--epochs", 6, init=False)
    assert "after epoch 6" in on_ranks(2, *example, init=False)[0]
    models = [torch.load(tmp_path / name)["model"] for name in ("whole.pt", "digits.pt")]
    torch.testing.assert_close(*models, rtol=0, atol=0)


@pytest.mark.xdist_group("imports")
@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_the_same_script_runs_under_plain_mpirun(mpi, tmp_path, mpich_python):
    python = mpich_python if mpi == "mpich" else Path(sys.executable)
    flags = ["--allow-run-as-root", "--oversubscribe"] if mpi == "openmpi" else []
    launcher = [python.with_name("mpiexec"), *flags, "-n", 2]
    assert "with 2 rank(s)" in train(launcher, tmp_path, "--epochs", 1, python=python)
