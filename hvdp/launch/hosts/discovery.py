"""Which hosts an elastic job may use at the moment."""

import contextlib
import os
import selectors
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from hvdp.control.process.signals import start_helper
from hvdp.launch.errors import LaunchError
from hvdp.launch.files import MAX_FILE_BYTES, decode
from hvdp.launch.hosts.lists import MAX_RANKS_PER_HOST, parse_discovered
from hvdp.threads import start_thread

_POLL_SECONDS = 1.0
_SCRIPT_SECONDS = 60.0
_TICK_SECONDS = 0.05
# This kills a process group once its own input closes, so also if the launcher is killed.
_SWEEPER = 'read line; kill -s KILL -- "-$0" 2>/dev/null'


class HostDiscovery:
    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """The slots of each host that may be used now."""
        raise NotImplementedError


class FixedHosts(HostDiscovery):
    def __init__(self, host_slots: Mapping[str, int]) -> None:
        self.set(host_slots)

    def set(self, host_slots: Mapping[str, int]) -> None:
        self._host_slots = dict(host_slots)

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        return dict(self._host_slots)


class HostDiscoveryScript(HostDiscovery):
    """A shell command that prints `host:slots` lines. A bare `host` has `slots` slots."""

    def __init__(self, discovery_script: str, slots: int | None = None) -> None:
        self._script, self._slots = discovery_script, slots
        self._cancelled = threading.Event()

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for line in filter(None, map(str.strip, self._run().splitlines())):
            try:
                name, slots = parse_discovered(line)
                slots = self._slots if slots is None else slots
                if slots is None:
                    raise ValueError("write host:slots, or give --slots-per-host")
                if slots > MAX_RANKS_PER_HOST:
                    raise ValueError(f"the limit is {MAX_RANKS_PER_HOST} slots for one host")
            except ValueError as error:
                raise self._failure(f"printed {line[:60]!r}: {error}") from None
            found[name] = slots
        return found

    @contextlib.contextmanager
    def polling(self, deliver: Callable[[dict[str, int] | str], None]) -> Iterator[None]:
        """A thread passes each new finding to `deliver`: the hosts, or why there are none."""

        def poll() -> None:
            last = None
            while not self._cancelled.wait(0 if last is None else _POLL_SECONDS):
                try:
                    found: dict[str, int] | str = self.find_available_hosts_and_slots()
                except (LaunchError, OSError) as error:
                    found = str(error)
                if found != last:
                    deliver(last := found)

        thread = start_thread(poll)
        try:
            yield
        finally:
            self._cancelled.set()
            thread.join(_POLL_SECONDS)

    def _run(self) -> str:
        with (
            subprocess.Popen(
                self._script,
                shell=True,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            ) as process,
            start_helper(["/bin/sh", "-c", _SWEEPER, str(process.pid)], stdin=subprocess.PIPE),
        ):
            out, err = self._read(process)
        if process.returncode:
            said = err.decode(errors="replace").strip().rpartition("\n")[2][:300]
            raise self._failure(f"exited with code {process.returncode} ({said or 'in silence'})")
        return decode(out)

    def _read(self, process: subprocess.Popen[bytes]) -> list[bytes]:
        """Waits as a shell's `$(...)` does: for the script, and for whoever holds its stdout."""
        assert process.stdout and process.stderr
        deadline, out, err = time.monotonic() + _SCRIPT_SECONDS, bytearray(), bytearray()
        with selectors.DefaultSelector() as pipes:
            pipes.register(process.stdout, selectors.EVENT_READ, out)
            pipes.register(process.stderr, selectors.EVENT_READ, err)
            while True:
                is_over = process.stdout not in pipes.get_map() and process.poll() is not None
                for pipe, _ in pipes.select(0 if is_over else _TICK_SECONDS):
                    if data := os.read(pipe.fd, MAX_FILE_BYTES):
                        pipe.data.extend(data)
                    else:
                        pipes.unregister(pipe.fileobj)
                if max(len(out), len(err)) > MAX_FILE_BYTES:
                    raise self._failure(f"printed over the limit of {MAX_FILE_BYTES >> 10} KiB")
                if is_over:
                    return [bytes(out), bytes(err)]
                if self._cancelled.is_set() or time.monotonic() > deadline:
                    who = "" if process.poll() is None else "left a process on its stdout that "
                    raise self._failure(f"{who}did not end in {_SCRIPT_SECONDS:g} s")

    def _failure(self, text: str) -> LaunchError:
        return LaunchError(f"the host discovery script `{self._script}` {text}")
