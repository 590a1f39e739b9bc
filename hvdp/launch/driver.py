"""Running a job with a fixed set of ranks, which ends when any of them fails."""

import contextlib
import os
import signal
from dataclasses import replace

from hvdp.control.coordinator.server import RankEvent
from hvdp.control.environment import place_ranks
from hvdp.control.net import network
from hvdp.control.net.codec import Message
from hvdp.control.rank import preemption
from hvdp.launch import messages, mpirun, output
from hvdp.launch.errors import LaunchError, describe_exit
from hvdp.launch.hosts.lists import is_local
from hvdp.launch.plan import LaunchPlan
from hvdp.launch.root_cause import Blame
from hvdp.launch.workers import variables
from hvdp.launch.workers.host import Host
from hvdp.launch.workers.pool import WorkerPool
from hvdp.log import name_ranks

# After a failure, ranks get this long to fail by themselves and show which was first.
_ROOT_CAUSE_SECONDS = 3.0


class Driver:
    """The thread that calls `run` owns all state. Other threads post their events to it."""

    def __init__(self, plan: LaunchPlan) -> None:
        network.allow_connections(2 * plan.size + 4 * len(plan.hosts))
        self._plan, self._mpirun = plan, mpirun.choose(plan)
        self._reached: dict[str, str] = {}
        self.pool = WorkerPool(plan, self._on_event, self._on_report)

    def run(self) -> list[int]:
        """Returns the ranks if all exit with 0, and raises LaunchError if not."""
        pool = self.pool
        with pool.running():
            self._start()
            pool.wait(lambda: pool.must_end() or len(pool.ended) == self._plan.size)
            pool.wait(lambda: pool.interrupt or self._knows_root_cause(), _ROOT_CAUSE_SECONDS)
        return list(range(self._plan.size))

    def _knows_root_cause(self) -> bool:
        cause, ended = self.pool.failures.root_cause(), self.pool.ended
        if cause is None or ended >= self.pool.started:
            return True
        return cause.blame <= Blame.OWN_FAULT and (cause.rank is None or cause.rank in ended)

    def _start(self) -> None:
        plan, pool, names, stdin = self._plan, self.pool, self._plan.host_of_rank, None
        local = {name for name in set(names) if is_local(name)}
        spread = len(local) < len(plan.hosts)
        if names[0] in local:
            with contextlib.suppress(OSError):
                pool.cleanup.callback(os.close, stdin := os.dup(0))
        for index, name in enumerate(dict.fromkeys(names)):
            folder = f"{self._mpirun.proxy_prefix}{index}" if self._mpirun else None
            pool.add_host(name, folder, spread, None if index else stdin)
        pool.wait_unless_ending(lambda: all(host.is_ready for host in pool.hosts.values()))
        if spread:
            self._find_addresses(list(pool.hosts.values()))
        ranks_here = sum(name in local for name in names)
        extras = variables.as_torchrun(plan, pool.hosts)
        for name, place, torchrun in zip(names, place_ranks(names), extras, strict=True):
            sharing = ranks_here if name in local else place.local_size
            host, source = pool.hosts[name], None if place.rank else stdin
            start = variables.for_rank(plan, place.rank, place, host, sharing, torchrun, source)
            pool.start(host, start)
        if self._mpirun:
            self._mpirun.start(plan, pool)

    def _find_addresses(self, hosts: list[Host]) -> None:
        """Each host tries the addresses of the next. The launcher's machine counts once."""
        ring = [host for host in hosts if host.local][:1] + [h for h in hosts if not h.local]
        for peer, host in zip([ring[-1], *ring], ring, strict=False):
            # Those that both have, such as that of Docker's bridge, are tried last.
            addresses = sorted(host.machine.addresses, key=peer.machine.addresses.__contains__)
            endpoint = replace(host.coordinator, addresses=tuple(addresses), port=host.machine.port)
            peer.post(messages.Reach(host.name, endpoint))
        self.pool.wait_unless_ending(lambda: len(self._reached) == len(ring))
        for host in hosts:
            host.address = self._reached.get(host.name, self._reached[ring[0].name])

    def _on_event(self, host: Host, event: Message) -> None:
        pool = self.pool
        match event:
            case messages.Reached(name, address):
                self._reached[name] = address
            case messages.Exited(rank, code):
                name = f"rank {rank} on {host.name}"
                if code == preemption.EXIT_CODE and not pool.must_end():
                    output.say(f"{name} exited with code {code}, as after SIGTERM")
                    pool.stop(signal.SIGTERM, by_ranks=True)
                elif code:
                    # A rank's exception says more than its exit, whichever is reported first.
                    pool.failures.setdefault(rank, pool.explain_exit(name, event))
                pool.coordinator.rank_ended(rank, f"{name} {describe_exit(code)}")
            case messages.HostFailed(text):
                raise LaunchError(text)
            case messages.HostLost(reason) if not pool.started:
                raise LaunchError(f"host {host.name}: {reason}")
            case messages.HostLost(reason) if not host.workers <= pool.ended:
                text = f"host {host.name} ({name_ranks(host.workers)}): {reason}"
                pool.failures.add(Blame.KILLED, text)
            case messages.ProxyLost():
                pool.failures.add(Blame.INDIRECT, "mpirun ended it; see MPI's message above")

    def _on_report(self, event: RankEvent) -> None:
        self.pool.failures.add_report(event)
        host = (
            self.pool.hosts.get(self._plan.host_of_rank[event.rank])
            if event.kind == "cut"
            else None
        )
        if host and not host.local:
            self.pool.release_host(host, 0)  # its agent ends the ranks there by itself
