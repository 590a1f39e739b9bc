"""Which hosts an elastic job may use at the moment."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping

from hvdp.control.network import start_thread
from hvdp.launch.errors import LaunchError
from hvdp.launch.files import decode
from hvdp.launch.hosts import MAX_RANKS_PER_HOST, parse_discovered

POLL_SECONDS = 1.0
_SCRIPT_SECONDS = 60.0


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

    def _run(self) -> str:
        with subprocess.Popen(
            self._script,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        ) as process:
            try:
                out, err = process.communicate(timeout=_SCRIPT_SECONDS)
            except BaseException as error:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                if isinstance(error, subprocess.TimeoutExpired):
                    raise self._failure(f"did not end in {_SCRIPT_SECONDS:g} s") from None
                raise
        if process.returncode:
            said = err.decode(errors="replace").strip().rpartition("\n")[2][:300]
            raise self._failure(f"exited with code {process.returncode} ({said or 'in silence'})")
        return decode(out)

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
                found: dict[str, int] | str = self._discovery.find_available_hosts_and_slots()
            except (LaunchError, OSError) as error:
                found = str(error)
            if found != last:
                self._deliver(last := found)
            self._closed.wait(POLL_SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(POLL_SECONDS)
