"""Running an elastic job: when its workers form a new group, and when it is over."""

import time

from hvdp.control import wire
from hvdp.control.elastic_client import NO_STATE
from hvdp.control.limits import WARNING_SECONDS
from hvdp.control.lobby import Question
from hvdp.launch import output, verdict
from hvdp.launch.crew import Crew
from hvdp.launch.discovery import DiscoveryPoller, FixedHosts
from hvdp.launch.plan import LaunchPlan
from hvdp.launch.roster import Worker
from hvdp.launch.supervisor import Supervisor

# A newcomer waits this long for others that are starting, so that one reset admits them all.
_COMPANY_SECONDS = 10.0


def supervisor_for(plan: LaunchPlan) -> Supervisor:
    return ElasticSupervisor(plan) if plan.elastic else Supervisor(plan)


class ElasticSupervisor(Crew):
    """`_review` runs after every event, and twice a second, and does whatever is due."""

    def __init__(self, plan: LaunchPlan) -> None:
        super().__init__(plan)
        self._groups = 0
        self._outdated = False
        self._has_state = False
        self._ready: dict[Worker, tuple[Question, float]] = {}
        self._finishing: dict[Worker, Question] = {}
        self._giving_up: set[Worker] = set()
        self._held_since: float | None = None
        self._said: set[str] = set()

    def result_ranks(self) -> list[int]:
        return [worker.number for worker in self.group[: self._elastic.min_size]]

    def _work(self) -> None:
        discovery = self._elastic.discovery
        self._roster.offered = discovery.find_available_hosts_and_slots()
        poller = DiscoveryPoller(discovery, lambda x: self._events.put({"op": "found", "hosts": x}))
        self._cleanup.callback(poller.close)
        self._wait(lambda: self._troubled() or self._review() or self._troubled())

    def _on_found(self, event: wire.Message) -> None:
        if isinstance(event["hosts"], str):
            output.say(f"{event['hosts']}; the hosts stay as they are until it works again")
        else:
            self._roster.offered = event["hosts"]

    def _on_ask(self, event: wire.Message) -> None:
        question: Question = event["is"]
        worker = self._roster.workers.get(question.worker)
        if worker is None or worker.gone:
            question.answer(error="the launcher has given up on this worker.")
            return
        self._giving_up.discard(worker)
        if question.kind == "ready":
            worker.commit = question.message["commit"]
            self._ready[worker] = (question, time.monotonic())
        elif question.kind == "finish":
            self._finishing[worker] = question
        else:
            self._has_state |= question.kind == "synced"
            if question.kind == "give_up":
                self._giving_up.add(worker)
            question.answer()

    def _fail(self, text: str) -> None:
        """The job ends for the reason `text`, which an earlier failure may have led to."""
        cause = self._losses.cause() if self._losses else None
        if cause:
            text = f"{text}. Before that, {cause.text}" if text else cause.text
        self._verdict.add(verdict.OWN_FAULT, text, cause.rank if cause else None)

    def _review(self) -> bool:
        """Returns whether the job is over."""
        self._ready = {worker: asked for worker, asked in self._ready.items() if not worker.gone}
        self._kill_the_overdue()
        self._answer_finishing()
        if self._giving_up:
            self._await_fatal_error()
            return False
        if self._closing:
            return self._close()
        for worker in self._roster.present:
            if worker.seniority is None and self._roster.is_leaving(worker):
                self._let_go(worker)
        if self._hosts or self._usable() >= self._elastic.start_size:
            self._fill_vacancies()
        self._release_idle_hosts()
        veterans = [worker for worker in self.group if not worker.gone]
        held_up = not self.group or any(w.gone or w in self._ready for w in self.group)
        self._look_for_the_frozen(held_up or self.coordinator.is_forming())
        if held_up:
            self._held_since = self._held_since or time.monotonic()
            self._regroup(veterans if self.group else self._roster.present)
        elif not self._outdated and self._wants_change(veterans):
            self._outdated = True
            self.coordinator.announce_outdated(self._groups)
        return False

    def _usable(self) -> int:
        return len(self._roster.usable_slots(time.monotonic()))

    def _let_go(self, worker: Worker) -> None:
        self._dismiss(worker)
        if worker in self._ready:
            self._ready.pop(worker)[0].answer()
        else:
            self._signal(worker, "SIGTERM")

    def _answer_finishing(self) -> None:
        granted = all(worker in self._finishing and not worker.gone for worker in self.group)
        if granted or any(worker.gone or worker in self._ready for worker in self.group):
            while self._finishing:
                self._finishing.popitem()[1].answer(granted=granted)

    def _await_fatal_error(self) -> None:
        for worker in self._giving_up:
            if worker.number in self._ended:
                self._giving_up.remove(worker)
                if self._losses:
                    self._fail("")
                return

    def _close(self) -> bool:
        for worker in self._roster.present:
            if not self._counts(worker):
                self._let_go(worker)
        if self._ready:
            self._fail(
                f"{self._closing}, so the other ranks cannot form a new group. Every rank must "
                "call init(), and none may exit before the training function has returned"
            )
        elif not self._roster.workers and self._losses:
            self._fail("")
        return not self._roster.workers

    def _wants_change(self, veterans: list[Worker]) -> bool:
        if any(map(self._roster.is_leaving, veterans)):
            return True
        since = min((since for _, since in self._ready.values()), default=None)
        starting = len(self._roster.present) > len(veterans) + len(self._ready)
        return since is not None and (not starting or time.monotonic() - since > _COMPANY_SECONDS)

    def _regroup(self, awaited: list[Worker]) -> None:
        if late := [worker for worker in awaited if worker not in self._ready]:
            self._bear_with(late)
            return
        if not awaited and (self._hosts or self._is_all_banned()):
            self._fail_once_explained("no worker is left" if self._hosts else "no host can be used")
            return
        if self._has_state and all(worker.commit == NO_STATE for worker in awaited):
            self._fail("no worker that has the state is left")
            return
        chosen = self._roster.choose(list(self._ready))
        for worker in awaited:
            if worker not in chosen and self._roster.is_leaving(worker):
                output.say(f"{self._name(worker)} leaves, since its slot is no longer offered")
                self._let_go(worker)
        staying = sum(not self._roster.is_leaving(worker) for worker in self._ready)
        if staying < self._elastic.min_size:
            self._wait_for_slots(staying)
        elif (limit := self._elastic.reset_limit) is not None and self._groups > limit:
            self._fail_once_explained(
                f"the ranks have to regroup again, but --reset-limit is {limit}"
            )
        else:
            self._form(chosen)

    def _fail_once_explained(self, text: str) -> None:
        """A worker's connection closes before its exit is reported, and the exit tells why."""
        workers = self._roster.workers.values()
        if not any(worker.gone and worker.number not in self._dismissed for worker in workers):
            self._fail(text)

    def _is_all_banned(self) -> bool:
        return any(self._roster.offered.values()) and not self._usable()

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            output.say(text)

    def _bear_with(self, late: list[Worker]) -> None:
        """Those that have not come to `init()` may be busy, and hear of it at their next call."""
        since = min((since for w, (_, since) in self._ready.items() if self._counts(w)), default=0)
        waited = time.monotonic() - since if since else 0.0
        for worker in late:
            if waited > self._elastic.timeout:
                text = f"{self._name(worker)} kept the others waiting for over --elastic-timeout"
                self._retire(worker, text, 0)
                self._held_since = None
            elif waited > WARNING_SECONDS:
                self._say_once(f"the other workers are waiting for {self._name(worker)}")

    def _counts(self, worker: Worker) -> bool:
        """Whether the job depends on it, as it does not on a newcomer to a running job."""
        return worker.seniority is not None or not self.group

    def _wait_for_slots(self, have: int) -> None:
        elastic, now = self._elastic, time.monotonic()
        if self._hosts:
            short = f"{have} of the {elastic.min_size} workers that --min-np asks for are left"
        else:
            short = f"{self._usable()} of the {elastic.start_size} slots to start with are there"
        coming = self._enrolling() or len(self._roster.workers) > len(self._ready)
        if now - (self._held_since or now) > elastic.timeout:
            self._fail(f"only {short}, after {elastic.timeout:g} s (--elastic-timeout)")
        elif coming:
            return
        elif isinstance(elastic.discovery, FixedHosts) and not elastic.cooldown:
            self._fail(f"only {short}")
        else:
            self._say_once(f"only {short}; waiting up to {elastic.timeout:g} s for more")

    def _form(self, group: list[Worker]) -> None:
        self._groups += 1
        if self.group:
            commit = group[0].commit
            output.say(
                f"going on with {len(group)} rank{'s' * (len(group) > 1)}"
                f"{f', from commit {commit}' if commit != NO_STATE else ''}"
            )
        self.group, self._losses = group, verdict.Verdict()
        self._outdated, self._held_since, self._said = False, None, set()
        numbers = [worker.number for worker in group]
        for worker, place in zip(group, self._roster.admit(group), strict=True):
            question, _ = self._ready.pop(worker)
            question.answer(workers=numbers, group=self._groups, place=vars(place))
        for worker in list(self._ready):  # over --max-np, since a slot came back
            self._let_go(worker)
