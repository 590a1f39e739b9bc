"""Real jobs on one host that would hang, or that only look as if they did."""

import os
import re
import signal

import pytest

from tests.diagnostics.support import QUICK, launcher, line_of, running, site

either_launcher = pytest.mark.parametrize("kind", ["horovodrun", "mpirun"])


def test_join_serves_uneven_batches_and_unnamed_calls_work_afterwards():
    with running(launcher("horovodrun", 2), "uneven", "join", env={}) as run:
        assert run.finish() == 0
        assert run.output.count("last 1, then 2.0") == 2


@pytest.mark.parametrize(("kind", "env"), [("horovodrun", {}), ("mpirun", QUICK)])
def test_uneven_batches_without_join_are_a_deadlock(kind, env):
    """The shutdown time is never set, and with horovodrun nothing else is."""
    with running(launcher(kind, 2), "uneven", "evaluate", env=env) as run:
        head, first, second, remedy, *_ = run.verdict()
    assert head.startswith("deadlock")
    assert first.startswith("rank 0 on ") and second.startswith("rank 1 on ")
    assert f"waits for 'allgather_object.accuracy' at {site('the evaluation')}" in first
    assert f"waits for 'allreduce.gradient' at {site('the wait')} (missing: rank 0)" in second
    assert "hvd.join()" in remedy


@pytest.mark.parametrize("kind", ["horovodrun", "horovodrun --mpi", "mpirun"])
def test_a_rank_that_ran_out_of_data_is_the_cause_and_hears_of_join(kind):
    with running(launcher(kind, 3), "uneven", "exit") as run:
        cause = run.verdict()[0]
    assert re.match(r"rank 0 on \S+ exited early", cause)
    assert site("the wait") in cause and "hvd.join()" in cause


@pytest.mark.parametrize(
    ("ending", "cause"), [("fail", "exited with code 3"), ("vanish", "died")], ids=["3", "_exit"]
)
def test_an_exit_outranks_the_errors_that_it_causes(ending, cause):
    with running(launcher("horovodrun", 2), "uneven", ending) as run:
        assert run.verdict()[0].startswith(f"rank 0 on localhost {cause}")


@pytest.mark.parametrize(
    ("kind", "how", "cause"),
    [
        ("mpirun", "raise", "raised KeyError: 'no such sample'"),
        ("mpirun", "kill", "died"),
        ("mpirun", "exit", "exited with code 1; its last words: the disk is full"),
        ("horovodrun --mpi", "exit", "exited with code 1; its last words: the disk is full"),
    ],
)
def test_an_end_under_mpi_stops_the_job_and_is_named(kind, how, cause):
    with running(launcher(kind, 2), "end", how) as run:
        assert re.match(rf"rank 1 on \S+ {cause}", run.verdict()[0])


@either_launcher
@pytest.mark.parametrize("how", ["hook", "finally"])
def test_an_exception_is_the_cause_even_if_the_script_tidies_up(kind, how):
    with running(launcher(kind, 2), "end", how) as run:
        assert re.match(r"rank 1 on .*KeyError: 'no such sample'", run.verdict()[0])


def test_a_deadlock_across_process_sets_is_found_beside_idle_threads():
    with running(launcher("horovodrun", 3), "crosswise") as run:
        lines = run.verdict()
    for rank in range(3):
        assert lines[1 + rank] == (
            f"rank {rank} on localhost waits for 'allreduce.pair' of process set {rank + 1} "
            f"at {site('the wait')} (missing: rank {(rank + 1) % 3})"
        )


def test_a_thread_that_could_still_submit_makes_it_a_warning():
    with running(launcher("horovodrun", 2), "rescued") as run:
        run.wait_for("On rank 1, thread 'rescuer' could still submit.")
        run.release()
        assert run.finish() == 0 and run.output.count("sum 2.0") == 2


def test_the_shutdown_time_ends_a_stall():
    command = [*launcher("horovodrun", 3), "--stall-check-shutdown-time-seconds", 2]
    with running(command, "skip", env={}) as run:
        lines = run.verdict()
    assert lines[1:3] == ["Missing ranks:", "2!: [allreduce.noname.1]"]
    assert f"rank 1 on localhost waits for 'allreduce.noname.1' at {site('the wait')}" in lines[4]
    assert lines[-1].endswith(f"line {line_of('something else')}, in skip")


@either_launcher
def test_a_rank_that_is_late_for_init_is_only_a_warning(kind):
    with running(launcher(kind, 2), "slow", "init") as run:
        run.wait_for("hvd.init()")
        run.release()
        assert run.finish() == 0 and "still waiting" in run.output


def test_a_slow_rank_gets_a_warning_with_its_stack():
    with running(launcher("horovodrun", 2), "slow", "step") as run:
        run.wait_for(f"line {line_of('slow step')}, in slow")
        run.release()
        assert run.finish() == 0
        form = (
            r"\[0\]<stderr>:\[[\d :.-]+: W hvdp\] .*\n.*:Missing ranks:\n.*:1: \[allreduce.late\]\n"
        )
        assert re.search(form, run.output)


def test_a_held_gil_gets_a_warning_with_its_stack(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    env = {**QUICK, "RELEASE": str(tmp_path / "pipe"), "HVDP_SILENCE_SECONDS": "1"}
    with running(launcher("horovodrun", 2), "slow", "gil", env=env) as run:
        run.wait_for(f"line {line_of('holds the GIL')}, in slow")
        (tmp_path / "pipe").write_text("x")
        assert run.finish() == 0
        assert "holds the GIL" in run.output and "frozen" not in run.output


@either_launcher
def test_a_frozen_rank_is_named_and_may_resume(kind):
    env = {**QUICK, "HVDP_SILENCE_SECONDS": "1"}
    with running(launcher(kind, 2), "slow", "stop", env=env) as run:
        output = run.wait_for("` there resumes it")
        pid = re.search(r"rank 1 on \S+ is frozen: process (\d+) is stopped", output)[1]
        run.wait_for_stall(2)
        os.kill(int(pid), signal.SIGCONT)
        assert run.finish() == 0
