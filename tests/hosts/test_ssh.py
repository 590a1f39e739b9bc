"""`horovodrun` across hosts: namespaces with real sshd, unequal interface names and decoys."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.harness import ROOT
from tests.hosts.cluster import SPARE_PORT
from tests.launch.support import RANK, idle_job, last_line, reports, wait_until

PYTHON = sys.executable
TENSOR_BYTES = 4 << 20


def wait_until_empty(cluster):
    wait_until(lambda: not any(host.pids() for host in cluster.hosts))


@pytest.mark.parametrize("flag", ["--gloo", "--mpi"])
def test_a_sum_crosses_the_network_once(cluster, flag):
    """On 2 + 2 ranks, and then on 2 + 1."""
    done = cluster.horovodrun([2, 2, 0], flag, PYTHON, RANK, "reduce_on_four_and_on_three")
    assert done.returncode == 0, done.stderr
    found = sorted((r["size"], r["totals"]) for r in reports(done.stdout))
    assert found == [(3, [6])] * 3 + [(4, [10])] * 4
    sent = [int(count) / TENSOR_BYTES for count in re.findall(r"sent (\d+) bytes", done.stdout)]
    assert len(sent) == 2 and all(1 < each < 1.5 for each in sent)
    wait_until_empty(cluster)


def test_mpich_with_the_launchers_host_listed_last(cluster, mpich_python):
    words = ["--mpi", "-H", "host1:2,localhost:1", mpich_python, RANK, "describe"]
    done = cluster.horovodrun([1, 2, 0], *words, python=mpich_python)
    assert done.returncode == 0, done.stderr
    found = [(r["address"], r["total"]) for r in reports(done.stdout)]
    assert found == [("10.77.0.2", 6), ("10.77.0.2", 6), ("10.77.0.1", 6)]


def test_words_paths_and_variables_stay_text(cluster, tmp_path):
    awkward = ["a b", "$HOME", "`echo x`;", "it's", '"', "*", "new\nline", "é", ""]
    folder = tmp_path / "it's a $folder"
    folder.mkdir()
    (folder / "hosts").write_text("host1 slots=2\nhost2\n")
    env = {**os.environ, "NOTE": "$(echo no) 'x'", "PATH": f"{folder}:{os.environ['PATH']}"}
    flags = ["-np", 3, "--hostfile", "hosts", "-p", SPARE_PORT, "-i", cluster.spare_key]
    words = [PYTHON, "-m", "hvdp", "run", *flags, PYTHON, RANK, "describe", *awkward]
    done = cluster.hosts[0].run(*words, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    found = reports(done.stdout)
    assert [report["address"] for report in found] == ["10.77.0.2", "10.77.0.2", "10.77.0.3"]
    for report in found:
        assert (report["arguments"], report["cwd"]) == (awkward, str(folder))
        assert report["note"] == env["NOTE"]


def test_the_gpu_choice_stays_on_the_launchers_host(cluster):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "3"}
    show = "echo $(hostname) $CUDA_VISIBLE_DEVICES $NCCL_SOCKET_IFNAME"
    words = ["--network-interface", "link0,link1", "sh", "-c", show]
    lines = cluster.horovodrun([1, 1, 0], *words, env=env).stdout.splitlines()
    assert sorted(lines) == ["[0]<stdout>:host0 3 =link0,link1", "[1]<stdout>:host1 =link0,link1"]


def test_run_returns_results_from_other_hosts(cluster):
    code = "import horovod, socket; print(horovod.run(socket.gethostname, num_proc=2, hosts=%r))"
    done = cluster.hosts[0].run(PYTHON, "-c", code % "host2:1,host0:1")
    assert done.stdout == "['host2', 'host0']\n", done.stderr


def test_a_remote_failure_is_named(cluster):
    done = cluster.horovodrun([1, 1, 0], PYTHON, RANK, "fail", "raise")
    assert last_line(done).endswith("rank 1 on host1 raised KeyError: 'no such sample'")
    wait_until_empty(cluster)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-p", SPARE_PORT], "Permission denied"),
        (["--network-interface", "link0"], "host host1: no interface named link0"),
    ],
)
def test_a_host_that_cannot_take_part_gets_one_line(cluster, flags, message):
    done = cluster.horovodrun([1, 1, 0], *flags, "true")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and message in line
    wait_until_empty(cluster)


def test_an_unknown_host_is_named_at_once_and_tried_until_the_timeout(cluster):
    done = cluster.horovodrun([1, 0, 0], "-H", "host9:1", "--start-timeout", 2, "true")
    first, last = done.stderr.splitlines()
    assert all("host host9: ssh failed (ssh: Could not resolve" in line for line in (first, last))
    assert done.returncode == 1 and "s more" in first


@pytest.mark.parametrize("elastic", [False, True])
def test_a_host_whose_sshd_is_late_takes_part(cluster, elastic):
    """The elastic job has given it up by then, but not for good."""
    flags = ["-H", "host0:1,host1:1", "--min-np", 1, "--start-timeout", 3] if elastic else []
    awaited = "the host is tried again" if elastic else "Connection refused); trying"
    script = "hostname; until [ -e /dev/shm/end ]; do sleep 0.1; done" if elastic else "hostname"
    command = cluster.horovodrun_command([1, int(not elastic), 0], *flags, "sh", "-c", script)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with contextlib.ExitStack() as closed:
        closed.enter_context(cluster.hosts[1].firewall("tcp dport 22 reject with tcp reset"))
        with subprocess.Popen(command, **pipes) as launcher:
            try:
                assert any(awaited in line for line in launcher.stdout)
                closed.close()
                assert any(line.endswith(":host1\n") for line in launcher.stdout)
            finally:
                launcher.terminate()
    wait_until_empty(cluster)


@pytest.mark.parametrize("route", ["kubexec", "kubexec --mpi", "HVDP_SSH"])
def test_a_remote_shell_that_is_not_ssh(cluster, tmp_path, route):
    """The stand-in for kubectl takes no option of ssh's, and passes input on only with -i."""
    scripts = {
        "kubectl": 'case "$*" in\n"exec -i host1 --container main -- /bin/sh -c "*) n= ;;\n'
        '"exec host1 "*) n=-n ;;\n*) exit 9 ;;\nesac\nfor last; do :; done\n'
        'exec ssh $n -o StrictHostKeyChecking=accept-new host1 "$last"',
        "kubexec.sh": f"set -x\npod=$1\nshift\n{tmp_path}/kubectl exec $pod --container main "
        '-- /bin/sh -c "$*"',
        "enter": f'exec {tmp_path}/kubectl exec -i "$1" --container main -- /bin/sh -c "$2"',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o700)
    env = {"OMPI_MCA_plm_rsh_agent": str(tmp_path / "kubexec.sh")}
    env |= {"HVDP_SSH": str(tmp_path / "enter")} if route == "HVDP_SSH" else {}
    done = cluster.horovodrun([0, 2, 0], *route.split()[1:], "hostname", env=os.environ | env)
    assert done.stdout.count(":host1\n") == 2, done.stderr
    wait_until_empty(cluster)


def test_a_script_missing_on_one_host(cluster):
    cluster.hosts[0].run("touch", "/dev/shm/train.py", check=True)
    done = cluster.horovodrun([1, 1, 0], PYTHON, "/dev/shm/train.py")
    (line,) = done.stderr.splitlines()
    assert "host host1: the script /dev/shm/train.py does not exist" in line


def test_another_version_on_one_host(cluster):
    copy = (
        f"cp -r {ROOT}/hvdp /dev/shm && echo '__version__ = \"0.0.1\"' >> /dev/shm/hvdp/_version.py"
    )
    cluster.hosts[1].run("sh", "-c", copy, check=True)
    done = cluster.horovodrun([1, 1, 0], "true", env={**os.environ, "PYTHONPATH": "/dev/shm"})
    cluster.hosts[1].run("rm", "-r", "/dev/shm/hvdp", check=True)
    (line,) = done.stderr.splitlines()
    assert "host host1: it has hvdp 0.0.1" in line


def test_a_firewall_is_reported_with_the_addresses_tried(cluster):
    with cluster.hosts[0].firewall("ct state new meta l4proto tcp reject with tcp reset"):
        done = cluster.horovodrun([1, 1, 0], "true")
    (line,) = done.stderr.splitlines()
    for part in ("host host1 cannot reach", "10.88.0.1", "10.77.0.1", "--network-interface"):
        assert part in line


@pytest.mark.parametrize("victim", ["launcher", "ssh"])
def test_remote_ranks_end_with_the_launcher_or_its_link(cluster, victim):
    command = cluster.horovodrun_command([1, 2, 0], PYTHON, RANK, "idle")
    with idle_job(command, 3) as (launcher, ranks):
        everyone = [psutil.Process(pid) for host in cluster.hosts for pid in host.pids()]
        assert not any(ranks[0]["secret"] in " ".join(each.cmdline()) for each in everyone)
        (ssh,) = [each for each in everyone if each.name() == "ssh"]
        os.kill(launcher.pid if victim == "launcher" else ssh.pid, signal.SIGKILL)
        wait_until_empty(cluster)
        if victim == "ssh":
            assert "host host1 (ranks 1-2): the ssh link ended" in launcher.stderr.read()
