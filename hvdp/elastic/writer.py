"""Writes commits to a folder while training goes on."""

from __future__ import annotations

import atexit
import os
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from hvdp.control.rank import preemption
from hvdp.core import devices
from hvdp.elastic.folder import CommitFolder
from hvdp.log import fatal, log
from hvdp.threads import in_background


class Commit(NamedTuple):
    number: int
    content: dict[str, object]
    """The state's copies themselves, which later commits replace and never change."""
    frozen: Sequence[object] = ()


class CommitWriter:
    """Every rank has one, which holds its newest commit, since any may have to write the last.

    The training thread makes all calls, and a signal handler `hurry`. Only the leading rank, which
    is the first that is not in `join()`, has the thread that writes. If that falls behind it skips
    to the newest commit, so copies never pile up.
    """

    def __init__(self, folder: CommitFolder, every: int) -> None:
        self.folder, self._every = folder, every
        self.written = 0
        """The number of the newest commit that this rank knows to be in the folder."""
        self._newest = Commit(0, {})
        self._leads = False
        self._unpicklable = 0
        self._cause = ""
        """Why the last write failed."""
        self._pid = os.getpid()
        # True stands for whichever commit is the newest by then, and False ends the thread.
        self._due: queue.SimpleQueue[Commit | bool] = queue.SimpleQueue()
        self._writing = threading.Lock()
        self._thread: Future[None] | None = None

    def is_due(self, number: int) -> bool:
        return number % self._every == 0

    def offer(self, commit: Commit, leads: bool) -> None:
        """Returns at once. Raises what an earlier commit has, if that could not be pickled."""
        if self._thread is not None and self._thread.done():
            self._join()
        self._newest, self._leads = commit, leads
        if not leads:
            return
        if self._thread is None:
            self._thread = in_background("hvdp-commit", self._serve, self._due)
            atexit.register(self._finish_at_exit)
            devices.before_ending.add(self._write_newest)
        if self.is_due(commit.number) or preemption.is_asked():
            self._due.put(self._writing.locked() or commit)

    def hurry(self) -> None:
        """Begin on the newest commit now, since the job may be killed before it makes another."""
        if self._leads:
            self._due.put(True)

    def finish(self, in_place_of_leader: bool = False) -> str:
        """On the leading rank, wait until the newest commit is on disk, or else say why not."""
        if os.getpid() != self._pid:
            return ""
        self._join()
        if not (self._leads or in_place_of_leader):
            return ""
        self._write_newest()
        if self.written >= self._newest.number:
            return ""
        return (
            f"{preemption.UNWRITTEN} to {self.folder.path} ({self._cause}), so the work from "
            f"commit {self.written + 1} to {self._newest.number} is lost. Make room there, or "
            "choose another folder."
        )

    def _finish_at_exit(self) -> None:
        if failure := self.finish():
            fatal(failure)

    def _join(self) -> None:
        if (thread := self._thread) is not None:
            self._due.put(False)
            thread.exception()  # another signal's handler may interrupt this wait
            self._thread, self._due = None, queue.SimpleQueue()
            atexit.unregister(self._finish_at_exit)
            devices.before_ending.discard(self._write_newest)
            thread.result()

    def _serve(self, due: queue.SimpleQueue[Commit | bool]) -> None:
        while commit := due.get():
            self._write(self._newest if commit is True else commit)
            del commit  # or its copies would outlive the next commit

    def _write_newest(self) -> None:
        self._write(self._newest)

    def _write(self, commit: Commit) -> None:
        try:
            with self._writing:
                if commit.number > max(self.written, self._unpicklable):
                    self.folder.write(*commit)
                    self.written = commit.number
        except OSError as error:
            # Training goes on, since the state is safe in memory and a later write may succeed.
            self._cause = error.strerror or str(error)
            log(
                "ERROR",
                f"Commit {commit.number} could not be written to {self.folder.path} "
                f"({self._cause}). The job will fail unless its last commit can be.",
            )
        except Exception as error:
            self._unpicklable, self._cause = commit.number, str(error)
            raise ValueError(
                f"Commit {commit.number} could not be written to {self.folder.path}, since it "
                f"cannot be pickled ({error}). Keep that value outside the state."
            ) from error
