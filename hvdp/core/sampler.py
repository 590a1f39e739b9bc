"""Tells loading data from computing, by looking at the training thread's stack now and then.

That needs no change to the script and patches no framework. It runs only while a timeline records.
"""

from __future__ import annotations

import inspect
import re
import threading
from collections.abc import Callable
from functools import cache
from time import perf_counter, sleep
from types import CodeType, FrameType
from typing import Literal

from hvdp.control.process.stacks import StackEntry, current_frames
from hvdp.core.timeline import DATA, SCRIPT

_PERIOD_SECONDS = 0.005
_LONGEST_SPAN_SECONDS = 0.05
"""A span that is still open when the job ends is lost, and it may cover many short steps."""
_LOADERS = re.compile(
    r"(torch\.utils\.data|torchdata|tensorflow\.python\.data|tensorflow_datasets|hvdp\.data"
    r"|keras\.src\.trainers\.(data_adapters|epoch_iterator)|tf_keras\.src\.engine\.data_adapter"
    r"|datasets\.(arrow|iterable)_dataset|grain|webdataset|nvidia\.dali|ray\.data)\b"
)
_MODELS = re.compile(
    r"(torch\.(nn|autograd|optim|amp|distributed|_tensor|_dynamo|_inductor)"
    r"|tensorflow\.python\.(eager|ops|client)|keras|tf_keras|jax|flax|optax)\b"
)
_QUEUES = re.compile(r"queue|concurrent\.futures\._base|multiprocessing\.(queues|pool|connection)")
_LOADING_NAMES = re.compile(
    r"__next__|__getitem__|_?(load|loader|fetch|read)"
    r"|_?(get|next|load|fetch|read|make|sample|prepare)_(\w+_)?(batch|data|sample|example|image)s?"
)


_Role = Literal["loader", "like a loader", "model", "hvdp", "other"]


@cache
def _role(module: str, file: str, function: str, is_generator: bool) -> tuple[_Role, bool]:
    """What a function is for, and whether the user wrote it."""
    owner = StackEntry(file, 0, function).owner
    if _LOADERS.match(module):
        return "loader", False
    if _MODELS.match(module):
        return "model", False
    if owner == "hvdp":
        return "hvdp", False
    if owner == "python":
        return "like a loader" if _QUEUES.fullmatch(module) else "other", False
    loads = (is_generator and function != "<genexpr>") or _LOADING_NAMES.fullmatch(function)
    return "like a loader" if loads else "other", not owner


class Sampler:
    """Its own thread calls `record` with the kind, the place, the start and the end of each span.

    The time in the model and in hvdp gets no span.
    """

    def __init__(
        self, training_thread: Callable[[], int], record: Callable[[str, str, float, float], None]
    ) -> None:
        self._training_thread, self._record = training_thread, record
        self._loops: set[CodeType] = set()
        """Functions that have called hvdp. They look like loaders if they yield their losses."""
        self._is_stopped = False
        threading.Thread(target=self._run, name="hvdp-sampler", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True

    def _run(self) -> None:
        activity = None
        began = last = perf_counter()
        while not self._is_stopped:
            sleep(_PERIOD_SECONDS)
            seen = self._activity(current_frames().get(self._training_thread()))
            if seen != activity or last - began > _LONGEST_SPAN_SECONDS:
                if activity is not None:
                    self._record(*activity, began, last)
                activity, began = seen, last
            last = perf_counter()

    def _activity(self, frame: FrameType | None) -> tuple[str, str] | None:
        """Walks outwards. The place is the innermost line that the user wrote."""
        place, roles, is_in_hvdp = "", set(), False
        while frame is not None:
            code, module = frame.f_code, str(frame.f_globals.get("__name__"))
            is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
            role, is_users = _role(module, code.co_filename, code.co_name, is_generator)
            # hvdp's frames around the script's, such as the elastic loop, say nothing.
            is_in_hvdp |= role == "hvdp" and not place
            if role == "like a loader" and is_in_hvdp:
                self._loops.add(code)
            elif role != "like a loader" or code not in self._loops:
                roles.add(role)
            if is_users and not place:
                place = f"{code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        if "loader" in roles:
            return DATA, place
        if is_in_hvdp or "model" in roles or not roles:
            return None
        return DATA if "like a loader" in roles else SCRIPT, place
