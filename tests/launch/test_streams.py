"""Streams that are closed, full or flooded, and text that a terminal would obey."""

import os
import select
import shlex
import subprocess
import threading
import unicodedata

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdp.control.stalls import CommunicatorState, RankSnapshot, StallInspector, WaitState
from hvdp.launch import output
from hvdp.launch.errors import LaunchError
from hvdp.launch.hosts.discovery import HostDiscoveryScript
from hvdp.log import notice, printable
from tests.harness import horovodrun, run_command
from tests.launch.support import is_gone, wait_until


def in_shell(rank, redirections):
    line = f"{shlex.join(horovodrun('-np', 2, 'sh', '-c', rank))} {redirections}"
    return run_command(["bash", "-o", "pipefail", "-c", line], timeout=60)


def test_closed_streams_are_like_dev_null(tmp_path):
    rank = f"cat && echo out && echo err >&2 && touch {shlex.quote(str(tmp_path))}/$HOROVOD_RANK"
    assert in_shell(rank, "<&- >&- 2>&-").returncode == 0
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


def test_the_job_ends_when_its_reader_does():
    done = in_shell("yes", "| head -n 1")
    assert (done.returncode, done.stdout[3:]) == (141, "<stdout>:y\n")
    assert done.stderr == "horovodrun: stopped by SIGPIPE; all ranks were ended\n"


def test_a_full_disk_does_not_stop_the_ranks_and_is_no_success():
    done = in_shell("seq 50000; echo finished >&2", "> /dev/full")
    assert done.returncode == 1 and done.stderr.count("finished") == 2
    assert [line for line in done.stderr.splitlines() if "finished" not in line] == [
        "horovodrun: cannot write to stdout: No space left on device; the job goes on",
        "horovodrun: every rank succeeded, but some of their stdout was lost: "
        "No space left on device",
    ]


def test_a_reader_that_has_stopped_does_not_hold_up_the_end():
    reader, writer = os.pipe()
    with subprocess.Popen(horovodrun("-np", 1, "yes"), stdout=writer, stderr=writer) as launcher:
        try:
            wait_until(lambda: not select.select([], [writer], [], 0)[1])
            launcher.terminate()
            assert launcher.wait(25) == 143  # which is before the grace is over
        finally:
            os.close(reader)
            os.close(writer)


def test_a_pipe_that_would_block_loses_nothing():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    output.is_stopping.clear()
    data = os.urandom(1 << 20)
    threading.Thread(target=lambda: (output.write_all(writer, data), os.close(writer))).start()
    with open(reader, "rb", buffering=0) as pipe:
        assert b"".join(iter(lambda: pipe.read(512), b"")) == data


@pytest.mark.parametrize("script", ["yes a:1", "yes >&2"])
def test_a_discovery_script_that_floods_is_refused(script):
    with pytest.raises(LaunchError, match="printed over the limit of 1024 KiB"):
        HostDiscoveryScript(script).find_available_hosts_and_slots()


def test_a_discovery_script_is_heard_out_and_leaves_nothing_running():
    script = "sleep 600 >/dev/null & echo pid$!:1; (sleep 0.2; echo late:2) &"
    name, late = HostDiscoveryScript(script).find_available_hosts_and_slots()
    assert late == "late"
    pid = int(name.removeprefix("pid"))
    wait_until(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(st.characters(max_codepoint=0x2100)))
def test_only_control_characters_are_escaped(text):
    shown = printable(text)
    assert not [each for each in shown if unicodedata.category(each) in ("Cc", "Zl", "Zp")]
    assert shown == text or not text.isprintable()
    assert printable(text, lines=True).count("\n") == text.count("\n")


def test_a_name_cannot_steer_the_terminal(capsys):
    name = "größe\x1b[2J\r\n\x9b"
    pending = CommunicatorState(0, None, 0, True, False, {name: 9.0})
    waiting = RankSnapshot([pending], [WaitState(0, name, 1, "")], "", True, [])
    stalls = StallInspector({0: "host\x07", 1: "b"}, {0: waiting}, set())
    report = "\n".join([*stalls.missing_lines(1, 0), *stalls.waiting_lines()])
    notice(report)
    output.say(report)
    lines = capsys.readouterr().err.split("\n")
    assert len(lines) == 7 and all(line.isprintable() for line in lines)
    assert lines[1] == lines[4] == r"1: [größe\x1b[2J\r\n\x9b]"
