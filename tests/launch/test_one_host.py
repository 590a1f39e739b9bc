"""`horovodrun` with real processes on this host."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdp.launch import output
from tests.harness import horovodrun
from tests.launch.support import (
    RANK,
    idle_job,
    is_gone,
    last_line,
    launch,
    listening_addresses,
    reports,
    wait_until,
)

PYTHON = sys.executable


@pytest.mark.quick
def test_ranks_know_their_places():
    done = launch("-np", 3, "-H", "localhost:2,127.0.0.1:9", PYTHON, RANK, "describe")
    assert done.returncode == 0, done.stderr
    names = ("local_rank", "local_size", "cross_rank", "cross_size", "backend", "address")
    assert [tuple(report[name] for name in names) for report in reports(done.stdout)] == [
        (0, 2, 0, 2, "auto", "127.0.0.1"),
        (1, 2, 0, 1, "auto", "127.0.0.1"),
        (0, 1, 1, 2, "auto", "127.0.0.1"),
    ]


def test_variables_and_threads(monkeypatch):
    show = "echo $HOROVOD_RANK $HOROVOD_SIZE $HOROVOD_HOSTNAME $OMP_NUM_THREADS $PMI_RANK."
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    crowd = len(os.sched_getaffinity(0)) + 1
    lines = launch("-np", crowd, "sh", "-c", show, env={"PMI_RANK": "5"}).stdout.splitlines()
    assert set(lines) == {f"[{r}]<stdout>:{r} {crowd} localhost 1 ." for r in range(crowd)}
    chosen = launch("-np", 2, "sh", "-c", show, env={"OMP_NUM_THREADS": "7"}).stdout
    assert "[1]<stdout>:1 2 localhost 7 .\n" in chosen


def test_ranks_get_torchruns_variables_and_not_those_of_an_enclosing_job():
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK"
    names += " MASTER_ADDR TORCHELASTIC_USE_AGENT_STORE MASTER_PORT"
    show = ("sh", "-c", " ".join(["echo", *(f"${{{name}--}}" for name in names.split())]))
    enclosing = dict.fromkeys(names.split(), "7")

    def found(*words, env=enclosing):
        lines = launch("-np", 3, "-H", "localhost:1,127.0.0.1:2", *words, *show, env=env).stdout
        return sorted(re.findall(":(.*)", lines))

    places = ["0 3 0 1 0 2 0", "1 3 0 2 1 2 1", "2 3 1 2 1 2 2"]
    for lines in (found(), found("--mpi")):
        port = lines[0].split()[-1]
        assert lines == [f"{each} 127.0.0.1 False {port}" for each in places] and int(port) > 1023
    assert found("MASTER_PORT=29400")[2].endswith(" 127.0.0.1 False 29400")
    assert found("--min-np", 3, env={}) == [each[:7] + " -" * 6 for each in places]
    assert found("HVDP_WARN_IF_LONELY=0", env={"RANK": "7"}) == [" ".join("-" * 10)] * 3


def test_a_ddp_script_that_never_imports_hvdp_trains_together():
    script = """if True:
        import torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([1.0 + torch.distributed.get_rank()])).backward()
        print("gradient", model.module.weight.grad.item())
        torch.distributed.destroy_process_group()
    """
    done = launch("-np", 2, PYTHON, "-c", script, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0 and done.stdout.count("gradient 1.5\n") == 2, done.stderr


def test_an_elastic_job_explains_why_it_has_no_master_addr():
    done = launch("--min-np", 1, "sh", "-u", "-c", "echo $MASTER_ADDR")
    assert done.returncode == 1 and "An elastic job has no MASTER_ADDR" in last_line(done)


def test_a_real_horovod_is_refused_in_the_ranks(tmp_path):
    (tmp_path / "horovod").mkdir()
    (tmp_path / "horovod/__init__.py").touch()
    done = launch("-np", 2, PYTHON, "-c", "import horovod", cwd=tmp_path)
    assert done.returncode == 1 and "cannot join this job's ranks" in last_line(done)


def test_output_that_cannot_be_saved_is_no_success(tmp_path):
    script = f"ln -sf /dev/full {tmp_path}/rank.0/stdout; echo lost"
    done = launch("-np", 1, "--output-filename", tmp_path, "sh", "-c", script)
    assert done.returncode == 1 and "rank.0/stdout was lost: No space left" in last_line(done)


def test_output_is_marked_and_also_saved(tmp_path):
    script = r"printf 'a\rb\n\377'; echo oops >&2; cat"
    command = horovodrun("-np", 11, "--output-filename", tmp_path, "sh", "-c", script)
    done = subprocess.run(command, input=b"typed", capture_output=True)
    saved = b"[3]<stdout>:a\r[3]<stdout>:b\n[3]<stdout>:\xff\n"
    assert (tmp_path / "rank.03" / "stdout").read_bytes() == saved
    assert (tmp_path / "rank.10" / "stderr").read_bytes() == b"[10]<stderr>:oops\n"
    assert b"[0]<stdout>:\xfftyped\n" in done.stdout
    assert sorted(done.stderr.split()) == sorted(b"[%d]<stderr>:oops" % r for r in range(11))


def test_timestamps_precede_the_bracket():
    text = launch("-np", 1, "-prefix-timestamp", "echo", "hi").stdout
    assert re.fullmatch(r"\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}\[0\]<stdout>:hi\n", text)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("ab\r\n", max_size=4).map(str.encode), max_size=6))
def test_output_does_not_depend_on_how_it_is_cut(pieces):
    def relayed(parts):
        stream, written = output.RankOutput(0, "stdout", None, False), []
        stream._deliver = written.append
        for part in parts:
            stream.feed(part)
        stream.finish()
        return b"".join(written)

    whole = b"".join(pieces)
    assert relayed(pieces) == relayed([whole])
    assert relayed(pieces).replace(b"[0]<stdout>:", b"").rstrip(b"\n") == whole.rstrip(b"\n")


def test_no_line_is_lost_or_torn():
    lines = launch("-np", 3, "seq", 50000).stdout.splitlines()
    assert sorted(lines) == sorted(f"[{r}]<stdout>:{n + 1}" for r in range(3) for n in range(50000))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("raise", "raised KeyError: 'no such sample'"),
        ("exit", "exited with code 1; its last words: the disk is full"),
        ("kill", "was killed by SIGKILL (exit code 137)"),
    ],
)
def test_the_last_line_names_the_failure(how, cause):
    done = launch("-np", 3, PYTHON, RANK, "fail", how)
    assert done.returncode == 1
    assert last_line(done).startswith(f"horovodrun: the job failed: rank 2 on localhost {cause}")


def test_a_rank_that_never_joins_is_named():
    done = launch("-np", 2, PYTHON, RANK, "desert")
    assert "rank 1 on localhost exited with code 0 while rank 0 waited" in last_line(done)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-program"], "command not found: no-such-program"),
        (["python train.py"], "without quotes"),
        ([RANK], f"try `python {RANK}`"),
        ([PYTHON, "-u", "missing.py"], "the script missing.py does not exist"),
    ],
)
def test_a_bad_command_gets_one_line(command, message):
    done = launch("-np", 2, *command)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and message in line


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_nothing_outlives_the_launcher(number, code):
    with idle_job(horovodrun("-np", 2, PYTHON, RANK, "idle"), 2) as (launcher, ranks):
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert {rank["child"] for rank in ranks} < {process.pid for process in family}
        os.kill(ranks[1]["pid"], signal.SIGSTOP)
        launcher.send_signal(number)
        assert launcher.wait() == code
        wait_until(lambda: all(map(is_gone, family)))


def test_a_rank_that_ignores_sigterm_is_killed():
    with idle_job(horovodrun("-np", 2, PYTHON, RANK, "idle", "stubborn"), 2) as (launcher, ranks):
        family = psutil.Process(launcher.pid).children(recursive=True)
        os.kill(ranks[0]["pid"], signal.SIGKILL)
        assert launcher.wait() == 1
        assert all(map(is_gone, family))


def test_a_one_host_job_keeps_to_itself():
    with idle_job(horovodrun("-np", 2, "--verbose", PYTHON, RANK, "idle"), 2) as (launcher, ranks):
        family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(True)]
        assert listening_addresses(family) == {"127.0.0.1"}
        commands = " ".join(word for process in family for word in process.cmdline())
        launcher.terminate()
        assert ranks[0]["secret"] not in commands + launcher.stderr.read()


def test_a_forked_child_neither_leaves_nor_hides_a_death(tmp_path):
    try:
        done = launch("-np", 2, PYTHON, RANK, "fork", env={"DONE": str(tmp_path / "done")})
    finally:
        (tmp_path / "done").touch()
    (report,) = reports(done.stdout)
    assert (report["left"], report["error"]) == ([], "rank 1 on localhost died.")


def test_a_list_of_ranks_becomes_the_world():
    found = reports(launch("-np", 3, PYTHON, RANK, "subset").stdout)
    assert [(report["was"], report["size"]) for report in found] == [(2, 2), (0, 2)]


def test_comm_world_is_never_silently_a_world_of_one(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('the user has one too')")
    done = launch("-np", 2, PYTHON, "-c", "from mpi4py import MPI")
    assert done.returncode == 1 and "horovodrun --mpi" in last_line(done)
    done = launch("-np", 2, PYTHON, "-c", "pass", env={"PYTHONPATH": str(tmp_path)})
    assert "[1]<stdout>:the user has one too" in done.stdout
