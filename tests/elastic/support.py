"""Starts an elastic job, follows its workers' diaries, and judges how it ended."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil

from tests.elastic.on_numpy import RECORD, in_one_process
from tests.harness import ROOT, horovodrun
from tests.launch.support import is_gone, wait_until


class Job:
    """`hosts` are a discovery script's first lines, and `settings` reach the workers."""

    def __init__(self, folder, *flags, worker="on_numpy", hosts=None, env=(), on=None, **settings):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self._events, self._read = [], {}
        if hosts is not None:
            self.offer(hosts)
            flags = (*flags, "--host-discovery-script", f"cat '{self.folder}/hosts'")
        command = horovodrun(*flags, sys.executable, "-m", f"tests.elastic.{worker}")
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

    def settled(self, size):
        """Waits until `size` ranks have made a commit together, and returns their process ids."""

        def pids():
            group = self.group()
            if [(e["rank"], e["size"]) for e in group] != [(rank, size) for rank in range(size)]:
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
        for commit in self.events("committed"):
            end = commit["step"] * RECORD.size
            assert history[end - RECORD.size : end].hex() == commit["record"], "a commit was lost"
        return done


def runs(pid):
    try:
        return not is_gone(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False
