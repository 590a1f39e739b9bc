"""What a job needs in order to resume, and how its ranks agree on a commit.

Every rank keeps a copy of each commit, and numbers it. `commit()` ends in a collective, so
once it has returned anywhere, all ranks have that copy. After a death the survivors' numbers
differ by one at most. A holder of the highest becomes rank 0, and all take over its copy.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from hvdp.adapter.dlpack import await_results
from hvdp.control.rank import elastic_client, preemption
from hvdp.core import calls, runtime
from hvdp.core.collectives import Gather
from hvdp.elastic.writer import CommitWriter
from hvdp.errors import HorovodInternalError, HostsUpdatedInterrupt, PeerError
from hvdp.log import log, notice
from hvdp.transport.base import Transport
from hvdp.transport.reduction import Reduction

# How long a rank that cannot reach rank 0 watches the folder for the last commit.
_WATCH_SECONDS = 30.0


class _Stop(Gather):
    """Passes SIGTERM on to all ranks. Unlike in a gather, those in `join()` have a say too."""

    kind = "stop"
    signature = ("stop",)
    fits_in_negotiation_message = False

    def run(self, transport: Transport, metadata: Sequence[Any]) -> bool:
        asked = np.array([preemption.is_asked()], np.uint8)
        transport.allreduce([asked], [asked], Reduction("max"))
        if asked[0]:
            preemption.ask()
        return bool(asked[0])


class State:
    """Subclasses supply `save`, `restore` and `sync`, and may supply `reset`.

    `save` and `restore` must not communicate. `bcast_object` and `get_rank` default to hvdp's own.

    Users' values become attributes, so what hvdp itself calls begins with an underscore, as in a
    named tuple. The elastic loop calls `_training`, `_resume`, `_finish`, `_is_stopping` and
    `_stop_alone`, and reads `_commit_number`.
    """

    def __init__(
        self,
        bcast_object: Callable[..., Any] | None = None,
        get_rank: Callable[[], int] | None = None,
    ) -> None:
        self._bcast_object = bcast_object or calls.broadcast_object
        self._rank = get_rank or runtime.rank
        self._reset_callbacks: list[Callable[[], Any]] = []
        self._commit_number = self._agreed = elastic_client.NO_STATE
        """This rank's newest commit, and the newest that it knows all ranks to have."""
        self._writer: CommitWriter | None = None
        self._leader = 0
        """The rank that writes, which is the first that took part in the last commit."""
        self._committing = False
        self._is_unsaved = True
        """Whether the values are ahead of their copy, and are the ones to go on with."""

    def save(self) -> None:
        """Keep a copy of the state in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Go back to that copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Take over rank 0's state. All ranks call."""
        raise NotImplementedError

    def reset(self) -> None:
        """Called when the ranks have changed."""

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], Any]]) -> None:
        """Each is called when the ranks have changed, before the state is synced."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Make this the point to resume from, and let ranks join or leave. All ranks call."""
        if self._is_accumulating():
            raise ValueError(
                "commit() was called while gradients are being accumulated. Each rank has its own "
                "sum, so after a restart those batches would count as done and reach no weight. "
                "Commit only after the last backward pass of an update."
            )
        self._save_commit()
        self._committing = True
        try:
            self.check_host_updates()
        finally:
            self._committing = False

    def check_host_updates(self) -> None:
        """Raise `HostsUpdatedInterrupt` on all ranks if the hosts have changed. All ranks call.

        With `commit_to`, this is also where the ranks act on SIGTERM.
        """
        if not self._can_resume():
            return
        client, world = elastic_client.current(), runtime.communicator()
        is_due = self._is_stopping() or (client is not None and client.is_outdated())
        answers = world.gather("elastic.hosts", (is_due, self._commit_number))
        # A rank in join() makes no commits, so another writes for it, and it catches up later.
        newest = max(number for _, number in answers.values())
        if (min(answers), newest) != (self._leader, self._commit_number) and self._committing:
            self._leader = min(answers)
            self._number(newest)
            self._store()
        self._agreed = self._commit_number
        is_due = any(due for due, _ in answers.values())
        if client is None and (is_due or len(answers) < world.size):
            is_due = calls.run(world, _Stop(), "elastic", "stop")
        if not is_due:
            return
        if not self._committing:
            if any(world.gather("elastic.sums", self._is_accumulating()).values()):
                return  # a later call will find the update made
            self._leader = min(answers)
            self._number(newest)
            self._save_commit()  # a rank that leaves may hold a share of the state
        if client:
            self._complete()
            raise HostsUpdatedInterrupt  # and the launcher decides who leaves
        self._exit(self._finish())

    def _is_accumulating(self) -> bool:
        """Whether gradients are adding up that a commit could not keep."""
        return False

    def _can_resume(self) -> bool:
        """Whether another process may come to go on from a commit."""
        return runtime.current() is not None and bool(self._writer or elastic_client.current())

    def _is_stopping(self) -> bool:
        return self._writer is not None and preemption.is_asked()

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        """However the block ends, the newest commit goes to the folder."""
        writer, client = self._writer, elastic_client.current()
        if writer:
            preemption.listen(writer.hurry)
        is_failing = False
        try:
            yield
        except BaseException as error:
            is_failing = not isinstance(error, SystemExit)
            raise
        finally:
            if writer := self._writer:
                failure = writer.finish(client is not None and client.writes_last_commit)
                preemption.stop_listening(writer.hurry)
                if failure and not is_failing:
                    self._exit(failure)
                number, folder = writer.written, writer.folder
                is_newest = preemption.is_asked() and number >= max(self._commit_number, 1)
                if is_newest and not folder.has(number + 1):  # a rank in join() falls behind
                    notice(f"After SIGTERM, commit {number} is in {folder.path}.")

    def _finish(self) -> str:
        """Wait until the newest commit is written, and say why if it cannot be. All ranks call.

        A launcher may kill all ranks as soon as one has exited, so none may leave before.
        """
        if self._writer and self._can_resume():
            self._complete()
        failure = self._writer.finish() if self._writer else ""
        if not self._can_resume():
            return failure
        # With this collective, a rank that has an extra batch shows up as a deadlock.
        return max(runtime.communicator().gather("elastic.finish", failure).values())

    def _exit(self, failure: str) -> NoReturn:
        if failure:
            log("FATAL", failure)
        raise SystemExit(1 if failure else preemption.EXIT_CODE)

    def _stop_alone(self) -> NoReturn:
        """Does the work of `_finish` and exits, for a rank that can join no collective any more."""
        assert self._writer is not None
        failure, folder = self._writer.finish(), self._writer.folder
        with contextlib.suppress(HorovodInternalError):
            runtime.shutdown()  # rank 0 may be waiting for this one
        deadline = time.monotonic() + _WATCH_SECONDS
        while not failure and self._agreed > 0 and not folder.has(self._agreed):
            if time.monotonic() > deadline:
                failure = f"{preemption.UNWRITTEN} to {folder.path} in {_WATCH_SECONDS:g} s."
            time.sleep(0.1)
        self._exit(failure)

    def _save_commit(self) -> None:
        # backward() does not raise when a rank dies, and a loss scaler may then skip the step
        # that would have. This raises instead, so that the broken step is not committed. A job
        # that can resume from no commit has no collective here, so a faster rank may have ended.
        if self._can_resume():
            runtime.engine().synchronize()
        self._gather()
        self._save_finished()
        self._number(max(self._commit_number, 0) + 1)
        if self._writer and self._writer.is_due(self._commit_number) and self._can_resume():
            self._share()
        self._store()

    def _complete(self) -> None:
        """Give every rank all of the last commit, before some of them leave. All ranks call."""
        if self._share():
            self._number(self._commit_number + 1)  # a file with a part of it may have been written
            self._store()

    def _save_finished(self) -> None:
        await_results()  # a collective returns when it is queued, and may yet be aborted
        self.save()

    def _resume(self, first: bool, keep_values: bool, skip_sync: bool) -> None:
        """Bring all ranks to one state, before each call of the training function. All call.

        With `keep_values` the present values count, and otherwise those of the last commit. If
        a rank dies before they are saved, they still count in the next call.
        """
        self._is_unsaved |= keep_values
        if not self._is_unsaved:
            self.restore()
        engine, client = runtime.engine(), elastic_client.current()
        mine = (self._commit_number, first, skip_sync)
        numbers, firsts, skips = zip(*engine.gather("elastic.begin", mine), strict=True)
        if self._is_unsaved:
            if all(firsts):
                self._gather_first()
            self.save()
            self._is_unsaved = False
        if max(numbers) == elastic_client.NO_STATE and runtime.rank() == 0:
            try:
                self._load()
            except Exception:
                if client:
                    client.give_up()  # the next rank 0 would read the same files
                raise
        if not first:
            self.on_reset()
        self._leader = 0
        if not all(skips):
            self._take_over(engine.gather("elastic.commit", self._commit_number))
        if client and runtime.rank() == 0:
            client.synced()

    def _gather_first(self) -> None:
        """No commit holds these values yet, so there is nothing to go back to if they spoil."""
        try:
            self._gather()
        finally:
            try:
                await_results()
            except PeerError as error:
                if client := elastic_client.current():
                    client.give_up()
                raise RuntimeError(
                    f"Work on the GPU was aborted before the state's first commit. {error}"
                ) from None

    def _number(self, commits: int) -> None:
        self._commit_number = commits
        if client := elastic_client.current():
            client.holds_commit(commits)

    def _take_over(self, numbers: list[int]) -> None:
        """Sync, and make the result this rank's commit with the highest of the ranks' numbers."""
        self.sync()
        self._save_finished()
        self._number(max(*numbers, 0))
        self._store()

    def _gather(self) -> None:
        """Collect what is spread over the ranks, so that `save` need not communicate."""

    def _share(self) -> bool:
        """Send the parts of the last commit that each rank has kept to itself, if there are any."""
        return False

    def _store(self) -> None:
        """Hand the commit that was just saved to the writer."""

    def _load(self) -> None:
        """On rank 0 of a job that begins, go back to what an earlier job stored."""
