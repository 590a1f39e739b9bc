"""Tells loading data from computing, by looking at the training thread's stack now and then.

That needs no change to the script and patches no framework. It runs only while a timeline records.
"""

from __future__ import annotations

import inspect
import re
import threading
import traceback
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from time import perf_counter, sleep
from types import CodeType, FrameType

from hvdp.control.stacks import Place, call_site, current_frames
from hvdp.core.timeline import DATA, SCRIPT

_PERIOD_SECONDS = 0.005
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


class _Role(Enum):
    LOADER = auto()
    LIKE_A_LOADER = auto()
    MODEL = auto()
    HVDP = auto()
    SCRIPT = auto()
    LIBRARY = auto()


@cache
def _role(module: str, file: str, function: str, is_generator: bool) -> _Role:
    if _LOADERS.match(module):
        return _Role.LOADER
    if _MODELS.match(module):
        return _Role.MODEL
    owner = Place(file, 0, function).owner
    if owner == "hvdp":
        return _Role.HVDP
    if owner == "python":
        return _Role.LIKE_A_LOADER if _QUEUES.fullmatch(module) else _Role.LIBRARY
    if (is_generator and function != "<genexpr>") or _LOADING_NAMES.fullmatch(function):
        return _Role.LIKE_A_LOADER
    return _Role.LIBRARY if owner else _Role.SCRIPT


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
            if seen != activity:
                if activity is not None:
                    self._record(*activity, began, last)
                activity, began = seen, last
            last = perf_counter()

    def _activity(self, innermost: FrameType | None) -> tuple[str, str] | None:
        if innermost is None:
            return None
        stack, roles, is_in_hvdp = list[Place](), set(), False
        for frame, line in traceback.walk_stack(innermost):
            code, module = frame.f_code, str(frame.f_globals.get("__name__"))
            is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
            role = _role(module, code.co_filename, code.co_name, is_generator)
            # hvdp's frames around the script's, such as the elastic loop, say nothing.
            if role is _Role.HVDP and not is_in_hvdp:
                is_in_hvdp = all(place.owner for place in stack)
            if role is _Role.LIKE_A_LOADER and is_in_hvdp:
                self._loops.add(code)
            roles.add(_Role.SCRIPT if code in self._loops else role)
            stack.append(Place(code.co_filename, line or 0, code.co_name))
        if _Role.LOADER not in roles and (is_in_hvdp or _Role.MODEL in roles):
            return None
        kind = DATA if roles & {_Role.LOADER, _Role.LIKE_A_LOADER} else SCRIPT
        return kind, call_site(reversed(stack))
