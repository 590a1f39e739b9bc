"""Starts an elastic job, follows its workers' diaries, and judges how it ended."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from hvdp.control.rank import preemption
from hvdp.elastic.folder import CommitFolder
from tests.elastic.on_numpy import RECORD, in_one_process
from tests.harness import ROOT, horovodrun
from tests.launch.support import is_gone, wait_until


class Job:
    """`hosts` are a discovery script's first lines, and `settings` reach the workers.

    `launcher` makes a command of the flags and the worker's, and `server` is a `forking.Server`.
    """

    def __init__(
        self,
        folder,
        *flags,
        worker="on_numpy",
        hosts=None,
        env=(),
        on=None,
        launcher=horovodrun,
        server=None,
        **settings,
    ):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self._events, self._read, self._commits = [], {}, settings.get("commits")
        if hosts is not None:
            self.offer(hosts)
            flags = (*flags, "--host-discovery-script", f"cat '{self.folder}/hosts'")
        self._server, module = server, f"tests.elastic.{worker}"
        words = server.command(module) if server else [sys.executable, "-m", module]
        command = launcher(*flags, *words)
        ours = {"TEST_FOLDER": str(self.folder), "TEST_SETTINGS": json.dumps(settings)}
        with (self.folder / "log").open("wb") as log:
            self.launcher = subprocess.Popen(
                on.command(*command, cwd=ROOT) if on else command,
                cwd=ROOT,
                env={**os.environ, **ours, **dict(env)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        (self.folder / "hold").unlink(missing_ok=True)
        self.launcher.terminate()
        self.launcher.wait()
        if kind:
            print(self.output[-8000:])

    @property
    def output(self):
        return (self.folder / "log").read_text()

    def offer(self, hosts):
        (self.folder / "draft").write_text(hosts)
        (self.folder / "draft").replace(self.folder / "hosts")

    def events(self, kind):
        for path in self.folder.glob("diary.*"):
            with path.open("rb") as diary:
                diary.seek(self._read.get(path, 0))
                whole = diary.read().split(b"\n")[:-1]
            self._read[path] = self._read.get(path, 0) + sum(len(line) + 1 for line in whole)
            self._events += map(json.loads, whole)
        found = [event for event in self._events if event["kind"] == kind]
        return sorted(found, key=lambda event: event["time"])

    def until(self, condition, seconds=90):
        def holds():
            has_ended = self.launcher.poll() is not None
            result = condition()
            assert result or not has_ended, "the job ended"
            return result

        return wait_until(holds, seconds)

    def offer_when_paused(self, step, hosts):
        self.until(lambda: step in [event["step"] for event in self.events("paused")], 150)
        self.offer(hosts)

    def group(self):
        """The latest word of each running worker that has the state, in rank order."""
        latest = {event["pid"]: event for event in self.events("resumed")}
        return sorted((e for pid, e in latest.items() if runs(pid)), key=lambda e: e["rank"])

    def settled(self, *sizes):
        """Waits until so many ranks have made a commit together, and returns their process ids."""

        def pids():
            group = self.group()
            size, places = len(group), [(event["rank"], event["size"]) for event in group]
            if size not in sizes or places != [(rank, size) for rank in range(size)]:
                return None
            commits = self.events("committed")
            is_training = commits and commits[-1]["time"] > max(e["time"] for e in group)
            return is_training and [event["pid"] for event in group]

        return self.until(pids)

    def end(self, code=0):
        (self.folder / "stop").touch()
        assert self.launcher.wait(150) == code
        assert not any(runs(int(path.suffix[1:])) for path in self.folder.glob("diary.*"))
        return self.events("done")

    def hold_a_write(self):
        """Returns the process id of a rank that is in the middle of one, until `hold` is gone."""
        earlier = len(self.events("writing"))
        (self.folder / "hold").touch()
        return self.until(lambda: self.events("writing")[earlier:])[0]["pid"]

    def signal_everything(self, number):
        """As a scheduler does. Returns the processes."""
        launcher = psutil.Process(self.launcher.pid)
        family = {launcher, *launcher.children(recursive=True)}
        family.update(psutil.Process(self._server.pid).children() if self._server else ())
        for process in sorted(family, key=lambda process: process.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return family

    def check_stopped(self, code=143):
        """The job ends by itself, and every step that it committed is in the folder."""
        assert self.launcher.wait(150) == code
        _, content = CommitFolder(self._commits).read()
        self.check_commits(content["history"])
        assert "Traceback" not in self.output and "grace of" not in self.output
        return content

    def check_commits(self, history):
        for commit in self.events("committed"):
            end = commit["step"] * RECORD.size
            assert history[end - RECORD.size : end].hex() == commit["record"], "a commit was lost"

    def cause(self):
        """The last line of a job that fails by itself."""
        assert self.launcher.wait(150) == 1
        return self.output[self.output.rindex("horovodrun: ") :].strip()

    def check_replicas(self):
        """Ends an `on_numpy` job, which must have trained as one process would. Returns results."""
        done = self.end()
        assert len({json.dumps([e["step"], e["weights"], e["history"]]) for e in done}) == 1
        history = bytes.fromhex(done[0]["history"])
        assert len(history) == done[0]["step"] * RECORD.size
        np.testing.assert_allclose(done[0]["weights"], in_one_process(history), rtol=1e-9)
        self.check_commits(history)
        return done


@contextlib.contextmanager
def forgetting_signals():
    """For a process that goes on to other tests, and must not go on stopping or listening."""
    handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with mock.patch.multiple(preemption, _asked=False, _listeners=set()):
            yield
    finally:
        signal.signal(signal.SIGTERM, handler)


def runs(pid):
    try:
        return not is_gone(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False
