"""From a command line to a plan, without starting anything."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from hvdp.cli import main
from hvdp.launch.options.flags import build_parser, parse_args
from hvdp.launch.options.resolve import make_plan
from tests.harness import ROOT, run_command
from tests.launch.support import launch


def plan_of(line):
    return make_plan(parse_args(shlex.split(line)))


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("", ""),
        ("--fusion-threshold-mb 2 --cache-cap=0", "FUSION_THRESHOLD=2097152 CACHE_CAPACITY=0"),
        ("--cycle-time-ms 3.5", "CYCLE_TIME=3.5"),
        ("--hierarchical-allreduce", "HIERARCHICAL_ALLREDUCE=1"),
        (
            "--no-hierarchical-allgather --torus-allreduce",
            "HIERARCHICAL_ALLGATHER=0 TORUS_ALLREDUCE=1",
        ),
        ("--autotune-log-file f --timeline-mark-cycles", ""),
        ("--autotune --autotune-log-file f", "AUTOTUNE=1 AUTOTUNE_LOG=f"),
        (
            "--autotune --autotune-warmup-samples 1 --autotune-steps-per-sample 2 "
            "--autotune-bayes-opt-max-samples 3 --autotune-gaussian-process-noise 0.5",
            "AUTOTUNE=1 AUTOTUNE_WARMUP_SAMPLES=1 AUTOTUNE_STEPS_PER_SAMPLE=2 "
            "AUTOTUNE_BAYES_OPT_MAX_SAMPLES=3 AUTOTUNE_GAUSSIAN_PROCESS_NOISE=0.5",
        ),
        ("--timeline-filename t --timeline-mark-cycles", "TIMELINE=t TIMELINE_MARK_CYCLES=1"),
        ("--no-stall-check", "STALL_CHECK_DISABLE=1"),
        (
            "--stall-check --stall-check-warning-time-seconds 5 "
            "--stall-check-shutdown-time-seconds 9",
            "STALL_CHECK_DISABLE=0 STALL_CHECK_TIME_SECONDS=5 STALL_SHUTDOWN_TIME_SECONDS=9",
        ),
        (
            "--log-level debug --log-without-timestamp -prefix-timestamp",
            "LOG_LEVEL=DEBUG LOG_HIDE_TIME=1",
        ),
        ("--no-log-hide-timestamp", "LOG_HIDE_TIME=0"),
        ("--mpi-threads-disable --num-nccl-streams 2", "MPI_THREADS_DISABLE=1 NUM_NCCL_STREAMS=2"),
        (
            "--thread-affinity 1 --gloo-timeout-seconds 9",
            "THREAD_AFFINITY=1 GLOO_TIMEOUT_SECONDS=9",
        ),
    ],
)
def test_flags_set_horovods_variables(flags, variables):
    expected = dict(f"HOROVOD_{word}".split("=") for word in variables.split())
    assert plan_of(f"-np 2 {flags} python x.py").variables == expected


def test_the_command_keeps_its_own_flags():
    plan = plan_of("--blacklist-cooldown-range 1 2 -np=3 --tcp A=b=c python x.py --h -np 9 --log")
    assert plan.command == ["python", "x.py", "--h", "-np", "9", "--log"]
    assert (plan.size, plan.variables) == (3, {"A": "b=c", "NCCL_IB_DISABLE": "1"})
    assert plan_of("-np 1 -- ls -l").command == ["ls", "-l"]


def test_flags_outrank_the_config_wherever_they_stand(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("controller: mpi\nparams: {cache_capacity: 1, fusion_threshold_mb: 0}\n")
    plan = plan_of(f"-np 1 --cache-capacity 7 --config-file {path} --gloo ls")
    assert plan.backend == "gloo"
    assert plan.variables == {"HOROVOD_CACHE_CAPACITY": "7", "HOROVOD_FUSION_THRESHOLD": "0"}


def test_the_environment_fills_in(monkeypatch):
    monkeypatch.setenv("HOROVOD_CONTROLLER", "MPI")
    monkeypatch.setenv("HOROVOD_START_TIMEOUT", "99")
    monkeypatch.setenv("LSB_JOBID", "1")
    monkeypatch.setenv("LSB_MCPU_HOSTS", "a 2 b 1")
    plan = plan_of("--network-interface x,y --network-interfaces z ls")
    assert (plan.backend, plan.start_timeout, plan.host_of_rank) == ("mpi", 99, ["a", "a", "b"])
    assert plan.interfaces == ["x", "y", "z"]


def test_a_flag_without_meaning_gets_one_line(capsys):
    plan_of("-np 1 --disable-cache --cycle-time-ms 0 --no-torus-allreduce ls")
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in lines] == ["--cycle-time-ms", "--disable-cache"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ls", "-np N"),
        ("-np 2", "no command"),
        ("-np two ls", "'two' is not a number"),
        ("-np 0 ls", "from 1 to 16384"),
        ("-np 1000000 ls", "from 1 to 16384"),
        ("-np 5000 ls", "limit of 1024"),
        ("-np 3 -H localhost:2 ls", "have 2 slots"),
        ("-np 1 -H localhost ls", "slot count is missing"),
        ("-np 1 -H localhost:1 --hostfile f ls", "only one of"),
        ("-np 1 --hostfile missing ls", "cannot read the host file missing"),
        ("-np 1 --mpi --gloo ls", "not allowed with"),
        ("-np 1 --verbos3 ls", "did you mean --verbose?"),
        ("-np 1 --cache-capacity -1 ls", "-1 is not from 0"),
        ("-np 1 --fusion-threshold-mb nan ls", "nan is not from 0"),
        ("-np 1 --log-level loud ls", "not one of TRACE"),
        ("-np 2 --min-np 1 --mpi ls", "cannot use MPI"),
        ("-np 2 --min-np 0 ls", "--min-np must be from 1"),
        ("-np 3 --min-np 1 --max-np 2 ls", "--max-np 2 is below"),
        ("-np 3 --min-np 1 -H localhost:2 ls", "have 2 slots"),
        ("--host-discovery-script true ls", "how many ranks"),
        ("--min-np 1 --blacklist-cooldown-range 0 5 ls", "LO and HI"),
        ("--min-np 1 --blacklist-cooldown-range 5 3601 ls", "LO and HI"),
        ("-np 1 -p 70000 ls", "1 to 65535"),
        ("-np 1 -i missing ls", "does not exist"),
        ('-np 1 --mpi-args="\'" ls', "no closing quotation"),
        (f"-np 1 --output-filename {__file__} ls", "cannot write"),
    ],
)
def test_a_wrong_request_gets_one_line(line, message, capsys):
    assert main(["run", *shlex.split(line)]) == 2
    (said,) = capsys.readouterr().err.splitlines()
    assert message in said


def test_the_manual_names_every_flag():
    manual = (ROOT / "docs" / "launcher.md").read_text()
    flags = set(re.findall(r"^  (?:-\S+ ?\S*, )?(--[\w-]+)", build_parser().format_help(), re.M))
    assert len(flags) > 40
    assert [flag for flag in flags if flag.replace("--no-", "--") not in manual] == []


def test_every_spelling_of_the_launcher_runs():
    script = Path(sys.executable).with_name("horovodrun")
    for command in ([script], [sys.executable, "-m", "horovod.runner.launch"]):
        assert run_command([*command, "--version"]).stdout == "0.28.1\n"


def test_check_build_tells_the_truth_about_broken_packages(tmp_path):
    for package in ("torch", "tensorflow", "jax", "horovod"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("raise OSError('undefined symbol')")
    done = launch("--check-build", "--verbose", cwd=tmp_path)
    assert done.stdout.startswith("Horovod v0.28.1:\n\nAvailable Frameworks:\n")
    assert "[ ] PyTorch  (OSError: undefined symbol)" in done.stdout
    assert re.findall(r"\[X\] (.*)", done.stdout) == ["MPI", "MPI", "Shared memory"]
    assert f"`import horovod` loads another package, at {tmp_path}/horovod" in done.stderr
