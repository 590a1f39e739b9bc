"""The hosts and processes of an elastic job: starting workers on free slots, and retiring them."""

import collections
import math
import time
from collections.abc import Callable

from hvdp.control import elastic_client, network, wire
from hvdp.control.coordinator import Event
from hvdp.control.environment import Placement, place_ranks
from hvdp.control.limits import Limits
from hvdp.control.lobby import Lobby
from hvdp.launch import output, variables, verdict
from hvdp.launch.enrolment import Enrolment
from hvdp.launch.plan import LaunchPlan
from hvdp.launch.processes import KILL_SECONDS
from hvdp.launch.roster import Roster, Worker
from hvdp.launch.supervisor import Supervisor

_LOOKS = 4
"""How often a worker or a host is looked at within the silence limit, while others wait."""


class Crew(Supervisor):
    """The agents and the coordinator know a worker by its number, which they call its rank."""

    coordinator: Lobby

    def __init__(self, plan: LaunchPlan) -> None:
        super().__init__(plan)
        assert plan.elastic is not None
        self._elastic = plan.elastic
        self._roster = Roster(plan.elastic.max_size, plan.elastic.cooldown)
        self.group: list[Worker] = []
        """The latest group in rank order, with those that have failed since."""
        self._losses = verdict.Verdict()
        """What has gone wrong since that group was formed."""
        self._closing: str | None = None
        """Why no more groups will be formed."""
        self._enrolments: dict[str, Enrolment] = {}
        self._kill_at: dict[int, float] = {}
        self._dismissed: set[int] = set()
        self._causes: dict[int, str] = {}
        self._silence = Limits.from_environment().silence
        self._next_look = 0.0
        self._seen_stopped: collections.Counter[int] = collections.Counter()
        self._unanswered: collections.Counter[str] = collections.Counter()
        self._cleanup.callback(self._close_enrolments)

    def _make_coordinator(self, report: Callable[[Event], None]) -> Lobby:
        return Lobby(report, lambda question: self._events.put({"op": "ask", "is": question}))

    def _close_enrolments(self) -> None:
        for enrolment in self._enrolments.values():
            enrolment.close(KILL_SECONDS if enrolment.host in self._agents else 0)

    def _name(self, worker: Worker) -> str:
        rank = f" (rank {self.group.index(worker)})" if worker in self.group else ""
        return f"worker {worker.number}{rank} on {worker.host}"

    def _enrolling(self) -> bool:
        return bool(self._enrolments.keys() - self._agents.keys())

    def _fill_vacancies(self) -> None:
        slots = self._roster.vacancies(time.monotonic())
        for host in dict.fromkeys(host for host, _ in slots if host not in self._enrolments):
            network.allow_connections(4 * len(self._roster.workers) + 4 * len(slots))
            self._enrolments[host] = Enrolment(
                host, self._plan, self.coordinator, self._deliver, self._enrolled
            )
        # The first workers start together, so that their numbers are their ranks.
        if self._hosts or not self._enrolling():
            slots = [slot for slot in slots if slot[0] in self._agents]
            hosts = [worker.host for worker in self._roster.present] + [host for host, _ in slots]
            places = place_ranks(hosts)[len(hosts) - len(slots) :] if slots else []
            for slot, place in zip(slots, places, strict=True):
                self._start_worker(self._roster.add(slot), place)

    def _start_worker(self, worker: Worker, place: Placement) -> None:
        """`place` is a guess, for scripts that read the environment before `init()`."""
        plan, enrolment = self._plan, self._enrolments[worker.host]
        self._hosts.append(worker.host)
        self._outputs.append(
            output.open_outputs(
                worker.number, self._elastic.start_size, plan.output_directory, plan.timestamps
            )
        )
        neighbours = self._local if worker.host in self._local else {worker.host}
        slots = sum(self._roster.offered.get(host, 0) for host in neighbours)
        threads = max(enrolment.machine["cores"] // min(slots, self._elastic.max_size), 1)
        settings = variables.for_rank(
            plan, place, worker.host, enrolment.route, threads=threads, rdma=False
        )
        settings["env"][elastic_client.WORKER] = str(worker.number)
        if self._elastic.may_spread:
            # NCCL reads it once, and a job that begins on one host would choose the loopback.
            settings["defaults"].setdefault("NCCL_SOCKET_IFNAME", "^docker,lo")
        self._agents[worker.host].send("start", rank=worker.number, stdin=None, **settings)

    def _enrolled(self, enrolment: Enrolment) -> None:
        self._events.put({"op": "enrolled", "enrolment": enrolment})

    def _on_enrolled(self, event: wire.Message) -> None:
        enrolment: Enrolment = event["enrolment"]
        if enrolment.failure or enrolment.agent is None:
            self._lose_host(enrolment.host, str(enrolment.failure))
            return
        self._agents[enrolment.host] = enrolment.agent
        if enrolment.agent.local:
            self._local.add(enrolment.host)

    def _release_idle_hosts(self) -> None:
        busy = {worker.host for worker in self._roster.workers.values()}
        for host in [host for host in self._agents if host not in busy]:
            if not self._roster.offered.get(host):
                self._release(host, KILL_SECONDS)

    def _release(self, host: str, patience: float) -> None:
        self._agents.pop(host, None)
        self._unanswered.pop(host, None)
        network.start_thread(self._enrolments.pop(host).close, patience)

    def _lose_host(self, host: str, text: str) -> None:
        if host not in self._enrolments:
            return
        self._release(host, KILL_SECONDS if host in self._local else 0)
        workers = [worker for worker in self._roster.workers.values() if worker.host == host]
        for worker in workers:
            self._forget(worker, text)
        if self._ending:
            return
        if not self.group or any(worker in self.group for worker in workers):
            self._losses.add(verdict.KILLED, text)
        slots, now = range(self._roster.offered.get(host, 0)), time.monotonic()
        bans = [self._roster.ban((host, slot), now) for slot in slots]
        output.say(f"{text.rstrip('.')}; {_retirement('the host', min(bans, default=math.inf))}")

    def _on_lost(self, event: wire.Message) -> None:
        if event["host"] in self._agents:
            self._lose_host(event["host"], f"host {event['host']}: {event['text']}")

    _on_error = _on_lost

    def _forget(self, worker: Worker, text: str) -> None:
        worker.gone = True
        del self._roster.workers[worker.number]
        self._kill_at.pop(worker.number, None)
        self._ended.add(worker.number)
        self.coordinator.rank_ended(worker.number, text)

    def _retire(self, worker: Worker, cause: str | None, patience: float) -> None:
        """Nobody waits for it any more, and it is killed unless it ends in time."""
        worker.gone = True
        self._kill_at.setdefault(worker.number, time.monotonic() + patience)
        if cause:
            self._causes.setdefault(worker.number, cause)
            self.coordinator.rank_ended(worker.number, cause)

    def _dismiss(self, worker: Worker) -> None:
        """However it ends now is no failure."""
        self._dismissed.add(worker.number)
        self._retire(worker, None, 2 * KILL_SECONDS)

    def _signal(self, worker: Worker, name: str) -> None:
        self._agents[worker.host].send("signal", name=name, rank=worker.number)

    def _kill_the_overdue(self) -> None:
        for number, when in list(self._kill_at.items()):
            if when <= time.monotonic():
                self._kill_at[number] = math.inf
                self._signal(self._roster.workers[number], "SIGKILL")

    def _on_started(self, event: wire.Message) -> None:
        if event["rank"] in self._roster.workers:
            self._started[event["rank"]] = event["pid"]
        if self._plan.verbose:
            output.say(f"worker {event['rank']} is process {event['pid']} on {event['host']}")

    def _on_exit(self, event: wire.Message) -> None:
        worker, code = self._roster.workers.get(event["rank"]), event["code"]
        if worker is None:
            return
        text = self._causes.pop(worker.number, None) or self._describe_exit(worker, event)
        self._forget(worker, text)
        if self._ending or worker.number in self._dismissed:
            return
        counts = worker in self.group or not self.group
        if counts and not code:
            self._closing = self._closing or text
            return
        if counts:
            self._losses.add(verdict.OWN_FAULT, text, worker.number)
        ban = self._roster.ban((worker.host, worker.slot), time.monotonic())
        output.say(f"{text.rstrip('.')}; {_retirement('its slot', ban)}")

    def _on_coordinator(self, message: wire.Message) -> None:
        event: Event = message["event"]
        worker = self._roster.workers.get(event.rank)
        if self._ending or worker is None:
            return
        if event.kind == "late":
            output.say(event.text)
        elif event.kind == "stuck":
            self._verdict.add(verdict.KILLED, event.text)
        elif event.kind == "cut" and worker.host not in self._local:
            self._lose_host(worker.host, event.text)
        elif event.kind in ("cut", "frozen"):
            self._retire(worker, event.text, 0)
        elif event.kind == "died":
            self._retire(worker, None, 2 * KILL_SECONDS)  # its agent will say how
        elif event.kind.startswith("raised"):
            self._retire(worker, self._renamed(worker, event.text), 2 * KILL_SECONDS)

    def _renamed(self, worker: Worker, text: str) -> str:
        return text.replace(f"rank {worker.number} on {worker.host}", self._name(worker), 1)

    def _describe_exit(self, worker: Worker, event: wire.Message) -> str:
        alone, last_words = verdict.Verdict(), self._outputs[worker.number]["stderr"].last_line
        code, starved = event["code"], event["out_of_memory"]
        alone.rank_failed(worker.number, worker.host, code, last_words, starved)
        return self._renamed(worker, alone.cause().text)

    def _look_for_the_frozen(self, held_up: bool) -> None:
        """The coordinator's monitor watches only groups that are at work."""
        if not held_up:
            self._next_look = time.monotonic() + self._silence / _LOOKS
            self._seen_stopped.clear()
            self._unanswered.clear()
        elif time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + self._silence / _LOOKS
            for host, agent in list(self._agents.items()):
                if self._unanswered[host] >= _LOOKS and not agent.local:
                    self._lose_host(host, f"host {host} has not answered for {self._silence:g} s")
                else:
                    self._unanswered[host] += 1
                    agent.send("look")

    def _on_looked(self, event: wire.Message) -> None:
        self._unanswered.pop(event["host"], None)
        for worker in self._roster.present:
            if worker.host == event["host"]:
                stopped = worker.number in event["stopped"]
                looks = self._seen_stopped[worker.number] + 1 if stopped else 0
                self._seen_stopped[worker.number] = looks
                if looks >= _LOOKS:
                    self._retire(worker, f"{self._name(worker)} is frozen: it is stopped", 0)


def _retirement(what: str, seconds: float) -> str:
    if seconds == math.inf:
        return f"{what} is not used again"
    return f"{what} is tried again in {seconds:.0f} s"
