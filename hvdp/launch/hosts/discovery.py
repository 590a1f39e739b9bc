"""Which hosts an elastic job may use at the moment."""

import os
import selectors
import subprocess
import threading
import time
from collections.abc import Callable, Mapping

from hvdp.control.process.signals import start_helper
from hvdp.launch.errors import LaunchError
from hvdp.launch.files import MAX_FILE_BYTES, decode
from hvdp.launch.hosts.lists import MAX_RANKS_PER_HOST, parse_discovered
from hvdp.threads import start_thread

POLL_SECONDS = 1.0
_SCRIPT_SECONDS = 60.0
_TICK_SECONDS = 0.05
# This kills a process group once its own input closes, so also if the launcher is killed.
_SWEEPER = 'read line; kill -s KILL -- "-$0" 2>/dev/null'


class HostDiscovery:
    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """The slots of each host that may be used now."""
        raise NotImplementedError

    def find_unless(self, cancelled: threading.Event) -> dict[str, int]:
        """The same. A kind that may take long gives up when the event is set."""
        return self.find_available_hosts_and_slots()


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

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        return self.find_unless(threading.Event())

    def find_unless(self, cancelled: threading.Event) -> dict[str, int]:
        found: dict[str, int] = {}
        for line in filter(None, map(str.strip, self._run(cancelled).splitlines())):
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

    def _run(self, cancelled: threading.Event) -> str:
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
            out, err = self._read(process, cancelled)
        if process.returncode:
            said = err.decode(errors="replace").strip().rpartition("\n")[2][:300]
            raise self._failure(f"exited with code {process.returncode} ({said or 'in silence'})")
        return decode(out)

    def _read(self, process: subprocess.Popen[bytes], cancelled: threading.Event) -> list[bytes]:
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
                if cancelled.is_set() or time.monotonic() > deadline:
                    who = "" if process.poll() is None else "left a process on its stdout that "
                    raise self._failure(f"{who}did not end in {_SCRIPT_SECONDS:g} s")

    def _failure(self, text: str) -> LaunchError:
        return LaunchError(f"the host discovery script `{self._script}` {text}")


class DiscoveryPoller:
    """Passes each new finding to `deliver`, on its thread: the hosts, or why there are none."""

    def __init__(
        self, discovery: HostDiscovery, deliver: Callable[[dict[str, int] | str], None]
    ) -> None:
        self._discovery, self._deliver = discovery, deliver
        self._closed = threading.Event()
        self._thread = start_thread(self._poll)

    def _poll(self) -> None:
        last = None
        while not self._closed.is_set():
            try:
                found: dict[str, int] | str = self._discovery.find_unless(self._closed)
            except (LaunchError, OSError) as error:
                found = str(error)
            if found != last:
                self._deliver(last := found)
            self._closed.wait(POLL_SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(POLL_SECONDS)
