"""A job's hosts and processes, and the loop in which a driver hears what happens to them."""

import contextlib
import functools
import math
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator

from hvdp.control.coordinator.server import CoordinatorServer, Peer, RankEvent
from hvdp.control.messages import Progress, Ready
from hvdp.control.net import network
from hvdp.control.net.codec import Message
from hvdp.control.rank import preemption
from hvdp.launch import messages, output
from hvdp.launch.errors import Interrupted, JobFailed
from hvdp.launch.messages import KILL_SECONDS
from hvdp.launch.plan import LaunchPlan
from hvdp.launch.root_cause import Failure, Failures, exit_failure
from hvdp.launch.workers import variables
from hvdp.launch.workers.console import DebuggerConsole
from hvdp.launch.workers.host import Host
from hvdp.log import name_ranks

_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_ENDING_SIGNALS = (*_KEYBOARD_SIGNALS, signal.SIGTERM, signal.SIGHUP)
_FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# Ranks that take longer than this to end after a signal are named.
_PROMPT_END_SECONDS = 2.0


class WorkerPool:
    """The thread that calls `wait` owns all state, and runs `on_event` and whatever is posted.

    Other threads call only `post` and `_receive`. In messages, `rank` is a worker's number. In an
    elastic job that differs from its `hvd.rank()`.
    """

    def __init__(
        self,
        plan: LaunchPlan,
        on_event: Callable[[Host, Message], None],
        on_report: Callable[[RankEvent], None],
        on_request: Callable[[Peer, Ready | Progress], None] | None = None,
    ) -> None:
        """The callbacks hear from the agents, from the coordinator, and from elastic workers."""
        # An elastic driver goes on answering while the job ends, so that a commit is written.
        post = functools.partial(self.post, always=bool(plan.elastic))

        def report(event: RankEvent) -> None:
            post(output.say, event.text) if event.kind == "late" else post(on_report, event)

        self._console = DebuggerConsole()
        elastic = on_request and functools.partial(post, on_request)
        self.coordinator = CoordinatorServer(report, elastic, terminal=self._console)
        self.hosts: dict[str, Host] = {}
        self.failures = Failures()
        self.started: set[int] = set()
        self.ended: set[int] = set()
        self.ended_cleanly = False
        self.interrupt: int | None = None
        self.cleanup = contextlib.ExitStack()
        """Unwinds once all processes have ended, while signals are still caught."""
        self.cleanup.callback(self.coordinator.close)
        self._plan, self._on_event = plan, on_event
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._outputs = {rank: output.open_outputs(rank, plan) for rank in range(plan.size)}
        self._ending = self._stopped_by_ranks = self._lost_commit = False
        self._kill_at = math.inf

    @contextlib.contextmanager
    def running(self, wind_down: Callable[[], None] = lambda: None) -> Iterator[None]:
        """No process outlives the block. Raises LaunchError after a failure or a signal.

        While the ranks are given time to end, `wind_down` runs after each event.
        """
        with self._catching_signals(), self.cleanup:
            try:
                yield
            finally:
                self._end(wind_down)
        self._raise_if_failed_or_stopped()

    def post(self, handler: Callable[..., object], *args: object, always: bool = False) -> None:
        """Has `wait` make this call. Once the job is ending, it does so only if `always`."""
        self._tasks.put(lambda: (self._ending and not always) or handler(*args))

    def wait(self, done: Callable[[], object], seconds: float = math.inf) -> None:
        """Handles events until `done`, which is asked after each and twice a second."""
        deadline = time.monotonic() + seconds
        while not done() and (left := deadline - time.monotonic()) > 0:
            # Never without limit: a signal that another thread took is seen only on waking.
            with contextlib.suppress(queue.Empty):
                self._tasks.get(timeout=min(left, 0.5))()

    def wait_unless_ending(self, done: Callable[[], object]) -> None:
        self.wait(lambda: self.must_end() or done())
        self._raise_if_failed_or_stopped()

    def must_end(self) -> bool:
        return bool(self.failures) or self.interrupt is not None

    def _raise_if_failed_or_stopped(self) -> None:
        if self._lost_commit:
            raise JobFailed("its last commit could not be written; see the message above", None)
        if self.interrupt is not None:
            raise Interrupted(self.interrupt, self._stopped_by_ranks)
        if cause := self.failures.root_cause():
            raise JobFailed(cause.text, cause.rank)

    def add_host(
        self,
        name: str,
        proxy_folder: str | None = None,
        listen: bool = False,
        stdin: int | None = None,
    ) -> None:
        """Starts its agent. With `listen` that opens a port, on which others try its addresses."""

        def describe_job(host: Host) -> messages.SetUp:
            addresses = [network.LOOPBACK]
            if not host.local:
                # The named interfaces come first. A login node need not have them.
                known = network.interface_addresses()
                named = [at for at in known if known[at].name in self._plan.interfaces]
                addresses = list(dict.fromkeys([*named, *network.candidate_addresses()]))
            launcher = self.coordinator.endpoint(addresses, outside=not host.local)
            return variables.for_host(self._plan, host, launcher, proxy_folder, listen)

        self.hosts[name] = Host(name, self._plan, describe_job, self._receive, stdin)

    def release_host(self, host: Host, patience: float) -> None:
        """Its workers count as ended, and nothing more is heard of them but their output."""
        self.ended |= self.hosts.pop(host.name).workers
        threading.Thread(target=host.close, args=(patience,), name="hvdp-release").start()

    def start(self, host: Host, start: messages.Start) -> None:
        if start.rank not in self._outputs:
            self._outputs[start.rank] = output.open_outputs(start.rank, self._plan)
        host.workers.add(start.rank)
        host.post(start)

    def explain_exit(self, name: str, event: messages.Exited) -> Failure:
        last_words = self._outputs[event.rank]["stderr"].last_line
        peer = self.coordinator.latest.get(event.rank)
        return exit_failure(name, event, last_words, peer is not None and peer.is_victim)

    def _receive(self, host: Host, event: Message) -> None:
        # Output bypasses the queue, so that a slow reader slows the rank and fills no memory.
        if isinstance(event, messages.Output):
            stream = self._outputs[event.rank][event.stream]
            stream.feed(event.body)
            if self.interrupt and preemption.UNWRITTEN.encode() in event.body:
                self._lost_commit = True
            if stream.lacks_reader:
                self.post(lambda: None if self.must_end() else self.stop(signal.SIGPIPE))
            return
        if isinstance(event, messages.Exited):
            for stream in self._outputs[event.rank].values():
                stream.finish()
        self.post(self._handle, host, event, always=True)

    def _handle(self, host: Host, event: Message) -> None:
        if self.hosts.get(host.name) is not host:
            return
        if isinstance(event, messages.Machine):
            host.set_ready(event)
        elif isinstance(event, messages.Started):
            self.started.add(event.rank)
            if self._plan.verbose:
                what = "worker" if self._plan.elastic else "rank"
                output.say(f"{what} {event.rank} is process {event.pid} on {host.name}")
        elif isinstance(event, messages.Exited):
            self.ended.add(event.rank)
        if not self._ending:
            self._on_event(host, event)
        if isinstance(event, messages.HostLost):
            self.ended |= host.workers

    def _end(self, wind_down: Callable[[], None]) -> None:
        self._ending = True
        self._console.close()
        self.ended_cleanly = not self.must_end() and len(self.ended) == self._plan.size
        if self.interrupt is None:
            self._signal_all("SIGTERM")
            self._kill_at = time.monotonic() + KILL_SECONDS
        self._await_ranks(wind_down)
        self._signal_all("SIGKILL")
        self.wait(lambda: self.ended >= self.started, KILL_SECONDS)
        for host in self.hosts.values():
            host.post(messages.Quit(sweep=not self.ended_cleanly))
        deadline = time.monotonic() + (2 * KILL_SECONDS if self.started else 1.0)
        for host in self.hosts.values():
            host.close(max(deadline - time.monotonic(), 0) if host.is_ready else 0)

    def _await_ranks(self, wind_down: Callable[[], None]) -> None:
        def is_over() -> bool:
            wind_down()
            return self.ended >= self.started or time.monotonic() >= self._kill_at

        def who() -> str:
            names = name_ranks(self.started - self.ended)
            return names.replace("rank", "worker") if self._plan.elastic else names

        grace = f"{self._plan.grace:g} s"
        self.wait(is_over, _PROMPT_END_SECONDS)
        if self.interrupt and not is_over():
            output.say(f"waiting up to {grace} for {who()} to end; Ctrl-C cuts that short")
        self.wait(is_over)
        if self.interrupt and self._kill_at and self.started - self.ended:
            output.say(f"{who()} did not end within the grace of {grace}; see --grace-seconds")

    def _signal_all(self, name: str) -> None:
        for host in self.hosts.values() if self.started - self.ended else ():
            host.post(messages.Signal(name))

    def _on_signal(self, number: int) -> None:
        if number in _FORWARDED_SIGNALS:
            self._signal_all(signal.Signals(number).name)
        elif number == signal.SIGTSTP:
            self._suspend()
        elif number == signal.SIGINT and self._console.interrupt():
            output.is_stopping.clear()
        elif number in _KEYBOARD_SIGNALS and (self._ending or self.interrupt):
            # A second Ctrl-C kills at once. SIGTERM does not, since schedulers repeat it.
            self._kill_at = 0.0
        elif self.interrupt is None and (self.started - self.ended or not self._ending):
            # The job may be ending already, if the signal went to every process and killed a rank.
            self.stop(number)

    def stop(self, number: int, *, by_ranks: bool = False) -> None:
        """Ends the job as that signal does. With `by_ranks`, only they have had it."""
        self._stopped_by_ranks = by_ranks
        self.interrupt, self._kill_at = number, time.monotonic() + self._plan.grace
        name = signal.Signals(number).name if number in _KEYBOARD_SIGNALS else "SIGTERM"
        for host in self.hosts.values():
            peers = filter(None, map(self.coordinator.latest.get, host.workers))
            host.post(messages.StopRanks(name, [peer.join.pid for peer in peers]))

    def _suspend(self) -> None:
        """Ctrl-Z. The kernel would drop SIGTSTP for the ranks, which have sessions of their own."""
        self._signal_all("SIGSTOP")
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)  # which returns after `fg` or `bg`
        signal.signal(signal.SIGTSTP, handler)
        self._signal_all("SIGCONT")

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            if number in _ENDING_SIGNALS:  # at once, since this very thread may be writing
                output.is_stopping.set()
            self._tasks.put(lambda: self._on_signal(number))

        output.is_stopping.clear()
        # What nohup ignores, or a shell for a background job, stays ignored, also in the ranks.
        numbers = [n for n in _ENDING_SIGNALS if signal.getsignal(n) != signal.SIG_IGN]
        others = (*_FORWARDED_SIGNALS, signal.SIGTSTP)
        numbers += [n for n in others if signal.getsignal(n) == signal.SIG_DFL]
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
