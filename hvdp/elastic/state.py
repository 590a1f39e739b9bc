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
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NoReturn

from hvdp.compression.codec import Codec
from hvdp.control import elastic_client, preemption
from hvdp.core import calls, runtime
from hvdp.elastic.folder import CommitFolder, Reducers
from hvdp.elastic.handlers import CompressionHandler, CopyingHandler, StateHandler
from hvdp.elastic.writer import Commit, CommitWriter
from hvdp.errors import HorovodInternalError, HostsUpdatedInterrupt
from hvdp.gradients.arguments import require_positive
from hvdp.log import notice

# How long a rank that cannot reach rank 0 watches the folder for the last commit.
_WATCH_SECONDS = 30.0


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
        client, engine = elastic_client.current(), runtime.current()
        if engine is None or not (client or self._writer):
            return
        is_due = self._is_stopping() or (client is not None and client.is_outdated())
        answers = engine.gather("elastic.hosts", is_due)
        self._agreed = self._commit_number
        if not any(answers):
            return
        if not self._committing:
            self._save_commit()  # a rank that leaves may hold a share of the state
        if client:
            raise HostsUpdatedInterrupt  # and the launcher decides who leaves
        preemption.ask()
        raise SystemExit(preemption.EXIT_CODE if self._finish() else 1)

    def _is_stopping(self) -> bool:
        return self._writer is not None and preemption.is_asked()

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        """However the block ends, the newest commit goes to the folder."""
        writer, client = self._writer, elastic_client.current()
        if writer:
            preemption.listen(writer.hurry)
        try:
            yield
        finally:
            if writer := self._writer:
                writer.finish(client is not None and client.writes_last_commit)
                preemption.stop_listening(writer.hurry)
                if preemption.is_asked() and writer.written >= max(self._commit_number, 1):
                    notice(f"After SIGTERM, commit {writer.written} is in {writer.folder.path}.")

    def _finish(self) -> bool:
        """Wait until rank 0 has written the newest commit, and say if it could. All ranks call.

        A launcher may kill all ranks as soon as one has exited, so none may leave before.
        """
        is_written = self._writer is None or self._writer.finish()
        engine = runtime.current()
        if engine is None or not (self._writer or elastic_client.current()):
            return is_written
        # With this collective, a rank that has an extra batch shows up as a deadlock.
        return False not in engine.gather("elastic.finish", is_written)

    def _stop_alone(self) -> NoReturn:
        """Does the work of `_finish` and exits, for a rank that can join no collective any more."""
        assert self._writer is not None
        is_written = self._writer.finish()
        with contextlib.suppress(HorovodInternalError):
            runtime.shutdown()  # rank 0 may be waiting for this one
        deadline = time.monotonic() + _WATCH_SECONDS
        while is_written and self._agreed > 0 and not self._writer.folder.has(self._agreed):
            is_written = time.monotonic() < deadline
            time.sleep(0.1)
        raise SystemExit(preemption.EXIT_CODE if is_written else 1)

    def _save_commit(self) -> None:
        # backward() does not raise when a rank dies, and a loss scaler may then skip the step
        # that would have. This raises instead, so that the broken step is not committed.
        if engine := runtime.current():
            engine.synchronize()
        self._gather()
        self.save()
        self._number(max(self._commit_number, 0) + 1)
        self._store()

    def _resume(self, first: bool, keep_values: bool, skip_sync: bool) -> None:
        """Bring all ranks to one state, before each call of the training function. All call.

        With `keep_values` the present values count, and otherwise those of the last commit. If
        a rank dies before they are saved, they still count in the next call.
        """
        self._is_unsaved |= keep_values
        if not self._is_unsaved:
            self.restore()
        engine, client = runtime.engine(), elastic_client.current()
        everyone = engine.gather("elastic.begin", (self._commit_number, first, skip_sync))
        numbers, firsts, skips = zip(*everyone, strict=True)
        if self._is_unsaved:
            if all(firsts):
                self._gather()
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
        if not all(skips):
            newest = engine.gather("elastic.commit", self._commit_number)[0]
            self._take_over(max(newest, 0))
        if client and runtime.rank() == 0:
            client.synced()

    def _number(self, commits: int) -> None:
        self._commit_number = commits
        if client := elastic_client.current():
            client.holds_commit(commits)

    def _take_over(self, commits: int) -> None:
        """Sync, and make the result this rank's commit with that number."""
        self.sync()
        self.save()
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

    A compressor among them stands for its error feedback.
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
        return CompressionHandler(value) if isinstance(value, Codec) else None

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
        vars(self).update(self._copies(self._saved))

    def sync(self) -> None:
        """Take over rank 0's models and the like as they are, and its other values as saved."""
        for _, handler in sorted(self._handlers.items()):
            handler.sync()
        values = self._unpacked(self._bcast_object(self._packed()))
        vars(self).update(self._copies(values))
        self._saved = {**values, **self._saved}
        # A subclass may have more to receive, and half a state must never be saved.
        if not self._taking_over:
            self.save()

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
            handler.gather()

    def _store(self) -> None:
        if self._writer is None:
            return
        content = dict(self._packed())
        for name, handler in self._handlers.items():
            # A user's handler may save in place, and would change what is being written.
            is_replaced = isinstance(handler, CopyingHandler)
            content[name] = handler.saved if is_replaced else copy.deepcopy(handler.saved)
        self._writer.offer(Commit(self._commit_number, content), self._rank() == 0)

    def _load(self) -> None:
        found = self._writer.folder.read() if self._writer else None
        if self._writer is None or found is None:
            return
        (number, content), path = found, self._writer.folder.path
        mine = {*self._saved, *self._handlers}
        if missing := sorted(name for name in mine - content.keys() if not name.startswith("_")):
            raise ValueError(
                f"The commits in {path} have no {', '.join(missing)}, only "
                f"{', '.join(sorted(content))}. Track the same values, or choose another folder."
            )
        for name in self._handlers.keys() & content.keys():
            self._handlers[name].set_saved(content.pop(name))
        self._saved.update(self._unpacked(content))
        self.restore()
        self._number(number)
        self._writer.resumed_from(number)
        notice(f"Resuming from commit {number} in {path}.")
