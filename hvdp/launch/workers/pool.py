"""A job's hosts and processes, and the loop in which a driver hears what happens to them."""

import contextlib
import functools
import math
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from hvdp.control.coordinator.events import RankEvent
from hvdp.control.coordinator.server import CoordinatorServer, Peer
from hvdp.control.messages import Progress, Ready
from hvdp.control.net.codec import Message, T
from hvdp.control.rank import preemption
from hvdp.launch import messages, output
from hvdp.launch.agent.processes import KILL_SECONDS
from hvdp.launch.errors import Interrupted, JobFailed, LaunchError
from hvdp.launch.hosts.lists import is_local
from hvdp.launch.plan import LaunchPlan
from hvdp.launch.root_cause import Failure, Failures, exit_failure
from hvdp.launch.workers import host_setup, variables
from hvdp.launch.workers.connection import AgentConnection
from hvdp.launch.workers.console import DebuggerConsole
from hvdp.log import name_ranks
from hvdp.threads import in_background

_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_ENDING_SIGNALS = (*_KEYBOARD_SIGNALS, signal.SIGTERM, signal.SIGHUP)
_FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# Ranks that take longer than this to end after a signal are named.
_PROMPT_END_SECONDS = 2.0


class WorkerPool:
    """The thread that calls `wait` owns all state, and runs `on_event` and whatever is posted.

    Other threads call only `post` and `_receive`, and add agents under the lock. In messages,
    `rank` is a worker's number. In an elastic job that differs from its `hvd.rank()`.
    """

    def __init__(
        self,
        plan: LaunchPlan,
        on_event: Callable[[str, Message], None],
        on_report: Callable[[RankEvent], None],
        on_request: Callable[[Peer, Ready | Progress], None] | None = None,
    ) -> None:
        """The callbacks hear from the agents, from the coordinator, and from elastic workers."""
        # An elastic driver goes on answering while the job ends, so that a commit is written.
        post = functools.partial(self.post, always=bool(plan.elastic))
        self.coordinator = CoordinatorServer(
            functools.partial(post, on_report), on_request and functools.partial(post, on_request)
        )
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
        self._host_of = dict(enumerate(plan.host_of_rank))
        self._agents: dict[str, AgentConnection] = {}
        self._ending = self._stopped_by_ranks = self._lost_commit = False
        self._kill_at = math.inf
        self._console = DebuggerConsole()
        self.coordinator.terminal = self._console
        self._lock = threading.Lock()  # so that no agent is added once the job is ending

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
        self.raise_if_failed_or_stopped()

    def post(self, handler: Callable[..., object], *args: object, always: bool = False) -> None:
        """Has `wait` make this call. Once the job is ending, it does so only if `always`."""
        self._tasks.put(lambda: (self._ending and not always) or handler(*args))

    def when_done(
        self, future: Future[T], handler: Callable[[str, Future[T]], None], host: str
    ) -> None:
        future.add_done_callback(lambda _: self.post(handler, host, future))

    def wait(self, done: Callable[[], object], seconds: float = math.inf) -> None:
        """Handles events until `done`, which is asked after each and twice a second."""
        deadline = time.monotonic() + seconds
        while not done() and (left := deadline - time.monotonic()) > 0:
            # Never without limit: a signal that another thread took is seen only on waking.
            with contextlib.suppress(queue.Empty):
                self._tasks.get(timeout=min(left, 0.5))()

    def must_end(self) -> bool:
        return bool(self.failures) or self.interrupt is not None

    def raise_if_failed_or_stopped(self) -> None:
        if self._lost_commit:
            raise JobFailed("its last commit could not be written; see the message above", None)
        if self.interrupt is not None:
            raise Interrupted(self.interrupt, self._stopped_by_ranks)
        if cause := self.failures.root_cause():
            raise JobFailed(cause.text, cause.rank)

    def set_up_host(
        self,
        name: str,
        proxy_folder: str | None = None,
        listen: bool = False,
        share: Sequence[int] = (),
    ) -> Future[host_setup.Host]:
        """Starts the host's agent, which inherits the descriptors `share`.

        With `listen` it opens a port, on which other hosts try its addresses.
        """

        def set_up() -> host_setup.Host:
            plan, local = self._plan, is_local(name)  # which may wait for a name server
            secret = self.coordinator.endpoint().secret if listen else None
            with self._lock:
                if self._ending:
                    raise LaunchError("the job has ended")
                agent = AgentConnection(name, plan, self._receive, local=local, share=share)
                self._agents[name] = agent
            request = variables.for_host(plan, local, proxy_folder, secret)
            return host_setup.set_up(agent, request, plan, self.coordinator)

        return in_background("hvdp-host", set_up)

    def release_host(self, name: str, patience: float) -> None:
        """Its workers count as ended, and nothing more is heard of them but their output."""
        for number in self.workers_on(name):
            self.ended.add(number)
            del self._host_of[number]
        if agent := self._agents.pop(name, None):
            threading.Thread(target=agent.close, args=(patience,), name="hvdp-release").start()

    def workers_on(self, name: str) -> set[int]:
        return {number for number, host in self._host_of.items() if host == name}

    def start(self, host: host_setup.Host, start: messages.Start) -> None:
        if start.rank not in self._outputs:
            self._outputs[start.rank] = output.open_outputs(start.rank, self._plan)
        self._host_of[start.rank] = host.agent.host
        host.agent.post(start)

    def explain_exit(self, name: str, event: messages.Exited) -> Failure:
        last_words = self._outputs[event.rank]["stderr"].last_line
        return exit_failure(name, event, last_words, self.coordinator.is_victim(event.rank))

    def _receive(self, agent: AgentConnection, event: Message) -> None:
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
        self._tasks.put(functools.partial(self._handle, agent, event))

    def _handle(self, agent: AgentConnection, event: Message) -> None:
        if self._agents.get(agent.host) is not agent:
            return
        if isinstance(event, messages.Started):
            self.started.add(event.rank)
            if self._plan.verbose:
                what = "worker" if self._plan.elastic else "rank"
                output.say(f"{what} {event.rank} is process {event.pid} on {agent.host}")
        elif isinstance(event, messages.Exited):
            self.ended.add(event.rank)
        if not self._ending:
            self._on_event(agent.host, event)
        if isinstance(event, messages.HostFailed) and event.lost:
            self.ended.update(self.workers_on(agent.host))

    def _end(self, wind_down: Callable[[], None]) -> None:
        with self._lock:
            self._ending = True
        self._console.close()
        self.ended_cleanly = not self.must_end() and len(self.ended) == self._plan.size
        if self.interrupt is None:
            self._signal_all("SIGTERM")
            self._kill_at = time.monotonic() + KILL_SECONDS
        self._await_ranks(wind_down)
        self._signal_all("SIGKILL")
        self.wait(lambda: self.ended >= self.started, KILL_SECONDS)
        for agent in self._agents.values():
            agent.post(messages.Quit(sweep=not self.ended_cleanly))
        deadline = time.monotonic() + (2 * KILL_SECONDS if self.started else 1.0)
        for name, agent in self._agents.items():
            agent.close(max(deadline - time.monotonic(), 0) if self.workers_on(name) else 0)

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
        for agent in list(self._agents.values()) if self.started - self.ended else ():
            agent.post(messages.Signal(name))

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
        for host, agent in list(self._agents.items()):
            agent.post(messages.StopRanks(name, self.coordinator.pids_of(self.workers_on(host))))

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
