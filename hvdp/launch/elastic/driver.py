"""Running an elastic job: when workers start and retire, when they regroup, and when it is over."""

import collections
import math
import signal
import time
from dataclasses import dataclass, field

from hvdp.control.coordinator.server import Peer, RankEvent
from hvdp.control.environment import MAIN_GUARD_ADVICE, place_ranks
from hvdp.control.messages import GroupOutdated, NextGroup, Progress, Ready
from hvdp.control.net import network
from hvdp.control.net.codec import Message
from hvdp.control.rank.elastic_client import NO_STATE
from hvdp.control.timeouts import WARNING_SECONDS, Timeouts
from hvdp.launch import messages, output
from hvdp.launch.driver import Driver
from hvdp.launch.elastic.slot_table import SlotTable, Worker
from hvdp.launch.errors import LaunchError
from hvdp.launch.messages import KILL_SECONDS
from hvdp.launch.plan import ElasticPlan, LaunchPlan
from hvdp.launch.root_cause import Blame, Failures
from hvdp.launch.workers import variables
from hvdp.launch.workers.host import Host
from hvdp.launch.workers.pool import WorkerPool

# A newcomer waits this long for others that are starting, so that one reset admits them all.
_ADMISSION_SECONDS = 10.0
# How often a worker or a host is probed within the silence limit, while others wait.
_PROBES = 4
_TAKEN = f"another process is this worker already. {MAIN_GUARD_ADVICE}"
_NO_STORE = (
    "An elastic job has no MASTER_ADDR, since torch.distributed does not survive a change of "
    "ranks. Use hvd.DistributedOptimizer under @hvd.elastic.run, or start the job without "
    "--min-np and --host-discovery-script"
)


def driver_for(plan: LaunchPlan) -> "Driver | ElasticDriver":
    return ElasticDriver(plan, plan.elastic) if plan.elastic else Driver(plan)


@dataclass
class _Regrouping:
    """What has happened since the latest group was formed."""

    losses: Failures = field(default_factory=Failures)
    is_announced: bool = False  # the group has been told to regroup at its next commit
    waiting_since: float | None = None
    printed: set[str] = field(default_factory=set)


class ElasticDriver:
    """The thread that calls `run` owns all state. Other threads post their events to it.

    Handlers mostly record what happened. `_review` runs after each, and does whatever is due.
    """

    def __init__(self, plan: LaunchPlan, elastic: ElasticPlan) -> None:
        self._plan, self._elastic = plan, elastic
        self._silence = Timeouts.from_environment().silence
        self.pool = WorkerPool(plan, self._on_event, self._on_report, self._on_request)
        self._table = SlotTable(elastic.max_size, elastic.cooldown)
        self._table.offered, self._has_discovered = elastic.hosts, elastic.script is None
        self._has_begun = self._has_state = self._has_last_writer = False
        self._group: list[Worker] = []  # the latest in rank order, with those that failed since
        self._group_number = 0
        self._regrouping = _Regrouping()
        self._closing: str | None = None  # why no more groups will be formed
        self._ready: dict[Worker, float] = {}  # since when each has waited for the next group
        self._finishing: set[Worker] = set()
        self._giving_up: set[Worker] = set()
        self._next_probe = 0.0
        self._unanswered: collections.Counter[Host] = collections.Counter()

    def run(self) -> list[int]:
        """Returns the numbers of the workers whose results count, or raises LaunchError."""
        pool, script = self.pool, self._elastic.script
        with pool.running(self._wind_down):
            if script:
                pool.cleanup.enter_context(
                    script.polling(lambda new: pool.post(self._on_found, new))
                )
            pool.wait(lambda: pool.must_end() or self._has_discovered)
            pool.wait(lambda: pool.must_end() or self._review() or pool.must_end())
        return [worker.number for worker in self._group[: self._elastic.min_size]]

    # Events

    def _on_found(self, found: dict[str, int] | str) -> None:
        if not isinstance(found, str):
            self._has_discovered = True
            self._table.offered = found
        elif self._has_discovered:
            output.say(f"{found}; the hosts stay as they are until it works again")
        else:
            raise LaunchError(found)

    def _on_event(self, host: Host, event: Message) -> None:
        match event:
            case messages.HostFailed(text, unreached):
                self._lose_host(host, text, unreached)
            case messages.HostLost(reason):
                self._lose_host(host, f"host {host.name}: {reason}")
            case messages.Exited(number) if number in self._table.workers:
                self._on_exit(self._table.workers[number], event)
            case messages.Stopped(numbers):
                del self._unanswered[host]
                for worker in (each for each in self._table.present if each.host == host.name):
                    seen = worker.times_seen_stopped + 1 if worker.number in numbers else 0
                    worker.times_seen_stopped = seen
                    if seen >= _PROBES:
                        self._retire(worker, f"{self._name(worker)} is frozen: it is stopped", 0)

    def _on_exit(self, worker: Worker, event: messages.Exited) -> None:
        text = worker.cause or self.pool.explain_exit(self._name(worker), event).text
        if "MASTER_ADDR" in text:
            text += f". {_NO_STORE}"
        if worker.dismissed and worker.preempted:
            text = f"worker {worker.number} on {worker.host} has left after SIGTERM"
        self._forget(worker, text)
        if worker.dismissed and not worker.preempted:
            return
        counts = (worker in self._group or not self._group) and not worker.dismissed
        if counts and not event.code:
            self._closing = self._closing or text
            return
        if counts:
            self._regrouping.losses.add(Blame.OWN_FAULT, text, worker.number)
        _say_banned(text, "its slot", self._table.ban((worker.host, worker.slot), time.monotonic()))

    def _on_report(self, event: RankEvent) -> None:
        if event.kind == "bug":
            self._fail(event.text)
        if (worker := self._table.workers.get(event.rank)) is None:
            return
        match event.kind:
            case "stuck":
                self.pool.failures.add(Blame.KILLED, event.text)
            case "cut" if not self.pool.hosts[worker.host].local:
                self._lose_host(self.pool.hosts[worker.host], event.text)
            case "cut" | "frozen":
                self._retire(worker, event.text, 0)
            case "died" | "unreachable":
                self._retire(worker, None)  # its agent will say how
            case "raised" | "raised-after-peer":
                self._retire(worker, f"{self._name(worker)} {event.detail}")

    def _on_request(self, peer: Peer, request: Ready | Progress) -> None:
        worker = self._table.workers.get(request.worker)
        if isinstance(request, Progress) and request.stage == "pre-empted":
            # This may come while another request is open, and must not take its place.
            if worker:
                worker.preempted = True
            peer.send(request.reply(True))
            return
        if worker and worker.peer and worker.peer is not peer and worker.peer.is_open:
            peer.send(request.refuse(_TAKEN))
            return
        if worker is None or worker.gone:
            peer.send(request.refuse("the launcher has given up on this worker."))
            return
        worker.peer, worker.request = peer, request
        self._giving_up.discard(worker)
        if isinstance(request, Ready):
            worker.commit = request.commit
            self._ready[worker] = time.monotonic()
        elif request.stage == "finished":
            self._finishing.add(worker)
        else:
            self._has_state |= request.stage == "synced"
            if request.stage == "giving up":
                self._giving_up.add(worker)
            peer.send(request.reply(True))

    # Hosts and workers

    def _name(self, worker: Worker) -> str:
        rank = f" (rank {self._group.index(worker)})" if worker in self._group else ""
        return f"worker {worker.number}{rank} on {worker.host}"

    def _fill_vacancies(self) -> None:
        table, hosts = self._table, self.pool.hosts
        slots = table.vacancies(time.monotonic())
        for name, _ in slots:
            if name not in hosts:
                network.allow_connections(4 * len(table.workers) + 4 * len(slots))
                self.pool.add_host(name)
        slots = [slot for slot in slots if hosts[slot[0]].is_ready]
        # The first workers start together, so that their numbers are their ranks.
        if not slots or (self._awaits_hosts() and not self._has_begun):
            return
        self._has_begun = True
        here = [name for name, host in hosts.items() if host.local]
        # These places are guesses, for scripts that read the environment before init().
        places = place_ranks([w.host for w in table.present] + [name for name, _ in slots])
        for (name, slot), place in zip(slots, places[-len(slots) :], strict=True):
            sharing = sum(table.offered.get(each, 0) for each in (here if name in here else [name]))
            sharing = min(sharing, self._elastic.max_size)
            number, host = table.add((name, slot)).number, hosts[name]
            self.pool.start(host, variables.for_rank(self._plan, number, place, host, sharing, {}))

    def _awaits_hosts(self) -> bool:
        return not all(host.is_ready for host in self.pool.hosts.values())

    def _lose_host(self, host: Host, text: str, unreached: bool = False) -> None:
        self.pool.release_host(host, KILL_SECONDS if host.local else 0)
        workers = [worker for worker in self._table.workers.values() if worker.host == host.name]
        for worker in workers:
            self._forget(worker, text)
        if not self._group or any(worker in self._group for worker in workers):
            self._regrouping.losses.add(Blame.KILLED, text)
        slots, now = range(self._table.offered.get(host.name, 0)), time.monotonic()
        bans = [self._table.ban((host.name, slot), now, unreached) for slot in slots]
        _say_banned(text, "the host", min(bans, default=math.inf))

    def _forget(self, worker: Worker, text: str) -> None:
        self._table.workers.pop(worker.number).gone = True
        self.pool.coordinator.rank_ended(worker.number, text)

    def _retire(self, worker: Worker, cause: str | None, grace: float = 2 * KILL_SECONDS) -> None:
        """Nobody waits for it any more, and it is killed unless it ends in time."""
        if not worker.gone:
            worker.gone, worker.kill_at = True, time.monotonic() + grace
        if cause:
            worker.cause = worker.cause or cause
            self.pool.coordinator.rank_ended(worker.number, cause)

    def _dismiss(self, worker: Worker, writes_last_commit: bool = False) -> None:
        # One that has the state may have a commit to write.
        grace = self._plan.grace if worker.commit != NO_STATE else 0
        self._retire(worker, None, max(grace, 2 * KILL_SECONDS))
        worker.dismissed = True
        if self._ready.pop(worker, None) is None:
            self._signal(worker, "SIGTERM")
        else:
            worker.answer(NextGroup(0, [], None, writes_last_commit))

    def _signal(self, worker: Worker, name: str) -> None:
        self.pool.hosts[worker.host].post(messages.Signal(name, worker.number))

    def _probe_hosts(self, held_up: bool) -> None:
        """Finds frozen workers between two groups, where no monitor watches them."""
        if held_up and time.monotonic() < self._next_probe:
            return
        self._next_probe = time.monotonic() + self._silence / _PROBES
        if not held_up:
            for worker in self._table.present:
                worker.times_seen_stopped = 0
            self._unanswered.clear()
            return
        for host in [host for host in self.pool.hosts.values() if host.is_ready]:
            self._unanswered[host] += 1
            if self._unanswered[host] > _PROBES and not host.local:
                self._lose_host(host, f"host {host.name} has not answered for {self._silence:g} s")
            else:
                host.post(messages.Stopped([]))

    # Groups

    def _review(self) -> bool:
        """Returns whether the job is over."""
        table, group = self._table, self._group
        self._ready = {worker: since for worker, since in self._ready.items() if not worker.gone}
        for worker in table.workers.values():
            if worker.kill_at <= time.monotonic():
                worker.kill_at = math.inf
                self._signal(worker, "SIGKILL")
        self._answer_finishing()
        if self._giving_up:
            self._await_fatal_error()
            return False
        if self._closing:
            return self._close()
        for worker in table.present:
            if worker.seniority is None and table.is_leaving(worker):
                self._dismiss(worker)
        if self._has_begun or self._usable() >= self._elastic.start_size:
            self._fill_vacancies()
        for name in self.pool.hosts.keys() - {worker.host for worker in table.workers.values()}:
            if not table.offered.get(name):
                self.pool.release_host(self.pool.hosts[name], KILL_SECONDS)
        survivors = [worker for worker in group if not worker.gone]
        held_up = not group or any(worker.gone or worker in self._ready for worker in group)
        self._probe_hosts(held_up or bool(self.pool.coordinator.forming))
        if held_up:
            self._regrouping.waiting_since = self._regrouping.waiting_since or time.monotonic()
            self._regroup(survivors if group else table.present)
        elif not self._regrouping.is_announced and self._wants_change(survivors):
            self._regrouping.is_announced = True
            for worker in table.workers.values():
                if worker.peer:
                    worker.peer.send(GroupOutdated(self._group_number))
        return False

    def _wind_down(self) -> None:
        """No group is formed any more, so those that ask for one are dismissed.

        The first in rank order that has the state writes the last commit. The others are kept
        until it has been told to, since it may turn out to have died.
        """
        for number in self.pool.ended & self._table.workers.keys():
            self._forget(self._table.workers[number], "the job is ending")
        self._answer_finishing()
        waiting = [worker for worker in self._ready if not worker.gone]
        stateless = [worker for worker in waiting if worker.commit == NO_STATE]
        first = next((w for w in self._group if not w.gone and w not in stateless), None)
        if first in waiting and not self._has_last_writer:
            self._has_last_writer = True
            self._dismiss(first, writes_last_commit=True)
        for worker in waiting if self._has_last_writer else stateless:
            if not worker.gone:
                self._dismiss(worker)

    def _fail(self, text: str) -> None:
        """The job ends for the reason `text`, which an earlier failure may have led to."""
        if cause := self._regrouping.losses.root_cause():
            text = f"{text}. Before that, {cause.text}" if text else cause.text
        if text:
            self.pool.failures.add(Blame.OWN_FAULT, text, cause.rank if cause else None)

    def _fail_once_explained(self, text: str) -> None:
        """A worker's connection closes before its exit is reported, and the exit tells why."""
        if all(worker.dismissed for worker in self._table.workers.values() if worker.gone):
            self._fail(text)

    def _usable(self) -> int:
        return len(self._table.usable_slots(time.monotonic()))

    def _is_needed(self, worker: Worker) -> bool:
        """Whether the job depends on it, as it does not on a newcomer to a running job."""
        return worker.seniority is not None or not self._group

    def _answer_finishing(self) -> None:
        granted = all(worker in self._finishing and not worker.gone for worker in self._group)
        if granted or any(worker.gone or worker in self._ready for worker in self._group):
            while self._finishing:
                self._finishing.pop().answer(granted)

    def _await_fatal_error(self) -> None:
        """A worker that gives up is about to raise, and its exit gives the job's cause."""
        if ended := [worker for worker in self._giving_up if worker.number in self.pool.ended]:
            self._giving_up.remove(ended[0])
            self._fail("")

    def _close(self) -> bool:
        for worker in self._table.present:
            if not self._is_needed(worker):
                self._dismiss(worker)
        if self._ready:
            self._fail(
                f"{self._closing}, so the other ranks cannot form a new group. Every rank must "
                "call init(), and none may exit before the training function has returned"
            )
        elif not self._table.workers:
            self._fail("")
        return not self._table.workers

    def _wants_change(self, survivors: list[Worker]) -> bool:
        if any(map(self._table.is_leaving, survivors)):
            return True
        since = min(self._ready.values(), default=None)
        starting = len(self._table.present) > len(survivors) + len(self._ready)
        return since is not None and (not starting or time.monotonic() - since > _ADMISSION_SECONDS)

    def _regroup(self, awaited: list[Worker]) -> None:
        table, limit = self._table, self._elastic.reset_limit
        holders = [worker for worker in awaited if worker.commit != NO_STATE] or awaited
        if late := [worker for worker in awaited if worker not in self._ready]:
            self._wait_for_workers(late)
        elif not awaited and self._has_begun:
            self._fail_once_explained("no worker is left")
        elif not awaited and any(table.offered.values()) and not self._usable():
            self._fail_once_explained("no host can be used")
        elif self._has_state and all(worker.commit == NO_STATE for worker in awaited):
            self._fail("no worker that has the state is left")
        elif holders and all(worker.preempted for worker in holders):
            self.pool.stop(signal.SIGTERM, by_ranks=True)
        else:
            chosen = table.choose(list(self._ready))
            for worker in awaited:
                if worker not in chosen and table.is_leaving(worker):
                    why = "it had SIGTERM" if worker.preempted else "its slot is no longer offered"
                    output.say(f"{self._name(worker)} leaves, since {why}")
                    self._dismiss(worker)
            staying = sum(not table.is_leaving(worker) for worker in self._ready)
            if staying < self._elastic.min_size:
                self._wait_for_slots(staying)
            elif limit is not None and self._group_number > limit:
                text = f"the ranks have to regroup again, but --reset-limit is {limit}"
                self._fail_once_explained(text)
            else:
                self._form(chosen)

    def _say_once(self, text: str) -> None:
        if text not in self._regrouping.printed:
            self._regrouping.printed.add(text)
            output.say(text)

    def _wait_for_workers(self, late: list[Worker]) -> None:
        """Those that have not come to `init()` may be busy, and hear of it at their next call."""
        now = time.monotonic()
        waited = now - min((t for w, t in self._ready.items() if self._is_needed(w)), default=now)
        for worker in late:
            if waited > self._elastic.timeout:
                text = f"{self._name(worker)} kept the others waiting for over --elastic-timeout"
                self._retire(worker, text, 0)
                self._regrouping.waiting_since = None
            elif waited > WARNING_SECONDS:
                self._say_once(f"the other workers are waiting for {self._name(worker)}")

    def _wait_for_slots(self, have: int) -> None:
        elastic, now = self._elastic, time.monotonic()
        if self._has_begun:
            short = f"{have} of the {elastic.min_size} workers that --min-np asks for are left"
        else:
            short = f"{self._usable()} of the {elastic.start_size} slots to start with are there"
        if now - (self._regrouping.waiting_since or now) > elastic.timeout:
            self._fail(f"only {short}, after {elastic.timeout:g} s (--elastic-timeout)")
        elif self._awaits_hosts() or len(self._table.workers) > len(self._ready):
            return  # more are on their way
        elif elastic.cooldown or elastic.script:
            self._say_once(f"only {short}; waiting up to {elastic.timeout:g} s for more")
        elif any(worker.preempted for worker in self._group):
            output.say(f"only {short}")
            self.pool.stop(signal.SIGTERM, by_ranks=True)
        else:
            self._fail(f"only {short}")

    def _form(self, group: list[Worker]) -> None:
        if self._group:
            commit = f", from commit {group[0].commit}" if group[0].commit != NO_STATE else ""
            output.say(f"going on with {len(group)} rank{'s' * (len(group) > 1)}{commit}")
        self._group, self._regrouping = group, _Regrouping()
        self._group_number += 1
        numbers = [worker.number for worker in group]
        for worker, place in zip(group, self._table.admit(group), strict=True):
            del self._ready[worker]
            worker.answer(NextGroup(self._group_number, numbers, place))
        for worker in list(self._ready):  # over --max-np, since a slot came back
            self._dismiss(worker)


def _say_banned(cause: str, what: str, seconds: float) -> None:
    outlook = "is not used again" if seconds == math.inf else f"is tried again in {seconds:.0f} s"
    output.say(f"{cause.rstrip('.')}; {what} {outlook}")
