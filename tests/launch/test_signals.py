"""Signals as schedulers and shells send them, and the processes that must not outlive a job."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from hvdp.launch.options.flags import parse_args
from hvdp.launch.options.resolve import make_plan
from tests.harness import horovodrun
from tests.launch.support import (
    RANK,
    Shell,
    family_of,
    heed_the_keyboard,
    idle_job,
    is_gone,
    last_line,
    launch,
    reports,
    wait_until,
)

PYTHON = sys.executable
SHELL_RANK = """echo "report {\\"rank\\": $HOROVOD_RANK, \\"pid\\": $$} end";"""


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.setenv("RELEASE", str(tmp_path / "release"))
    return tmp_path / "release"


def test_the_grace_comes_from_the_flag_the_file_or_the_environment(tmp_path, monkeypatch):
    def grace(*flags):
        return make_plan(parse_args([*flags, "-np", "1", "true"])).grace

    (config := tmp_path / "config.yaml").write_text("grace-seconds: 90")
    assert grace() == 30
    monkeypatch.setenv("HVDP_GRACE_SECONDS", "7")
    assert (grace(), grace(f"--config-file={config}")) == (7, 90)
    assert grace(f"--config-file={config}", "--grace-seconds=0") == 0


def test_a_long_save_survives_repeated_sigterm_and_the_death_of_its_shell(release):
    command = horovodrun("-np", 2, "sh", "-c", '"$@"; true', "sh", PYTHON, RANK, "save")
    with idle_job(command, 2) as (launcher, _):
        launcher.terminate()
        assert "waiting up to 30 s for ranks 0-1" in launcher.stderr.readline()
        launcher.terminate()
        time.sleep(4)  # which outlasts what a rank gets after a failure
        release.touch()
        saved = reports(launcher.stdout.read())
        assert [(r["heard"], r["has_loader"]) for r in saved] == [(["SIGTERM"], True)] * 2
        assert launcher.wait() == 143


def test_the_grace_ends():
    command = horovodrun("-np", 1, "--grace-seconds", 0.2, PYTHON, RANK, "idle", "stubborn")
    with idle_job(command, 1) as (launcher, _):
        family = family_of(launcher)
        launcher.send_signal(signal.SIGHUP)
        assert "rank 0 did not end within the grace of 0.2 s" in launcher.stderr.read()
        assert launcher.wait() == 129 and all(map(is_gone, family))


@pytest.mark.parametrize("mpi", [None, "Open MPI", "MPICH"])
def test_ranks_save_although_every_process_is_signalled(request, release, mpi):
    python = request.getfixturevalue("mpich_python") if mpi == "MPICH" else PYTHON
    command = horovodrun("-np", 2, *["--mpi"] * bool(mpi), python, RANK, "save", python=python)
    with idle_job(command, 2) as (launcher, ranks):
        family = family_of(launcher)
        spared = {pid for rank in ranks for pid in (rank["pid"], rank["loader"])}
        # The ranks are left out, to show that the launcher passes each signal on.
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
            for process in (*family, launcher):
                if process.pid not in spared:
                    process.send_signal(number)
        assert "waiting up to" in launcher.stderr.readline()
        release.touch()
        saved = [(r["heard"], r["total"]) for r in reports(launcher.stdout.read())]
        assert saved == [(["SIGTERM", "SIGUSR1", "SIGUSR2"], mpi and 2)] * 2
        assert launcher.wait() == 143
        wait_until(lambda: all(map(is_gone, family)))


def test_the_coordinator_of_another_launcher_outlives_the_signals(release, tmp_path):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "1"}
    env = {**os.environ, **step, "SLURM_STEP_NUM_TASKS": "2", "HVDP_RENDEZVOUS_DIR": str(tmp_path)}
    tasks = [
        subprocess.Popen(
            [PYTHON, RANK, "save"], env=env | {"SLURM_PROCID": r}, stdout=subprocess.PIPE, text=True
        )
        for r in "01"
    ]
    loaders = {reports(task.stdout.readline())[0]["loader"] for task in tasks}
    (coordinator,) = (each for each in family_of(tasks[0]) if each.pid not in loaders)
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        for process in (coordinator, *tasks):
            process.send_signal(number)
    release.touch()
    assert [len(reports(task.communicate(timeout=60)[0])) for task in tasks] == [1, 1]
    wait_until(lambda: is_gone(coordinator))


def test_the_keys_of_a_terminal_reach_the_ranks():
    script = f"trap 'echo interrupted' INT; {SHELL_RANK} while :; do sleep 600; done"
    with Shell() as shell:
        shell.run(horovodrun("-np", 1, "sh", "-c", script))
        rank = psutil.Process(int(shell.expect(r'"pid": (\d+)')[1]))
        (child,) = wait_until(rank.children)
        wait_until(lambda: child.name() == "sleep")
        shell.type("\x1a")  # Ctrl-Z
        assert shell.exit_code() == 128 + signal.SIGTSTP
        wait_until(lambda: rank.status() == child.status() == "stopped")
        shell.type("fg\n")
        wait_until(lambda: rank.status() == child.status() == "sleeping")
        shell.type("\x03")
        shell.expect(r"<stdout>:interrupted")
        shell.type("\x03")
        assert shell.exit_code() == 130 and is_gone(rank)
        assert "did not end within" not in shell.screen

        script = f"trap 'echo quitting; exit' QUIT; {SHELL_RANK} sleep 600 & wait"
        shell.run(horovodrun("-np", 1, "sh", "-c", script))
        shell.expect(r'"pid": \d+')
        shell.type("\x1c")  # Ctrl-\
        shell.expect(r"<stdout>:quitting")
        assert shell.exit_code() == 131


def test_what_nohup_and_a_background_job_ignore_stays_ignored():
    ignored = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)

    def ignore():
        for number in (*ignored, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)

    command = horovodrun("-np", 1, "sh", "-c", f"trap 'exit 7' USR1; {SHELL_RANK} sleep 600 & wait")
    with idle_job(command, 1, preexec_fn=ignore) as (launcher, _):
        for number in ignored:
            for process in (launcher, *family_of(launcher)):
                process.send_signal(number)
        launcher.send_signal(signal.SIGUSR1)
        assert "rank 0 on localhost exited with code 7" in launcher.stderr.read()


@pytest.mark.parametrize("victim", [0, 1], ids=["the agent", "its keeper"])
def test_a_killed_agent_leaves_nothing_behind(victim):
    script = f"sleep 600 & setsid sleep 600 & {SHELL_RANK} wait"
    with idle_job(horovodrun("-np", 1, "sh", "-c", script), 1) as (launcher, (rank,)):
        family = family_of(launcher)
        psutil.Process(rank["pid"]).parents()[victim].kill()
        assert "host localhost (rank 0): the agent ended (it was killed" in launcher.stderr.read()
        assert launcher.wait() == 1
        wait_until(lambda: all(map(is_gone, family)))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_slow_discovery_script_ends_with_the_launcher(number, code):
    command = horovodrun("-np", 1, "--host-discovery-script", "sleep 600 | sleep 600", "true")
    with subprocess.Popen(command, preexec_fn=heed_the_keyboard) as launcher:
        # They are the script's shell with its two commands, and the shell that sweeps up.
        wait_until(lambda: len(family_of(launcher)) == 4)
        family = family_of(launcher)
        launcher.send_signal(number)
        assert launcher.wait(30) == code
    wait_until(lambda: all(map(is_gone, family)))


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("exit", "exited with code 3"),
        ("raise", "has exited its script, but thread 'prefetch' keeps its process alive"),
    ],
)
def test_an_exit_that_a_thread_holds_up_fails_the_job(how, cause):
    done = launch("-np", 2, PYTHON, RANK, "prefetch", how, env={"HVDP_SILENCE_SECONDS": "3"})
    assert done.returncode == 1 and f"failed: rank 1 on localhost {cause}" in last_line(done)


def test_a_script_may_leave_its_work_to_a_thread():
    done = launch("-np", 2, PYTHON, RANK, "prefetch", "return")
    assert done.returncode == 0, done.stderr
