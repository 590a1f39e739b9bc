"""Starting the launcher and watching what it leaves behind."""

import contextlib
import fcntl
import json
import os
import re
import select
import shlex
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import psutil

from tests.harness import ROOT, horovodrun, run_command

RANK = str(Path(__file__).with_name("rank.py"))
_HIDE = """
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in {} else find_spec(name, *rest)
"""


def launch(*words, python=sys.executable, **options):
    return run_command(horovodrun(*words, python=python), **options)


def hiding(folder, *packages, setup=""):
    """Variables under which every Python, at any depth, lacks these packages and runs `setup`."""
    (folder / "sitecustomize.py").write_text(_HIDE.format(packages) + setup)
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}


def last_line(done):
    return done.stderr.splitlines()[-1]


def reports(text):
    """What `rank.py` printed, by rank."""
    found = [json.loads(match) for match in re.findall(r"report (\{.*?\}) end", text)]
    return sorted(found, key=lambda report: report["rank"])


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def heed_the_keyboard():
    """For `preexec_fn`. The tests may run as a background job, which ignores these signals."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def family_of(process):
    return psutil.Process(process.pid).children(recursive=True)


class Shell:
    """An interactive bash on a pseudo-terminal."""

    def __init__(self, env=()):
        def take_terminal():
            heed_the_keyboard()
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        self._terminal, theirs = os.openpty()
        self.process = subprocess.Popen(
            ["bash", "--norc", "--noprofile", "--noediting", "-i"],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            cwd=ROOT,
            env={**os.environ, "PS1": "exit=$? ready> ", "HISTFILE": "", **dict(env)},
            start_new_session=True,
            preexec_fn=take_terminal,
        )
        os.close(theirs)
        self.screen, self._seen = "", 0
        self.expect("ready> ")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in family_of(self.process):
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.kill()
        self.process.wait()
        os.close(self._terminal)

    def type(self, keys):
        os.write(self._terminal, keys.encode())

    def run(self, command, rest=""):
        self.type(f"{shlex.join(map(str, command))} {rest}\n")

    def expect(self, pattern):
        """The first match after the last one."""
        deadline = time.monotonic() + 60
        while not (found := re.compile(pattern).search(self.screen, self._seen)):
            left = max(deadline - time.monotonic(), 0)
            assert select.select([self._terminal], [], [], left)[0], f"{pattern}\n{self.screen}"
            self.screen += os.read(self._terminal, 1 << 16).decode(errors="replace")
        self._seen = found.end()
        return found

    def exit_code(self):
        return int(self.expect(r"exit=(\d+) ready> ")[1])


@contextlib.contextmanager
def idle_job(command, size, **options):
    """A running launcher, once its `rank.py idle` ranks have all reported, and their reports."""
    process = subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **{"preexec_fn": heed_the_keyboard, **options},
    )
    with process:
        try:
            text = ""
            while len(reports(text)) < size:
                line = process.stdout.readline()
                assert line, process.stderr.read()
                text += line
            yield process, reports(text)
        finally:
            process.terminate()


def listening_addresses(processes):
    return {
        connection.laddr.ip
        for process in processes
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
