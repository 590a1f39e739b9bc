"""`breakpoint()` in a rank of horovodrun: pdb, with its prompt at the launcher's terminal.

The launcher names `set_trace` in PYTHONBREAKPOINT, so it works before `init()` too. It has a
connection of its own, which also lets a data-loading worker or a second thread use it.
"""

import contextlib
import io
import os
import pdb
import sys
import threading

from hvdp.control import environment
from hvdp.control.messages import Prompt, Typed
from hvdp.control.net import wire
from hvdp.control.process import exits
from hvdp.log import announce

_current = threading.local()
_lacks_input = False


class _PdbStream(io.StringIO):
    """pdb's input and output. What it writes goes to the launcher when it asks for a line."""

    def __init__(self, place: str) -> None:
        super().__init__()
        self._place = place
        self._channel: wire.SignedChannel | None = None

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        global _lacks_input
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        exits.flush_streams()
        answer = self._ask(Prompt(self._place, text))
        if answer.interrupted:
            raise KeyboardInterrupt
        if answer.line is not None:
            return answer.line
        _lacks_input = True
        announce(
            f"{self._place} gets no input from the launcher, so the rank goes on and skips further "
            "breakpoints. To debug, start the job from a terminal."
        )
        return "continue\n"

    def _ask(self, prompt: Prompt) -> Typed:
        with contextlib.suppress(OSError, KeyError):  # the launcher is gone, or its variables are
            self._channel = self._channel or environment.read_endpoint().connect()
            self._channel.send(prompt)
            if isinstance(answer := self._channel.receive(), Typed):
                return answer
        return Typed(None)

    def release_terminal(self) -> None:
        """Lets another rank have it. A forked child closes only its own copy of the socket."""
        if self._channel:
            self._channel.socket.close()
            self._channel = None


def set_trace(*, header: str | None = None, **_: object) -> None:
    if _lacks_input:
        return
    if earlier := getattr(_current, "terminal", None):
        earlier.release_terminal()
    frame, rank = sys._getframe(1), os.environ.get("HOROVOD_RANK", "?")
    place = f"breakpoint() of rank {rank} at {frame.f_code.co_filename}:{frame.f_lineno}"
    terminal = _current.terminal = _PdbStream(place)
    # Without `nosigint`, Ctrl-C would break into this rank for the rest of the job, and not end it.
    debugger = pdb.Pdb(stdin=terminal, stdout=terminal, nosigint=True)
    debugger.prompt = f"[{rank}] (Pdb) "
    if header is not None:
        debugger.message(header)
    debugger.set_trace(frame)
