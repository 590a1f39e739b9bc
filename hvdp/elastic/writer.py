"""Writes commits to a folder while training goes on."""

from __future__ import annotations

import atexit
import os
import queue
import threading
from concurrent.futures import Future
from typing import NamedTuple

from hvdp.control import preemption
from hvdp.control.network import in_background
from hvdp.elastic.folder import CommitFolder
from hvdp.log import log


class Commit(NamedTuple):
    number: int
    content: dict[str, object]
    """The state's copies themselves, which later commits replace and never change."""


class CommitWriter:
    """Every rank has one, which holds its newest commit, since any may have to write the last.

    The training thread makes all calls, and a signal handler `hurry`. Only rank 0 has the thread
    that writes. If that falls behind it skips to the newest commit, so copies never pile up.
    """

    def __init__(self, folder: CommitFolder, every: int) -> None:
        self.folder, self._every = folder, every
        self.written = 0
        """The number of the newest commit that this rank knows to be in the folder."""
        self._newest = Commit(0, {})
        self._is_rank_0 = False
        self._failed = 0
        self._pid = os.getpid()
        # True stands for whichever commit is the newest by then, and False ends the thread.
        self._due: queue.SimpleQueue[Commit | bool] = queue.SimpleQueue()
        self._writing = threading.Lock()
        self._thread: Future[None] | None = None

    def resumed_from(self, number: int) -> None:
        self.written = number

    def offer(self, commit: Commit, is_rank_0: bool) -> None:
        """Returns at once. Raises what an earlier commit has, if that could not be pickled."""
        if self._thread is not None and self._thread.done():
            self._join()
        self._newest, self._is_rank_0 = commit, is_rank_0
        if not is_rank_0:
            return
        if self._thread is None:
            self._thread = in_background(self._serve, self._due)
            atexit.register(self.finish)
        if commit.number % self._every == 0 or preemption.is_asked():
            self._due.put(self._writing.locked() or commit)

    def hurry(self) -> None:
        """Begin on the newest commit now, since the job may be killed before it makes another."""
        if self._is_rank_0:
            self._due.put(True)

    def finish(self, in_place_of_rank_0: bool = False) -> bool:
        """On rank 0, return once the newest commit is on disk. False if that write has failed."""
        if os.getpid() != self._pid:
            return True
        self._join()
        if not (self._is_rank_0 or in_place_of_rank_0):
            return True
        self._write(self._newest)
        return self.written >= self._newest.number

    def _join(self) -> None:
        if (thread := self._thread) is not None:
            self._due.put(False)
            thread.exception()  # another signal's handler may interrupt this wait
            self._thread, self._due = None, queue.SimpleQueue()
            atexit.unregister(self.finish)
            thread.result()

    def _serve(self, due: queue.SimpleQueue[Commit | bool]) -> None:
        while commit := due.get():
            self._write(self._newest if commit is True else commit)
            del commit  # or its copies would outlive the next commit

    def _write(self, commit: Commit) -> None:
        if commit.number <= max(self.written, self._failed):
            return
        try:
            with self._writing:
                self.folder.write(*commit)
            self.written = commit.number
        except OSError as error:
            # Raising would end one rank 0 after the other, and the state with them.
            self._failed = commit.number
            log(
                "ERROR",
                f"Commit {commit.number} could not be written to {self.folder.path} "
                f"({error.strerror or error}), so it is only in memory.",
            )
        except Exception as error:
            self._failed = commit.number
            raise ValueError(
                f"Commit {commit.number} could not be written to {self.folder.path}, since it "
                f"cannot be pickled ({error}). Keep that value outside the state."
            ) from error
