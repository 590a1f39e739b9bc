import json
import re
import sys
from pathlib import Path
from unittest import mock

import pytest

from hvdp import __version__
from hvdp.core import runtime
from hvdp.diagnostics import check
from hvdp.transport import cuda
from tests.gpu import stand_in
from tests.gpu.conftest import gpus, pretending, real  # noqa: F401
from tests.harness import horovodrun, run_command

pytestmark = pytest.mark.xdist_group("gpu")

CHECK = [sys.executable, "-m", "hvdp", "check", "--megabytes", 2]
ON_THE_HOST = [*CHECK, "--gpus", "none"]


def test_it_describes_verifies_and_times_a_job(tmp_path):
    path = tmp_path / "link report.json"
    done = run_command(horovodrun("-np", 3, *ON_THE_HOST, "--json", path))
    assert done.returncode == 0, done.stderr
    for words in (f"ranks 0-2: hvdp {__version__}", "shared memory", "collectives  correct"):
        assert done.stdout.count(words) == 1, done.stdout
    report = json.loads(path.read_text())
    assert (report["format"], report["version"], report["ok"]) == ("hvdp check", 1, True)
    assert len(report["ranks"]) == 3 and report["latency_seconds"] > 0
    shown = re.search(r"bandwidth +([\d,]+) MB/s", done.stdout)[1]
    assert shown == f"{report['bandwidth_bytes_per_second'] / 1e6:,.0f}"


def test_it_runs_under_mpirun():
    mpirun = Path(sys.executable).with_name("mpirun")
    done = run_command([mpirun, "--allow-run-as-root", "--oversubscribe", "-np", 2, *ON_THE_HOST])
    assert done.returncode == 0, done.stderr
    assert "Open MPI" in done.stdout and done.stdout.endswith("All checks passed.\n")


def test_alone_it_says_how_to_time_a_link_and_what_it_cannot_save(tmp_path, capsys):
    assert check.main(["--gpus", "none", "--json", str(tmp_path / "absent" / "a.json")]) == 1
    output = capsys.readouterr()
    assert "horovodrun -np 2 hvdp check" in output.out
    assert re.search(r"cannot write .*absent/a.json: No such file", output.err)


def test_a_size_of_nothing_is_refused(capsys):
    with pytest.raises(SystemExit):
        check.main(["--megabytes", "0"])
    assert "--megabytes must be 1 or more" in capsys.readouterr().err


@pytest.mark.parametrize("way", ["torch", "driver"])
def test_it_checks_the_gpus(gpus, way, tmp_path):  # noqa: F811
    path = tmp_path / "report.json"
    assert gpus(3, check.main, ["--megabytes", "1", "--gpus", way, "--json", str(path)]) == [0] * 3
    report = json.loads(path.read_text())
    result = report["devices"]["gpu"]
    assert result["transport"] == "NCCL"
    assert result["latency_seconds"] == report["latency_seconds"] > 0
    assert way in report["ranks"][0]["device"].lower()
    assert len({rank["gpu"] for rank in report["ranks"]}) == min(gpus.cards, 3)


def test_a_link_that_garbles_values_is_named(pretending, capsys):  # noqa: F811
    def run():
        operations = list(stand_in.OPS)
        if runtime.rank() == 1:
            operations[2] = operations[3]
        with mock.patch.object(stand_in, "OPS", operations):
            return check.main(["--megabytes", "1"])

    assert pretending(3, run) == [1] * 3
    wrong = re.findall(r"WRONG +(.*) of \d+ \w+ values on (.*)", capsys.readouterr().out)
    assert set(wrong) == {("allreduce (Max)", "rank 1")}


def test_a_rank_without_a_gpu_is_named(pretending, capsys):  # noqa: F811
    def run():
        with mock.patch.object(check, "gpu_count", int if runtime.rank() == 2 else cuda.gpu_count):
            return check.main(["--megabytes", "1"])

    assert pretending(3, run) == [1] * 3
    assert "Only some ranks can use a GPU; rank 2 cannot." in capsys.readouterr().out
