"""Starting the launcher and watching what it leaves behind."""

import contextlib
import json
import os
import re
import subprocess
import sys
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


@contextlib.contextmanager
def idle_job(command, size, **options):
    """A running launcher, once its `rank.py idle` ranks have all reported, and their reports."""
    process = subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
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
