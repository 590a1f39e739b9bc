"""The launcher's terminal, lent to one rank's debugger at a time."""

import contextlib
import os
import select
import threading
import time

from hvdp.control.messages import Prompt, Typed
from hvdp.control.net import wire
from hvdp.control.net.codec import Message
from hvdp.launch import output

# A rank keeps its turn through a command this long. A longer one may be waiting in a collective
# for a rank that itself waits for its turn.
_TURN_SECONDS = 1.0
_TICK_SECONDS = 0.05
_STDIN = 0


class DebuggerConsole:
    """Each debugger's connection has a thread, and only the one that holds `_turn` reads input."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._is_asking = False
        self._interrupted, self._closed = threading.Event(), threading.Event()

    def is_in_use(self) -> bool:
        return self._turn.locked()

    def interrupt(self) -> bool:
        """Ctrl-C at a prompt only drops the line, as in pdb. Returns whether there was a prompt."""
        if is_prompting := self._is_asking and os.isatty(_STDIN):
            self._interrupted.set()
        return is_prompting

    def close(self) -> None:
        """Lets every debugger go on, so that its rank can end with the job."""
        self._closed.set()

    def serve(self, channel: wire.SignedChannel, prompt: Message) -> None:
        with contextlib.suppress(OSError):
            while True:
                with self._turn:
                    self._answer(channel, prompt)
                    while _is_readable(channel.socket.fileno(), _TURN_SECONDS):
                        self._answer(channel, channel.receive())
                prompt = channel.receive()

    def _answer(self, channel: wire.SignedChannel, prompt: Message) -> None:
        assert isinstance(prompt, Prompt)
        time.sleep(_TICK_SECONDS)  # what the rank has just printed takes a longer way here
        self._is_asking = True
        try:
            answer = self._ask(channel, prompt)
        except OSError:  # as under nohup, which leaves an input that cannot be read
            answer = Typed(None)
        finally:
            self._is_asking = False
        if answer:
            channel.send(answer)

    def _ask(self, channel: wire.SignedChannel, prompt: Prompt) -> Typed | None:
        """Returns None if the rank no longer waits for this answer."""
        line, is_shown, has_asked_for_fg = b"", False, False
        while not line.endswith(b"\n"):
            if self._closed.is_set():
                return Typed(None)
            if _is_readable(channel.socket.fileno(), 0):
                return None
            if self._interrupted.is_set():
                self._interrupted.clear()
                return Typed(None, interrupted=True)
            if _is_in_background():  # what is typed now belongs to the shell
                if not has_asked_for_fg:
                    output.say(f"{prompt.place} waits for the terminal; use `fg`")
                is_shown, has_asked_for_fg = False, True
                time.sleep(_TICK_SECONDS)
            elif not is_shown:
                _show(prompt.text)
                is_shown = True
            elif _is_readable(_STDIN, _TICK_SECONDS) and not _is_in_background():
                if not (byte := os.read(_STDIN, 1)):  # more might be meant for rank 0's script
                    break
                line += byte
        text = line.decode(errors="replace")
        if os.isatty(_STDIN):
            return Typed(text)  # which is empty after Ctrl-D, and then pdb quits
        _show(text.removesuffix("\n") + "\n")
        return Typed(text or None)


def _show(text: str) -> None:
    """On the terminal if there is one, since the launcher's output may go to a file."""
    data = text.encode(errors="replace")
    if os.isatty(_STDIN):
        with contextlib.suppress(OSError):  # it may be open only for reading
            return output.write_all(_STDIN, data)
    return output.show(data)


def _is_readable(descriptor: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


def _is_in_background() -> bool:
    try:
        return os.tcgetpgrp(_STDIN) != os.getpgrp()
    except OSError:  # the input is not this session's terminal
        return False
