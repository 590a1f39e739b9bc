"""Signals and the debugger reach a rank on another host."""

import signal
import sys

import psutil

from tests.launch.support import RANK, Shell, idle_job, reports, wait_until


def test_ranks_save_although_ssh_and_the_agents_are_signalled(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RELEASE", str(tmp_path / "release"))
    command = cluster.horovodrun_command([1, 1, 0], sys.executable, RANK, "save")
    with idle_job(command, 2) as (launcher, ranks):
        spared = {pid for rank in ranks for pid in (rank["pid"], rank["loader"])}
        processes = [psutil.Process(pid) for host in cluster.hosts for pid in host.pids() - spared]
        for number in (signal.SIGUSR1, signal.SIGTERM):
            for process in processes:
                if not process.name().startswith("sshd"):
                    process.send_signal(number)
        assert "waiting up to" in launcher.stderr.readline()
        (tmp_path / "release").touch()
        assert [r["heard"] for r in reports(launcher.stdout.read())] == [["SIGTERM", "SIGUSR1"]] * 2
    wait_until(lambda: not any(host.pids() for host in cluster.hosts))


def test_a_rank_on_another_host_gets_the_prompt(cluster):
    with Shell() as shell:
        shell.run(cluster.horovodrun_command([0, 1, 0], sys.executable, "-c", "breakpoint(); 0"))
        shell.expect(r"\[0\] \(Pdb\) ")
        shell.type("import os; os.uname().nodename\nc\n")
        shell.expect("'host1'")
        assert shell.exit_code() == 0
