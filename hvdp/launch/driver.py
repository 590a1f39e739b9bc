"""Running a job with a fixed set of ranks, which ends when any of them fails."""

import contextlib
import os
import secrets
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace

from hvdp.control.coordinator.events import Blame, RankEvent
from hvdp.control.environment import place_ranks
from hvdp.control.net import network
from hvdp.control.net.codec import Message, T
from hvdp.control.process import signals
from hvdp.control.rank import preemption
from hvdp.launch import messages, mpirun, output
from hvdp.launch.errors import LaunchError, NoAnswer
from hvdp.launch.hosts.lists import is_local
from hvdp.launch.plan import LaunchPlan
from hvdp.launch.root_cause import describe_exit
from hvdp.launch.workers import host_setup, variables
from hvdp.launch.workers.pool import WorkerPool
from hvdp.log import name_ranks
from hvdp.threads import in_background, start_thread

# After a failure, ranks get this long to fail by themselves and show which was first.
_ROOT_CAUSE_SECONDS = 3.0


class Driver:
    """The thread that calls `run` owns all state. Other threads post their events to it."""

    def __init__(self, plan: LaunchPlan) -> None:
        network.allow_connections(2 * plan.size + 3 * len(plan.hosts))
        self._plan = plan
        self._local = {host.hostname for host in plan.hosts if is_local(host.hostname)}
        self._spread = len(self._local) < len(plan.hosts)
        self._mpirun = mpirun.choose(plan)
        self._proxy_prefix = f"/tmp/hvdp-{secrets.token_hex(8)}-"
        self._pool = WorkerPool(plan, self._on_event, self._on_report)
        self.coordinator, self._failures = self._pool.coordinator, self._pool.failures

    def run(self) -> list[int]:
        """Returns the ranks if all exit with 0, and raises LaunchError if not."""
        pool = self._pool
        with pool.running():
            self._start()
            pool.wait(lambda: pool.must_end() or len(pool.ended) == self._plan.size)
            pool.wait(lambda: pool.interrupt or self._knows_root_cause(), _ROOT_CAUSE_SECONDS)
        return list(range(self._plan.size))

    def _knows_root_cause(self) -> bool:
        cause, ended = self._failures.root_cause(), self._pool.ended
        if cause is None or ended >= self._pool.started:
            return True
        return cause.blame <= Blame.OWN_FAULT and (cause.rank is None or cause.rank in ended)

    def _start(self) -> None:
        plan, names, stdin = self._plan, self._plan.host_of_rank, None
        if names[0] in self._local:
            with contextlib.suppress(OSError):
                stdin = os.dup(0)
                self._pool.cleanup.callback(os.close, stdin)
        hosts = self._set_up_hosts([] if stdin is None else [stdin])
        ranks_here = sum(name in self._local for name in names)
        extras = variables.as_torchrun(plan, hosts)
        for name, place, torchrun in zip(names, place_ranks(names), extras, strict=True):
            sharing = ranks_here if name in self._local else place.local_size
            host, source = hosts[name], None if place.rank else stdin
            start = variables.for_rank(plan, place.rank, place, host, sharing, torchrun, source)
            self._pool.start(host, start)
        if self._mpirun:
            self._start_mpirun(self._mpirun, hosts)

    def _set_up_hosts(self, share: list[int]) -> dict[str, host_setup.Host]:
        """The first host's agent inherits the descriptors `share`."""
        plan, pool, setups = self._plan, self._pool, {}
        for index, name in enumerate(host.hostname for host in plan.hosts):
            folder = f"{self._proxy_prefix}{index}" if self._mpirun else None
            setups[name] = pool.set_up_host(name, folder, self._spread, () if index else share)
        hosts = self._gather(setups)
        if not self._spread:
            return hosts
        trials = {
            name: in_background("hvdp-host", host_setup.find_address, hosts[name], peer, plan)
            for name, peer in host_setup.ring_of(hosts).items()
        }
        found = self._gather(trials)
        here = next(iter(found.values()))  # for further names of the launcher's machine
        return {name: replace(host, address=found.get(name, here)) for name, host in hosts.items()}

    def _gather(self, futures: Mapping[str, Future[T]]) -> dict[str, T]:
        """Handles events meanwhile. Raises the first error, but names all silent hosts together."""
        left, silent = set(futures), set()

        def check(name: str, future: Future[T]) -> None:
            left.remove(name)
            try:
                future.result()
            except NoAnswer as error:
                silent.add(error.host)

        for name, future in futures.items():
            self._pool.when_done(future, check, name)
        self._pool.wait(lambda: self._pool.must_end() or not left)
        self._pool.raise_if_failed_or_stopped()
        if silent:
            raise LaunchError(
                f"host {', '.join(sorted(silent))}: no answer in {self._plan.start_timeout:g} s. "
                "Check ssh and the host's load, or raise --start-timeout"
            )
        return {name: future.result() for name, future in futures.items()}

    def _on_event(self, host: str, event: Message) -> None:
        match event:
            case messages.Exited(rank, code):
                name = f"rank {rank} on {host}"
                if code == preemption.EXIT_CODE and not self._pool.must_end():
                    output.say(f"{name} exited with code {code}, as after SIGTERM")
                    self._pool.stop(signal.SIGTERM, by_ranks=True)
                elif code:
                    self._failures.add_exit(self._pool.explain_exit(name, event))
                self.coordinator.rank_ended(rank, f"{name} {describe_exit(code)}")
            case messages.HostFailed(text, lost):
                if not (lost and self._pool.started):
                    raise LaunchError(f"host {host}: {text}")
                if not (ranks := self._pool.workers_on(host)) <= self._pool.ended:
                    self._failures.add(Blame.KILLED, f"host {host} ({name_ranks(ranks)}): {text}")
            case messages.ProxyLost():
                self._failures.add(Blame.INDIRECT, "mpirun ended it; see MPI's message above")

    def _on_report(self, event: RankEvent) -> None:
        self._failures.add_report(event)
        if event.kind == "late":
            output.say(event.text)
        if event.kind == "cut" and (host := self._plan.host_of_rank[event.rank]) not in self._local:
            self._pool.release_host(host, 0)  # its agent ends the ranks there by itself

    def _start_mpirun(self, program: mpirun.Mpirun, hosts: dict[str, host_setup.Host]) -> None:
        plan, pool, spread = self._plan, self._pool, []
        if self._spread:
            folder = pool.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hvdp-"))
            spread = mpirun.spreading_arguments(program, plan, list(hosts.values()), folder)
        command = mpirun.mpirun_command(program, plan, self._proxy_prefix, spread)
        if plan.verbose:
            output.say(f"running {shlex.join(command)}")
        process = signals.start_helper(
            command,
            env=variables.for_mpirun(plan),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        pool.cleanup.callback(lambda: mpirun.stop(process, patient=pool.ended_cleanly))
        start_thread(self._watch_mpirun, process)

    def _watch_mpirun(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout is not None
        with process.stdout as lines:
            for line in lines:
                self._pool.post(self._on_mpirun_line, line.decode(errors="replace"))
        self._pool.post(self._on_mpirun_exit, process.wait())

    def _on_mpirun_line(self, line: str) -> None:
        # Once a rank is known to be the cause, mpirun's account of its proxies would only mislead.
        if (cause := self._failures.root_cause()) is None or cause.rank is None:
            output.relay(line)

    def _on_mpirun_exit(self, code: int) -> None:
        if code or len(self._pool.started) < self._plan.size:
            text = f"mpirun {describe_exit(code)}; see its message above"
            self._failures.add(Blame.INDIRECT, text)
