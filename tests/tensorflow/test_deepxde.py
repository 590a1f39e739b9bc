"""A library that was written for Horovod trains unchanged."""

import json
import re
import sys

from tests.harness import ROOT, horovodrun, run_command


def launch(folder, *flags):
    script = ROOT / "tests/tensorflow/deepxde_poisson.py"
    env = {"DDE_BACKEND": "tensorflow.compat.v1", "TF_USE_LEGACY_KERAS": "1"}
    return run_command(horovodrun("-np", 2, *flags, sys.executable, script), env=env, cwd=folder)


def test_without_mpi_it_is_told_so_rather_than_training_two_copies(tmp_path):
    done = launch(tmp_path)
    assert done.returncode and "horovodrun --mpi" in done.stderr.splitlines()[-1]


def test_deepxde_solves_an_equation_on_two_ranks(tmp_path):
    done = launch(tmp_path, "--mpi")
    assert done.returncode == 0, done.stdout + done.stderr
    first, second = map(json.loads, re.findall(r"result (\{.*\})", done.stdout))
    assert first["size"] == 2 and first["points"] != second["points"]
    assert first["prediction"] == second["prediction"]
    assert first["error"] < 0.1
