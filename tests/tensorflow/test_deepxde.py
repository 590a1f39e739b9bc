"""A library that was written for Horovod trains unchanged."""

import json
import re
import sys

from tests.harness import ROOT, horovodrun, run_command


def test_deepxde_solves_an_equation_on_two_ranks(tmp_path):
    script = ROOT / "tests/tensorflow/deepxde_poisson.py"
    env = {"DDE_BACKEND": "tensorflow.compat.v1", "TF_USE_LEGACY_KERAS": "1"}
    done = run_command(horovodrun("-np", 2, "--mpi", sys.executable, script), env=env, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    first, second = map(json.loads, re.findall(r"result (\{.*\})", done.stdout))
    assert first["size"] == 2 and first["points"] != second["points"]
    assert first["prediction"] == second["prediction"]
    assert first["error"] < 0.1
