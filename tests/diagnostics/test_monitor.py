"""The judgement of stalls, with ranks that are threads or clients in this process."""

import contextlib
import queue
import signal
import subprocess
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdp._version import __version__
from hvdp.control.client import CoordinatorClient
from hvdp.control.coordinator.server import CoordinatorServer
from hvdp.control.messages import Join
from hvdp.control.process.cgroups import OomKills
from hvdp.control.process.stacks import StackEntry, call_site
from hvdp.control.rank.job import JoinedJob
from hvdp.control.stalls import (
    CommunicatorState,
    RankSnapshot,
    SlowRanks,
    StallInspector,
    Waited,
    WaitState,
)
from hvdp.control.timeouts import Timeouts
from hvdp.core import calls
from hvdp.core.collectives import Gather
from hvdp.launch.messages import Exited
from hvdp.launch.root_cause import exit_failure
from tests.harness import on_threads
from tests.launch.support import wait_until


def waiting_for(*names, cycles=0, moving=True, executing=False, age=9.0):
    comm = CommunicatorState(0, None, cycles, moving, executing, dict.fromkeys(names, age))
    return RankSnapshot([comm], [WaitState(0, names[0], 1, "train.py:7")], "train.py:7", True, [])


def inspect(*snapshots, silent=()):
    hosts = dict.fromkeys(range(len(snapshots)), "here")
    return StallInspector(hosts, {r: p for r, p in enumerate(snapshots) if p}, set(silent))


names = st.lists(st.sampled_from(["a", "b", "c", "join"]), min_size=1, unique=True)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(names, min_size=2, max_size=4))
def test_it_is_a_deadlock_only_if_no_name_is_on_every_rank(pending):
    runnable = any(
        all(name in others or "join" in others for others in pending)
        for each in pending
        for name in each
    )
    assert inspect(*(waiting_for(*each) for each in pending)).nothing_can_match() != runnable


@pytest.mark.parametrize("stuck", [{"cycles": 0}, {"cycles": 1, "executing": True}])
def test_a_rank_that_has_not_finished_a_transfer_is_no_deadlock(stuck):
    behind, ahead = (
        waiting_for("a", moving=False, **stuck),
        waiting_for("b", cycles=1, moving=False),
    )
    assert not inspect(behind, ahead).nothing_can_match()


def test_missing_ranks_are_listed_in_horovods_form():
    found = inspect(waiting_for(*"abcdefg"), waiting_for("a", age=1.0), None)
    assert found.missing_lines(5, 0) == [
        "Missing ranks:",
        "1: [b, c, d, e, f, g]",
        "2: [a, b, c, d, e, f ...]",
    ]
    assert found.missing_lines(5, 9)[1].startswith("1!: [")


def test_a_wait_counts_only_from_the_end_of_a_pause():
    found = StallInspector({0: "here", 1: "here"}, {0: waiting_for("a", age=600.0)}, set(), 2.0)
    assert found.missing_lines(5, 9) == [] and found.missing_lines(1, 9)[1] == "1: [a]"


def test_a_large_job_gets_a_short_report():
    lines = inspect(*[waiting_for("a")] * 499, waiting_for("b")).waiting_lines()
    assert len(lines) == 2
    assert "ranks 0-498: waits for 'a' at train.py:7 (missing: rank 499)" in lines[0]
    even, _ = inspect(*[waiting_for("a"), waiting_for("b")] * 250).waiting_lines()
    assert even.startswith("ranks 0, 2, 4, ") and "20, 22 and 238 more: waits for 'a'" in even


@pytest.mark.parametrize(
    ("warning", "shutdown", "expected"),
    [("", "", (30, 0)), ("", "5", (2.5, 5)), ("60", "5", (60, 0)), ("2", "90", (2, 90))],
)
def test_a_shutdown_time_is_ignored_only_below_a_given_warning_time(
    monkeypatch, warning, shutdown, expected
):
    monkeypatch.setenv("HOROVOD_STALL_CHECK_TIME_SECONDS", warning)
    monkeypatch.setenv("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", shutdown)
    timeouts = Timeouts.from_environment()
    assert (timeouts.warning, timeouts.shutdown) == expected


def test_the_call_site_is_the_users_line_even_inside_other_libraries():
    stack = [
        StackEntry("/jobs/train.py", 7, "main"),
        StackEntry("/v/site-packages/fit/loop.py", 3, "run"),
    ]
    stack.append(StackEntry("/v/site-packages/torch/optim.py", 9, "step"))
    assert call_site(stack) == "/jobs/train.py:7"
    assert call_site([StackEntry("/v/bin/fit", 8, "<module>"), *stack[1:]]).endswith(
        "fit/loop.py:3"
    )


@contextlib.contextmanager
def joined(timeouts, pids, **options):
    events = queue.SimpleQueue()
    with contextlib.closing(CoordinatorServer(events.put, **options)) as coordinator:
        clients = [CoordinatorClient(coordinator.endpoint()) for _ in pids]
        ranks = tuple(range(len(pids)))
        asked = [
            clients[r].request(Join(ranks, r, "here", pids[r], __version__, timeouts))
            for r in ranks
        ]
        for welcome in asked:
            welcome.result()
        yield clients, events
        for client in clients:
            client.close()


def test_an_elastic_job_gives_up_a_stopped_rank_but_not_a_silent_one():
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(["sleep", "600"])) for _ in range(2)]
        for process in processes:
            stack.callback(process.kill)
        processes[1].send_signal(signal.SIGSTOP)
        timeouts, pids = Timeouts(check=False, silence=0.5), [each.pid for each in processes]
        _, events = stack.enter_context(joined(timeouts, pids, elastic=print))
        event = events.get(timeout=60)
    assert (event.kind, event.rank) == ("frozen", 1)


@pytest.mark.parametrize("check", [True, False])
def test_the_stall_check_can_be_turned_off(check):
    timeouts, beats = Timeouts(check=check, warning=0.4), threading.Semaphore(0)
    with joined(timeouts, [1, 1]) as (clients, events):
        jobs = [
            JoinedJob(r, ["here"] * 2, client=client, timeouts=timeouts)
            for r, client in enumerate(clients)
        ]
        for job, name in zip(jobs, "ab", strict=True):
            job.report_waits(lambda name=name: beats.release() or waiting_for(name))
        if check:
            assert events.get(timeout=60).text.startswith("deadlock")
        else:
            assert all(beats.acquire(timeout=60) for _ in range(20)) and events.empty()
        for job in jobs:
            job.close()


@pytest.mark.parametrize(
    ("shares", "waits", "said"),
    [
        ([0.7, 0.7, 0.1, 0.7], 50, "spend 60% of their time waiting for rank 2 on b."),
        ([0.6, 0.5, 0.45, 0.6], 50, None),  # a slow link
        ([0.0, 0.9, 0.9, 0.9], 1, None),  # a long evaluation
        ([0.1, 0.1, 0.6, 0.1], 50, None),  # one rank is faster
    ],
)
def test_a_slow_rank_is_named_once(shares, waits, said):
    watch, hosts = SlowRanks(5), dict(enumerate("aabb"))
    found = [
        watch.review({r: Waited(r + t, t * s, t * waits // 5) for r, s in enumerate(shares)}, hosts)
        for t in range(40)
    ]
    assert [said in text for text in found if text] == ([True] if said else [])


def test_the_notice_of_a_slow_rank_reaches_the_log(monkeypatch):
    timeouts, said = Timeouts(warning=0.4), queue.SimpleQueue()
    monkeypatch.setattr("hvdp.control.rank.heartbeat.notice", said.put)
    with joined(timeouts, [1, 1]) as (clients, _):
        jobs = [JoinedJob(r, ["here"] * 2, client=clients[r], timeouts=timeouts) for r in range(2)]
        for job, share in zip(jobs, (0.5, 0.0), strict=True):
            job.waited = (
                Waited(t, t * share, t * 20) for t, share in enumerate([share] * 999)
            ).__next__
        assert "50% of their time waiting for rank 1" in said.get(timeout=60)
        for job in jobs:
            job.close()


def test_a_bug_in_the_monitor_does_not_end_the_watch(monkeypatch):
    faults, remedy = [KeyError("oops")], StallInspector.remedy

    def faulty(inspector):
        if faults:
            raise faults.pop()
        return remedy(inspector)

    monkeypatch.setattr(StallInspector, "remedy", faulty)
    timeouts = Timeouts(warning=0.4)
    with joined(timeouts, [1, 1]) as (clients, events):
        jobs = [JoinedJob(r, ["here"] * 2, client=clients[r], timeouts=timeouts) for r in range(2)]
        for job, name in zip(jobs, "ab", strict=True):
            job.report_waits(lambda name=name: waiting_for(name))
        assert events.get(timeout=60).text.startswith("deadlock") and not faults
        for job in jobs:
            job.close()


def test_a_daemon_thread_counts_once_it_has_submitted():
    submit, submitted, finished, seen = *(threading.Event() for _ in range(3)), queue.SimpleQueue()

    def helper(engine):
        submit.wait()
        calls.start(engine.communicators[0], Gather(), "barrier", "early")
        submitted.set()
        finished.wait()

    def rank_main(engine):
        if engine.job.rank == 0:
            threading.Thread(target=helper, args=(engine,), name="helper", daemon=True).start()
            seen.put(engine.job)
        else:
            sample = seen.get().sample
            before = wait_until(sample)
            submit.set()
            submitted.wait()
            assert "helper" not in before.others and "helper" in sample().others
            assert before.blocked and before.waits[0].name == "late"
            finished.set()
        engine.gather("late", None)

    on_threads(2, rank_main)


@pytest.mark.parametrize(
    ("groups", "counter"),
    [
        ("0::/job\n", "sys/fs/cgroup/job/memory.events"),
        ("4:memory:/job\n0::/\n", "sys/fs/cgroup/memory/job/memory.oom_control"),
        ("0::/\n", "proc/vmstat"),
    ],
)
def test_an_out_of_memory_kill_explains_one_death(tmp_path, groups, counter):
    for name, text in {"proc/self/cgroup": groups, counter: "oom_kill 7\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    kills = OomKills(tmp_path)
    assert not kills.explain_a_death()
    (tmp_path / counter).write_text("oom_kill_disable 0\noom_kill 8\n")
    failure = exit_failure("rank 1", Exited(1, -signal.SIGKILL, kills.explain_a_death()), "")
    assert "SIGKILL (exit code 137); it looks like the out-of-memory killer" in failure.text
    assert not kills.explain_a_death()
