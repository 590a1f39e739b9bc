"""Running one job from start to end: a coordinator, an agent per host, and one loop of events."""

import contextlib
import math
import os
import queue
import secrets
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from hvdp.control import coordinator, network, wire
from hvdp.control.environment import place_ranks
from hvdp.launch import mpirun, output, variables, verdict
from hvdp.launch.connection import AgentConnection
from hvdp.launch.errors import LaunchError
from hvdp.launch.hosts import is_local
from hvdp.launch.plan import LaunchPlan
from hvdp.launch.processes import KILL_SECONDS
from hvdp.launch.routes import find_routes

# After a failure, ranks get this long to fail by themselves and show which was first.
_SETTLE_SECONDS = 3.0
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


class Interrupted(LaunchError):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}; all ranks were ended")
        self.number = number


class JobFailed(LaunchError):
    def __init__(self, cause: verdict.Symptom) -> None:
        super().__init__(f"the job failed: {cause.text}")
        self.rank = cause.rank


class Supervisor:
    """Everything that happens arrives as a message on one queue, for an `_on_<op>` method."""

    def __init__(self, plan: LaunchPlan) -> None:
        network.allow_connections(2 * plan.size + 3 * len(plan.hosts))
        self._plan = plan
        self._hosts = plan.host_of_rank
        self._local = {host.hostname for host in plan.hosts if is_local(host.hostname)}
        self._spread = len(self._local) < len(plan.hosts)
        self._mpirun = mpirun.choose(plan)
        self._mpirun_process: subprocess.Popen[bytes] | None = None
        self._outputs = [
            output.open_outputs(rank, plan.size, plan.output_directory, plan.timestamps)
            for rank in range(plan.size)
        ]
        self._events: queue.SimpleQueue[wire.Message] = queue.SimpleQueue()
        self._agents: dict[str, AgentConnection] = {}
        self._replies: dict[str, wire.Message] = {}
        self._started: dict[int, int] = {}  # rank -> process id on its host
        self._ended: set[int] = set()
        self._verdict = verdict.Verdict()
        self._interrupt: int | None = None
        self._ending = False
        self._cleanup = contextlib.ExitStack()
        self.coordinator = self._make_coordinator(
            lambda event: self._events.put({"op": "coordinator", "event": event})
        )

    def _make_coordinator(
        self, report: Callable[[coordinator.Event], None]
    ) -> coordinator.Coordinator:
        return coordinator.Coordinator(report, outside=self._spread)

    def result_ranks(self) -> list[int]:
        """Whose results `run()` returns, as the launcher numbers them."""
        return list(range(self._plan.size))

    def run(self) -> None:
        """Returns if every rank exits 0, and raises LaunchError if not. No process remains."""
        with self._catching_signals(), self._cleanup:
            try:
                self._work()
            finally:
                self._end()
        self._raise_if_troubled()

    def _work(self) -> None:
        self._start()
        self._wait(lambda: self._troubled() or len(self._ended) == self._plan.size)
        self._settle()

    def _start(self) -> None:
        plan = self._plan
        desk_prefix = f"/tmp/hvdp-{secrets.token_hex(8)}-"
        stdin = self._connect_agents()
        for index, agent in enumerate(self._agents.values()):
            agent.send(
                "setup",
                cwd=os.getcwd(),
                command=plan.command,
                desk=f"{desk_prefix}{index}" if self._mpirun else None,
                **variables.for_host(plan, local=agent.local, by_mpi=bool(self._mpirun)),
            )
        machines = self._collect(list(self._agents))
        routes = find_routes(plan, self._agents, self.coordinator, self._collect)
        ranks_here = sum(host in self._local for host in self._hosts)
        for place in place_ranks(self._hosts):
            host = self._hosts[place.rank]
            sharing = ranks_here if host in self._local else place.local_size
            threads, rdma = max(machines[host]["cores"] // sharing, 1), machines[host]["rdma"]
            self._agents[host].send(
                "start",
                rank=place.rank,
                stdin=stdin if place.rank == 0 else None,
                **variables.for_rank(plan, place, host, routes[host], threads=threads, rdma=rdma),
            )
        if self._mpirun:
            spread = []
            if self._spread:
                folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hvdp-"))
                spread = mpirun.spreading_arguments(self._mpirun, plan, routes, folder)
            self._start_mpirun(mpirun.mpirun_command(self._mpirun, plan, desk_prefix, spread))

    def _connect_agents(self) -> int | None:
        """Returns the descriptor at which rank 0's agent has the launcher's standard input."""
        stdin = None
        if self._hosts[0] in self._local:
            with contextlib.suppress(OSError):
                stdin = os.dup(0)
                self._cleanup.callback(os.close, stdin)
        for name in dict.fromkeys(self._hosts):
            share = [stdin] if stdin is not None and name == self._hosts[0] else []
            self._agents[name] = AgentConnection(
                name, self._plan, self._deliver, local=name in self._local, share=share
            )
        self._collect(list(self._agents))
        return stdin

    def _collect(self, hosts: Sequence[str]) -> dict[str, wire.Message]:
        """Waits for one reply from each of these hosts' agents."""
        seconds = self._plan.start_timeout
        self._wait(lambda: self._troubled() or all(h in self._replies for h in hosts), seconds + 2)
        self._raise_if_troubled()
        if silent := [host for host in hosts if host not in self._replies]:
            raise LaunchError(
                f"host {', '.join(silent)}: no answer in {seconds:g} s. Check ssh and the "
                "host's load, or raise --start-timeout"
            )
        return {host: self._replies.pop(host) for host in hosts}

    def _start_mpirun(self, command: list[str]) -> None:
        if self._plan.verbose:
            output.say(f"running {shlex.join(command)}")
        process = self._mpirun_process = subprocess.Popen(
            command,
            env=variables.for_mpirun(self._plan),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        network.start_thread(self._watch_mpirun, process)

    def _watch_mpirun(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout is not None
        with process.stdout as lines:
            for line in lines:
                self._events.put({"op": "mpirun_said", "text": line.decode(errors="replace")})
        self._events.put({"op": "mpirun_exit", "code": process.wait()})

    def _deliver(self, agent: AgentConnection, message: wire.Message, body: bytes) -> None:
        # Output bypasses the queue, so that a slow reader slows the rank and fills no memory.
        if message["op"] == "output":
            self._outputs[message["rank"]][message["stream"]].feed(body)
            return
        if message["op"] == "exit":
            for stream in self._outputs[message["rank"]].values():
                stream.finish()
        self._events.put({**message, "host": agent.host})

    def _wait(self, done: Callable[[], object], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not done() and (left := deadline - time.monotonic()) > 0:
            try:
                # Never without limit: a signal that another thread took is seen only on waking.
                event = self._events.get(timeout=min(left, 0.5))
            except queue.Empty:
                continue
            getattr(self, f"_on_{event['op']}")(event)

    def _troubled(self) -> bool:
        return bool(self._verdict) or self._interrupt is not None

    def _raise_if_troubled(self) -> None:
        if self._interrupt is not None:
            raise Interrupted(self._interrupt)
        if self._verdict:
            raise JobFailed(self._verdict.cause())

    def _all_ended(self) -> bool:
        return self._ended >= self._started.keys()

    def _settle(self) -> None:
        def settled() -> bool:
            cause = self._verdict.cause()
            return self._all_ended() or (
                cause.weight <= verdict.OWN_FAULT
                and (cause.rank is None or cause.rank in self._ended)
            )

        if self._verdict:
            self._wait(lambda: self._interrupt or settled(), _SETTLE_SECONDS)

    def _end(self) -> None:
        self._ending = True
        clean = not self._troubled() and len(self._ended) == self._plan.size
        for name in ("SIGTERM", "SIGKILL"):
            self._signal_ranks(name)
            self._wait(self._all_ended, KILL_SECONDS)
        for agent in self._agents.values():
            agent.send("leave", sweep=not clean)
        deadline = time.monotonic() + (2 * KILL_SECONDS if self._started else 1.0)
        for agent in self._agents.values():
            agent.close(max(deadline - time.monotonic(), 0))
        if self._mpirun_process:
            mpirun.stop(self._mpirun_process, patient=clean)
        self.coordinator.close()

    def _signal_ranks(self, name: str) -> None:
        if not self._all_ended():
            for agent in self._agents.values():
                agent.send("signal", name=name)

    def _on_reply(self, event: wire.Message) -> None:
        self._replies[event["host"]] = event

    def _on_error(self, event: wire.Message) -> None:
        if not self._ending:
            raise LaunchError(f"host {event['host']}: {event['text']}")

    def _on_lost(self, event: wire.Message) -> None:
        ranks = {rank for rank, host in enumerate(self._hosts) if host == event["host"]}
        if not self._started:
            self._on_error(event)
        elif not self._ending and not ranks <= self._ended:
            text = f"host {event['host']} ({coordinator.name_ranks(ranks)}): {event['text']}"
            self._verdict.add(verdict.KILLED, text)
        self._ended |= ranks

    def _on_started(self, event: wire.Message) -> None:
        self._started[event["rank"]] = event["pid"]
        if self._plan.verbose:
            output.say(f"rank {event['rank']} is process {event['pid']} on {event['host']}")

    def _on_exit(self, event: wire.Message) -> None:
        rank, host, code = event["rank"], event["host"], event["code"]
        self._ended.add(rank)
        if code and not self._ending:
            last_words = self._outputs[rank]["stderr"].last_line
            self._verdict.rank_failed(rank, host, code, last_words, event["out_of_memory"])
        self.coordinator.rank_ended(rank, f"rank {rank} on {host} {verdict.describe_exit(code)}")

    def _on_coordinator(self, message: wire.Message) -> None:
        event: coordinator.Event = message["event"]
        if self._ending:
            return
        if event.kind == "late":
            output.say(event.text)
        elif event.kind == "stranded":
            self._verdict.add(verdict.OWN_FAULT, event.text)
        elif event.kind == "left-early":
            self._verdict.add(verdict.LEFT_EARLY, event.text, event.rank)
        elif event.kind == "stuck":
            self._verdict.add(verdict.KILLED, event.text, event.rank)
        elif event.kind == "cut":
            self._verdict.add(verdict.KILLED, event.text)
            if (host := self._hosts[event.rank]) not in self._local:
                self._agents[host].close(0)  # it would answer nothing, and ends its ranks itself
        elif event.kind.startswith("raised"):
            self._verdict.rank_raised(event.rank, event.text, after_peer=event.kind != "raised")

    def _on_disowned(self, event: wire.Message) -> None:
        if not self._ending:
            self._verdict.add(verdict.INDIRECT, "mpirun ended it; see MPI's message above")

    def _on_mpirun_said(self, event: wire.Message) -> None:
        # Once the cause is known, mpirun's account of its stand-ins would only mislead.
        if not self._ending and not (self._verdict and self._verdict.cause().rank is not None):
            output.relay(event["text"])

    def _on_mpirun_exit(self, event: wire.Message) -> None:
        if not self._ending and (event["code"] or len(self._started) < self._plan.size):
            text = f"mpirun {verdict.describe_exit(event['code'])}; see its message above"
            self._verdict.add(verdict.INDIRECT, text)

    def _on_signal(self, event: wire.Message) -> None:
        number = signal.Signals(event["number"])
        if number in _FORWARDED_SIGNALS:
            self._signal_ranks(number.name)
        elif self._ending:
            self._signal_ranks("SIGKILL")  # a second Ctrl-C does not wait
        else:
            self._interrupt = number

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            self._events.put({"op": "signal", "number": number})

        unclaimed = [n for n in _FORWARDED_SIGNALS if signal.getsignal(n) == signal.SIG_DFL]
        numbers = [*_ENDING_SIGNALS, *unclaimed]
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
            numbers.remove(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
