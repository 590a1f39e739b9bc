"""Where a thread is, in terms of the user's own code."""

import gc
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_HVDP = f"{Path(__file__).parents[2]}{os.sep}"
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED = ("site-packages", "dist-packages")
_SHOWN_FRAMES = 12
FRAMEWORKS = frozenset({"torch", "tensorflow", "keras", "tf_keras", "jax", "jaxlib", "optax"})


class StackEntry(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def owner(self) -> str:
        """An installed package's name, "hvdp", "python", or "" for the user's own files."""
        if self.file.startswith(_HVDP):
            return "hvdp"
        parts = self.file.split(os.sep)
        for index in range(len(parts) - 2, -1, -1):
            if parts[index] in _INSTALLED:
                return parts[index + 1].removesuffix(".py")
        return "python" if self.file.startswith(_STANDARD) else ""


def current_stacks() -> dict[int, list[StackEntry]]:
    """Every thread's stack, outermost call first."""
    return {thread: _places(frame) for thread, frame in current_frames().items()}


def current_frames() -> dict[int, FrameType]:
    """The innermost frame of every other thread."""
    # Python 3.11 can deadlock if a garbage collection starts inside this call.
    paused = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if paused:
        gc.disable()
    try:
        frames = sys._current_frames()
    finally:
        if paused:
            gc.enable()
    del frames[threading.get_ident()]  # it would hold this call, and so all the frames, in a cycle
    return frames


def _places(frame: FrameType) -> list[StackEntry]:
    calls = [(each.f_code, line) for each, line in traceback.walk_stack(frame)]
    return [StackEntry(code.co_filename, line or 0, code.co_name) for code, line in reversed(calls)]


def is_exiting(stack: Sequence[StackEntry]) -> bool:
    """Whether this is the main thread after the script's end, waiting for the other threads."""
    return not stack or (stack[0].file, stack[0].function) == (threading.__file__, "_shutdown")


def call_site(stack: Iterable[StackEntry]) -> str:
    """'file:line' of the innermost call that the user wrote, or '' if there is none."""
    candidates = [place for place in stack if place.owner not in {"hvdp", "python", *FRAMEWORKS}]
    # A console script is the user's file too, but then the program is an installed package.
    own = [place for place in candidates if not place.owner and place.file.endswith(".py")]
    chosen = own or candidates
    return f"{chosen[-1].file}:{chosen[-1].line}" if chosen else ""


def describe(stack: Sequence[StackEntry]) -> list[str]:
    """Lines as in a traceback. Of a deep stack, the user's calls and the innermost remain."""
    inner = max(len(stack) - _SHOWN_FRAMES // 2, 0)
    outer = [place for place in stack[:inner] if not place.owner or len(stack) <= _SHOWN_FRAMES]
    shown = [*outer[-_SHOWN_FRAMES // 2 :], *stack[inner:]]
    return [f'  File "{file}", line {line}, in {function}' for file, line, function in shown]
