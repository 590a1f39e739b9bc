"""ci/gpu. Its whole rehearsal, `ci/gpu --rehearse`, takes too long for the suite."""

import os
import re
import sys
import time

import psutil
import pytest

from ci import prove, prove_ranks
from tests.harness import ROOT, run_command

pytestmark = pytest.mark.xdist_group("gpu")


def ci_gpu(*arguments, cwd, **env):
    return run_command(
        [ROOT / "ci/gpu", *arguments], env={"PYTHON": sys.executable, **env}, cwd=cwd
    )


def test_without_a_gpu_it_says_so_in_one_line(tmp_path):
    done = ci_gpu(cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and not os.listdir(tmp_path)
    assert re.fullmatch(r"ci/gpu: this machine has no NVIDIA GPU: .*\n", done.stdout + done.stderr)


def test_three_ranks_on_one_card_are_rehearsed(tmp_path):
    done = ci_gpu("--rehearse", "--only", "driver", "--output", "a report", cwd=tmp_path)
    report = (tmp_path / "a report").read_text()
    assert done.returncode == 0, report
    assert re.search(r"REHEARSAL.*\ndriver +ok +\d+ s  on the GPU: \S+ us, \S+ MB/s", done.stdout)
    assert report.count("(Stand-in): NCCL.") == 3


def test_the_step_is_timed_beside_ddp(pretending, tmp_path, capsys):
    pretending(3, prove_ranks.step, str(tmp_path))
    assert re.fullmatch(
        r"tiny.*alone \d.*hvdp \d.*DDP \d.*", prove.results(capsys.readouterr().out)
    )


def test_a_folder_without_wheels_is_refused(tmp_path):
    done = ci_gpu("--rehearse", "--wheels", "whels", cwd=tmp_path)
    assert done.returncode == 1 and "whels, which holds no .whl file" in done.stderr


def test_no_stage_stops_the_others_or_outlives_its_time(tmp_path, capsys):
    def stage(name, script, seconds=60, **options):
        return prove.Stage(name, ["sh", "-c", script], seconds, **options)

    stages = [
        stage("control", "echo broken; exit 3"),
        stage("hangs", "sleep 100 & echo RESULT: $!; wait", 1),
        stage("unproven", "echo through the host", proofs=("NCCL",)),
        stage("passes", "echo RESULT: fine"),
    ]
    assert prove.prove(stages, "title", tmp_path / "report", time.monotonic() + 100) == 1
    table, report = capsys.readouterr().out, (tmp_path / "report").read_text()
    verdicts = re.findall(r"^\w+ +(\w[\w ]+?) +\d+ s", table, re.M)
    assert verdicts == ["FAILED", "not run", "FAILED", "ok"]
    assert "Failed: control, unproven. The control is PyTorch's own" in table
    assert "Not run: hangs." in table
    assert "broken" in report and "no line matches NCCL" in report and "s  fine" in report
    child = int(re.search(r"not run.* s  out of time; (\d+)", table)[1])
    while any(
        p.pid == child and p.info["status"] != "zombie" for p in psutil.process_iter(["status"])
    ):
        time.sleep(0.01)


def test_what_lacks_time_or_a_package_is_not_run_and_is_no_failure(tmp_path, capsys):
    fine = prove.Stage("fine", ["true"], 60)
    stages = [fine, fine._replace(name="extra", needs="no-such-package")]
    assert prove.prove(stages, "title", tmp_path / "report", time.monotonic() + 100) == 2
    assert prove.prove([fine], "title", tmp_path / "report", time.monotonic()) == 2
    table = capsys.readouterr().out
    assert re.search(r"extra +not run .* no-such-package is not installed\nNone failed", table)
    assert re.search(r"fine +not run .* no time was left\nNone failed. Not run: fine", table)
    cut_short = prove.Stage("tests", ["sh", "-c", "echo tests/a.py::b FAILED; sleep 100"], 2)
    assert prove.run(cut_short, 100).verdict == "FAILED"


def test_tests_that_were_not_reached_are_counted():
    log = """collecting ... collected 9 items / 4 deselected / 5 selected

tests/gpu/a.py::test_a[real-a b] PASSED [ 20%]
tests/gpu/a.py::test_b[real] FAILED [ 40%]
tests/gpu/a.py::test_c[real] SKIPPED (jax is not installed) [ 60%]
tests/gpu/a.py::test_d[real]
FAILED tests/gpu/a.py::test_b[real] - ERROR
"""
    assert prove.tally(log) == "1 passed, 1 failed, 1 skipped, 2 not reached"


def test_every_file_with_tests_for_real_gpus_is_run():
    users = {
        str(path.relative_to(ROOT))
        for path in ROOT.glob("tests/**/test_*.py")
        if re.search(r"^def test_\w+\([^)]*\b(gpus|real|on_nccl)\b", path.read_text(), re.M)
    }
    assert len(users) > 4 and users <= set(prove.stages("")[-1].command)


def test_the_tests_need_no_plugin_but_the_time_limit():
    command = [word for word in prove.stages("")[-1].command if not word.startswith("tests/")]
    command += ["--collect-only", "tests/gpu/test_transport.py"]
    done = run_command(command, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert done.returncode == 0 and "test_table[real-" in done.stdout, done.stdout
