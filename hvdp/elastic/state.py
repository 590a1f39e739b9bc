"""What a job needs in order to resume, and how its ranks agree on a commit.

Every rank keeps a whole copy of each commit, and numbers it. `commit()` ends in a collective, so
once it has returned anywhere, all ranks have that copy. After a death the survivors' numbers
differ by one at most. A holder of the highest becomes rank 0, and all take over its copy.
"""

from __future__ import annotations

import contextlib
import copy
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np

from hvdp.adapter.dlpack import await_results
from hvdp.compression.codec import Codec
from hvdp.control.rank import elastic_client, preemption
from hvdp.core import calls, runtime
from hvdp.core.collectives import Gather
from hvdp.elastic.folder import CommitFolder, Reducers
from hvdp.elastic.handlers import CompressionHandler, CopyingHandler, StateHandler
from hvdp.elastic.ranks import OBJECTS, RANKS, Generator, RankHandler, is_counter
from hvdp.elastic.writer import Commit, CommitWriter
from hvdp.errors import HorovodInternalError, HostsUpdatedInterrupt, PeerError
from hvdp.gradients.arguments import require_positive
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
        self._mentioned: set[str] = set()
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
        answers = world.gather("elastic.hosts", (is_due, self._commit_number, self._counters()))
        self._mention_differences([counters for *_, counters in answers.values()])
        # A rank in join() makes no commits, so another writes for it, and it catches up later.
        newest = max(number for _, number, _ in answers.values())
        if (min(answers), newest) != (self._leader, self._commit_number) and self._committing:
            self._leader = min(answers)
            self._number(newest)
            self._store()
        self._agreed = self._commit_number
        is_due = any(due for due, *_ in answers.values())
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
            raise HostsUpdatedInterrupt  # and the launcher decides who leaves
        self._exit(self._finish())

    def _is_accumulating(self) -> bool:
        """Whether gradients are adding up that a commit could not keep."""
        return False

    def _counters(self) -> dict[str, str]:
        """The plain values that could be a position in the data, as text."""
        return {}

    def _mention_differences(self, everyone: Sequence[dict[str, str]]) -> None:
        names = {name for each in everyone for name, _ in each.items() - everyone[0].items()}
        for name in sorted(names - self._mentioned) if self._rank() == 0 else ():
            self._mentioned.add(name)
            notice(
                f"state.{name} differs between the ranks, and a sync gives all of them rank 0's. "
                "A TorchState keeps each rank's own if it lies in an object with a state_dict()."
            )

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
        mine = (self._commit_number, first, skip_sync, self._counters())
        numbers, firsts, skips, counters = zip(*engine.gather("elastic.begin", mine), strict=True)
        self._mention_differences(counters if all(firsts) and len(set(numbers)) == 1 else ())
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
            newest = max(engine.gather("elastic.commit", self._commit_number))
            self._take_over(max(newest, 0))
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

    def _take_over(self, commits: int) -> None:
        """Sync, and make the result this rank's commit with that number."""
        self.sync()
        self._save_finished()
        self._number(commits)
        self._store()

    def _gather(self) -> None:
        """Collect what is spread over the ranks, so that `save` need not communicate."""

    def _store(self) -> None:
        """Hand the commit that was just saved to the writer."""

    def _load(self) -> None:
        """On rank 0 of a job that begins, go back to what an earlier job stored."""


class ObjectState(State):
    """Keyword arguments become attributes that are saved as deep copies, restored and synced.

    A compressor among them stands for its error feedback. A random generator is each rank's own.
    """

    _reducers: ClassVar[Reducers] = {}

    def __init__(
        self,
        bcast_object: Callable[..., Any] | None = None,
        get_rank: Callable[[], int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._handlers: dict[str, StateHandler] = {}
        self._saved: dict[str, Any] = {}
        self._taking_over = False
        for name, value in kwargs.items():
            if callable(getattr(ObjectState, name, None)):
                raise ValueError(f"A state has a method {name}(), so give the value another name.")
            self._track(name, value)

    def _handler_for(self, name: str, value: Any) -> StateHandler | None:
        if Generator.of(value) or hasattr(value, "load_state_dicts"):
            return RankHandler(value, name)
        return CompressionHandler(value) if isinstance(value, Codec) else None

    def _rank_handlers(self) -> dict[str, RankHandler]:
        return {name: h for name, h in self._handlers.items() if isinstance(h, RankHandler)}

    def _track(self, name: str, value: Any) -> None:
        vars(self)[name] = value
        if handler := self._handler_for(name, value):
            self._saved.pop(name, None)
            self._handlers[name] = handler
        else:
            self._saved[name] = self._copies({name: value})[name]

    def _track_defaults(self, defaults: dict[str, Any]) -> None:
        """Track these values too, unless the user has. Keras's callbacks call it."""
        for name, value in defaults.items():
            if not hasattr(self, name):
                self._track(name, value)

    def _adopt(self, handlers: dict[str, StateHandler]) -> None:
        self._handlers.update(handlers)
        vars(self).update({name: handler.value for name, handler in handlers.items()})

    def __setattr__(self, name: str, value: Any) -> None:
        known = vars(self)
        # As in TorchState(model=None), with the model to follow.
        is_placeholder = name in known.get("_saved", ()) and known[name] is None
        if name in known.get("_handlers", ()):
            self._handlers[name].set_value(value)
        elif is_placeholder and (handler := self._handler_for(name, value)):
            del self._saved[name]
            self._handlers[name] = handler
        super().__setattr__(name, value)

    def commit_to(
        self, folder: str | os.PathLike[str], every: int = 1, keep: int = 2, trusted: bool = False
    ) -> None:
        """Have rank 0 also write every `every`-th commit to `folder`, and keep the last `keep`.

        All ranks call it, before the function under `@run`. That then begins at the folder's
        newest whole commit, whatever the number of ranks. Commits are pickles, so another user's
        are refused unless they are `trusted`.

        Rank 0 writes in the background. After SIGTERM, the next `commit()` writes whatever `every`
        is, and raises `SystemExit(143)`; in an elastic job only on the ranks that had the signal.
        The job fails if its last commit cannot be written.
        """
        every, keep = require_positive("every", every), require_positive("keep", keep)
        for name, handler in self._handlers.items():
            if not hasattr(handler, "saved"):
                raise ValueError(
                    f"state.{name} cannot go to a folder, since {type(handler).__name__} does not "
                    "keep its copy in the attribute `saved`."
                )
        writer = CommitWriter(CommitFolder(folder, keep, trusted, self._reducers), every)
        if self._writer:
            self._writer.finish()
            preemption.stop_listening(self._writer.hurry)
        self._writer = writer
        preemption.listen(writer.hurry)

    def save(self) -> None:
        saved = self._copies({name: getattr(self, name) for name in self._saved})
        for handler in self._handlers.values():
            handler.save()
        self._saved = saved

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        self._assign(self._saved)

    def sync(self) -> None:
        """Take over rank 0's models and the like as they are, and its other values as saved."""
        for handler in self._rank_handlers().values() if not self._taking_over else ():
            handler.save()
        # What is each rank's own comes last, since it may hold a rank's own weights.
        own = self._rank_handlers()
        for name in sorted(self._handlers, key=lambda name: (name in own, name)):
            self._handlers[name].sync()
        values = self._unpacked(self._bcast_object(self._packed()))
        self._assign(values)
        self._saved = {**values, **self._saved}
        # A subclass may have more to receive, and half a state must never be saved.
        if not self._taking_over:
            self._save_finished()

    def on_reset(self) -> None:
        # The sync that follows would undo what a callback changes in these.
        handlers = self._rank_handlers().values() if self._reset_callbacks else ()
        for handler in handlers:
            handler.mark()
        super().on_reset()
        for handler in handlers:
            handler.save()

    def _assign(self, values: dict[str, Any]) -> None:
        """The last step of restoring and of syncing."""
        vars(self).update(self._copies(values))

    def _counters(self) -> dict[str, str]:
        values = {name: getattr(self, name) for name in self._saved if not name.startswith("_")}
        return {name: repr(value) for name, value in values.items() if is_counter(value)}

    def _is_accumulating(self) -> bool:
        return any(handler.is_accumulating() for handler in self._handlers.values())

    def _take_over(self, commits: int) -> None:
        self._taking_over = True
        try:
            super()._take_over(commits)
        finally:
            self._taking_over = False

    def _copy(self, value: Any) -> Any:
        return copy.deepcopy(value)

    def _copies(self, values: dict[str, Any]) -> dict[str, Any]:
        copies = {}
        for name, value in values.items():
            try:
                copies[name] = self._copy(value)
            except (TypeError, RuntimeError, copy.Error) as error:
                raise ValueError(
                    f"state.{name} cannot be committed, since it cannot be copied ({error}). "
                    "Keep it outside the state."
                ) from error
        return copies

    def _packed(self) -> dict[str, Any]:
        """The saved values, as they travel to another process."""
        return self._saved

    def _unpacked(self, values: dict[str, Any]) -> dict[str, Any]:
        return values

    def _gather(self) -> None:
        for _, handler in sorted(self._handlers.items()):
            if self._can_resume() or not isinstance(handler, RankHandler):
                handler.gather()

    def _store(self) -> None:
        if self._writer is None:
            return
        content = dict(self._packed())
        for name, handler in self._handlers.items():
            # A user's handler may save in place, and would change what is being written.
            is_replaced = isinstance(handler, CopyingHandler | RankHandler)
            content[name] = handler.saved if is_replaced else copy.deepcopy(handler.saved)
        if self._handlers:
            content[OBJECTS] = list(self._handlers)
            content[RANKS] = {name: each.states for name, each in self._rank_handlers().items()}
        frozen = [part for handler in self._handlers.values() for part in handler.frozen]
        commit = Commit(self._commit_number, content, frozen)
        self._writer.offer(commit, self._rank() == self._leader)

    def _load(self) -> None:
        found = self._writer.folder.read() if self._writer else None
        if self._writer is None or found is None:
            return
        (number, content), path = found, self._writer.folder.path
        by_rank, _ = content.pop(RANKS, {}), content.pop(OBJECTS, None)
        mine = {*self._saved, *self._handlers}
        if missing := sorted(name for name in mine - content.keys() if not name.startswith("_")):
            raise ValueError(
                f"The commits in {path} have no {', '.join(missing)}, only "
                f"{', '.join(sorted(name for name in content if not name.startswith('_')))}. Track "
                "the same values, or choose another folder."
            )
        for name in self._handlers.keys() & content.keys():
            self._handlers[name].take(by_rank.get(name, [content.pop(name)]))
        self._saved.update(self._unpacked(content))
        self.restore()
        self._number(number)
        self._writer.written = number
        notice(f"Resuming from commit {number} in {path}.")
