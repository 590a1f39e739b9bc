"""`ObjectState`: a state made of named values, each a plain copy or looked after by a handler."""

from __future__ import annotations

import copy
import os
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from hvdp.compression.codec import Codec
from hvdp.control.rank import preemption
from hvdp.core import calls, runtime
from hvdp.elastic import ranks
from hvdp.elastic.folder import CommitFolder, Reducers
from hvdp.elastic.handlers import CompressionHandler, CopyingHandler, StateHandler
from hvdp.elastic.ranks import OBJECTS, RANKS, Generator, RankHandler
from hvdp.elastic.state import State
from hvdp.elastic.writer import Commit, CommitWriter
from hvdp.gradients.arguments import require_positive
from hvdp.log import notice


class ObjectState(State):
    """Keyword arguments become attributes that are saved as deep copies, restored and synced.

    Training begins with rank 0's, and from then on each rank keeps its own. A random generator is
    each rank's own from the start, and a compressor stands for its error feedback.
    """

    _reducers: ClassVar[Reducers] = {}
    _rank_handler: ClassVar[type[RankHandler]] = RankHandler

    def __init__(
        self,
        bcast_object: Callable[..., Any] | None = None,
        get_rank: Callable[[], int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._handlers: dict[str, StateHandler] = {}
        self._saved: dict[str, Any] = {}
        self._frozen: Sequence[object] = ()
        """As a handler's `frozen`, for the saved values."""
        self._differing: dict[str, dict[int, Any]] = {}
        """By name and rank, the plain values that differed between the ranks at the last commit."""
        self._place: int | None = None
        """This rank's number at that commit, or None if it has not trained yet."""
        self._mentioned: set[str] = set()
        self._is_behind: bool | None = None
        """While the elastic loop syncs, whether this rank lacks rank 0's commit."""
        for name, value in kwargs.items():
            if callable(getattr(ObjectState, name, None)):
                raise ValueError(f"A state has a method {name}(), so give the value another name.")
            self._track(name, value)

    def _handler_for(self, name: str, value: Any) -> StateHandler | None:
        if Generator.of(value) or hasattr(value, "load_state_dicts"):
            return self._rank_handler(value, name)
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
        own, is_resuming = self._rank_handlers(), self._is_behind is not None
        for handler in own.values():
            handler.is_behind = bool(self._is_behind)
            if not is_resuming:
                handler.save()
        # What is each rank's own comes last, since it may hold a rank's own weights.
        for name in sorted(self._handlers, key=lambda name: (name in own, name)):
            self._handlers[name].sync()
        values = self._unpacked(self._bcast_object(self._packed()))
        self._assign(values | self._own_values() if is_resuming else values)
        self._saved = {**values, **self._saved}
        # A subclass may have more to receive, and half a state must never be saved.
        if is_resuming:
            self._compare_values()
        else:
            self._differing = {}
            self._save_finished()

    def _own_values(self) -> dict[str, Any]:
        """What this rank goes on with, in place of rank 0's plain values. All ranks call.

        New ranks take over the values of those that have left, as do all when a job resumes.
        """
        differing = calls.broadcast_object(self._differing, 0, "elastic.values")
        places = runtime.engine().gather("elastic.places", self._place)
        vacant = sorted({rank for each in differing.values() for rank in each} - set(places))
        if len(vacant) != places.count(None):
            self._mention(differing, "Further ranks get rank 0's, and with fewer some are dropped")
        if self._place is not None and not self._is_behind:
            return {name: each for name, each in self._saved.items() if not name.startswith("_")}
        newcomers = (rank for rank, place in enumerate(places) if place is None)
        heirs = dict(zip(newcomers, vacant, strict=False))
        place, fresh = heirs.get(runtime.rank(), self._place), self._rank_handler.fresh
        return {name: fresh(each[place]) for name, each in differing.items() if place in each}

    def _plain_values(self) -> dict[str, Any]:
        """Those that a commit compares between the ranks."""
        return {name: getattr(self, name) for name in self._saved if not name.startswith("_")}

    def _compare_values(self) -> None:
        """Have all ranks hold the plain values that differ between them. All ranks call."""
        self._differing = self._differences(self._plain_values() if runtime.size() > 1 else {})

    def _differences(self, mine: dict[str, Any]) -> dict[str, dict[int, Any]]:
        kept, differing = self._rank_handler.kept, {}
        try:
            outline = ranks.outline(mine)
        except (TypeError, pickle.PicklingError) as error:
            raise ValueError(
                f"One of {', '.join(mine)} cannot be committed, since it cannot be pickled "
                f"({error}). Keep that value outside the state."
            ) from error
        everyone = ranks.collect(mine, outline, kept)
        earlier = self._differing if len(everyone) < runtime.size() else {}  # some are in join()
        for name in mine:
            now = {rank: each[name] for rank, each in everyone.items() if name in each}
            if name in earlier or not ranks.are_equal([*now.values()]):
                differing[name] = earlier.get(name, {}) | kept(now)
        return differing

    def _mention(self, names: Iterable[str], outcome: str) -> None:
        for name in sorted(set(names) - self._mentioned) if self._rank() == 0 else ():
            self._mentioned.add(name)
            notice(
                f"state.{name} differs between the ranks. {outcome}. To decide that yourself, put "
                "it in an object with state_dict(), load_state_dict() and load_state_dicts()."
            )

    def on_reset(self) -> None:
        # The sync that follows would undo what a callback changes in these.
        handlers = self._rank_handlers().values() if self._reset_callbacks else ()
        before = {handler: handler.fingerprint() for handler in handlers}
        super().on_reset()
        for handler in handlers:
            if handler.fingerprint() != before[handler]:
                handler.save()

    def _assign(self, values: dict[str, Any]) -> None:
        """The last step of restoring and of syncing."""
        vars(self).update(self._copies(values))

    def _is_accumulating(self) -> bool:
        return any(handler.is_accumulating() for handler in self._handlers.values())

    def _take_over(self, numbers: list[int]) -> None:
        self._is_behind = self._commit_number != numbers[0]
        try:
            super()._take_over(numbers)
            self._place = runtime.rank()
        finally:
            self._is_behind = None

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
        if self._can_resume():
            self._compare_values()
        if self._place is not None:
            self._place = runtime.rank()  # the ranks may have regrouped with skip_sync

    def _gather_first(self) -> None:
        """A script may have loaded its values on rank 0 alone, as Horovod's do."""
        super()._gather_first()
        if not self._can_resume():
            self._compare_values()
        self._mention(self._differing, "Training begins with rank 0's on all")
        self._differing, self._place = {}, None

    def _share(self) -> bool:
        shared = [handler.share() for _, handler in sorted(self._rank_handlers().items())]
        return any(shared)

    def _store(self) -> None:
        if self._writer is None:
            return
        content = dict(self._packed())
        for name, handler in self._handlers.items():
            # A user's handler may save in place, and would change what is being written.
            is_replaced = isinstance(handler, CopyingHandler | RankHandler)
            content[name] = handler.saved if is_replaced else copy.deepcopy(handler.saved)
        if self._handlers or self._differing:
            content[OBJECTS] = list(self._handlers)
            content[RANKS] = {name: each.states for name, each in self._rank_handlers().items()}
            content[RANKS] |= {name: [*each.values()] for name, each in self._differing.items()}
        frozen = [part for handler in self._handlers.values() for part in handler.frozen]
        commit = Commit(self._commit_number, content, [*self._frozen, *frozen])
        self._writer.offer(commit, self._rank() == self._leader)

    def _load(self) -> None:
        found = self._writer.folder.read() if self._writer else None
        if self._writer is None or found is None:
            return
        (number, content), path = found, self._writer.folder.path
        by_rank, objects = content.pop(RANKS, {}), content.pop(OBJECTS, ())
        mine = {*self._saved, *self._handlers}
        if missing := sorted(name for name in mine - content.keys() if not name.startswith("_")):
            raise ValueError(
                f"The commits in {path} have no {', '.join(missing)}, only "
                f"{', '.join(sorted(name for name in content if not name.startswith('_')))}. Track "
                "the same values, or choose another folder."
            )
        for name in self._handlers.keys() & content.keys():
            self._handlers[name].take(by_rank.pop(name, [content.pop(name)]))
        self._saved.update(self._unpacked(content))
        self._differing = {n: dict(enumerate(by_rank[n])) for n in by_rank if n not in objects}
        self.restore()
        self._number(number)
        self._writer.written = number
        notice(f"Resuming from commit {number} in {path}.")
