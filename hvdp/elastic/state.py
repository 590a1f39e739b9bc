"""What a job needs in order to resume, and how its ranks agree on a commit.

Every rank keeps a whole copy of each commit, and numbers it. `commit()` ends in a collective, so
once it has returned anywhere, all ranks have that copy. After a death the survivors' numbers
differ by one at most. A holder of the highest becomes rank 0, and all take over its copy.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable
from typing import Any

from hvdp.compression.codec import Codec
from hvdp.control import elastic_client
from hvdp.core import calls, runtime
from hvdp.elastic.folder import CommitFolder
from hvdp.elastic.handlers import CompressionHandler, StateHandler
from hvdp.errors import HostsUpdatedInterrupt
from hvdp.gradients.arguments import require_positive
from hvdp.log import log, notice


class State:
    """Subclasses supply `save`, `restore` and `sync`, and may supply `reset`.

    `save` and `restore` must not communicate. `bcast_object` and `get_rank` default to hvdp's own.

    Users' values become attributes, so what hvdp itself calls begins with an underscore, as in a
    named tuple. The elastic loop calls `_resume` and reads `_commit_number`, and nothing else.
    """

    def __init__(
        self,
        bcast_object: Callable[..., Any] | None = None,
        get_rank: Callable[[], int] | None = None,
    ) -> None:
        self._bcast_object = bcast_object or calls.broadcast_object
        self._rank = get_rank or runtime.rank
        self._reset_callbacks: list[Callable[[], Any]] = []
        self._commit_number = elastic_client.NO_STATE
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
        """Raise `HostsUpdatedInterrupt` on all ranks if the hosts have changed. All ranks call."""
        client, engine = elastic_client.current(), runtime.current()
        if client is None or engine is None:
            return
        if any(engine.gather("elastic.hosts", client.is_outdated())):
            if not self._committing:
                self._save_commit()  # a rank that leaves may hold a share of the state
            raise HostsUpdatedInterrupt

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

    def _gather(self) -> None:
        """Collect what is spread over the ranks, so that `save` need not communicate."""

    def _store(self) -> None:
        """Write the commit that was just saved to where it outlasts the job."""

    def _load(self) -> None:
        """On rank 0 of a job that begins, go back to what an earlier job stored."""


class ObjectState(State):
    """Keyword arguments become attributes that are saved as deep copies, restored and synced.

    A compressor among them stands for its error feedback.
    """

    def __init__(
        self,
        bcast_object: Callable[..., Any] | None = None,
        get_rank: Callable[[], int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._handlers: dict[str, StateHandler] = {}
        self._saved: dict[str, Any] = {}
        self._folder: CommitFolder | None = None
        self._every = 1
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
        """
        self._every = require_positive("every", every)
        for name, handler in self._handlers.items():
            if not hasattr(handler, "saved"):
                raise ValueError(
                    f"state.{name} cannot go to a folder, since {type(handler).__name__} does not "
                    "keep its copy in the attribute `saved`."
                )
        self._folder = CommitFolder(folder, require_positive("keep", keep), trusted)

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
        if self._folder is None or self._commit_number % self._every or self._rank() != 0:
            return
        content = self._packed() | {name: each.saved for name, each in self._handlers.items()}
        try:
            self._folder.write(self._commit_number, content)
        except OSError as error:
            # Raising would end one rank 0 after the other, and the state with them.
            log(
                "ERROR",
                f"Commit {self._commit_number} could not be written to {self._folder.path} "
                f"({error.strerror or error}), so it is only in memory. Training goes on.",
            )

    def _load(self) -> None:
        found = self._folder.read() if self._folder else None
        if self._folder is None or found is None:
            return
        number, content = found
        mine = {*self._saved, *self._handlers}
        if missing := sorted(name for name in mine - content.keys() if not name.startswith("_")):
            raise ValueError(
                f"The commits in {self._folder.path} have no {', '.join(missing)}, only "
                f"{', '.join(sorted(content))}. Track the same values, or choose another folder."
            )
        for name in self._handlers.keys() & content.keys():
            self._handlers[name].set_saved(content.pop(name))
        self._saved.update(self._unpacked(content))
        self.restore()
        self._number(number)
        notice(f"Resuming from commit {number} in {self._folder.path}.")
