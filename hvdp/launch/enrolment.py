"""Making one more host ready for an elastic job, on a thread, while the others train."""

import os
import queue
import threading
from collections.abc import Callable
from dataclasses import replace

from hvdp.control import network, wire
from hvdp.control.lobby import Lobby
from hvdp.launch import variables
from hvdp.launch.connection import AgentConnection
from hvdp.launch.errors import LaunchError
from hvdp.launch.hosts import is_local
from hvdp.launch.plan import LaunchPlan
from hvdp.launch.routes import ADVICE, Route, launcher_addresses

Deliver = Callable[[AgentConnection, wire.Message, bytes], None]


class Enrolment:
    """Calls `done` once, with `failure` set or the host ready. Later messages go to `deliver`."""

    def __init__(
        self,
        host: str,
        plan: LaunchPlan,
        lobby: Lobby,
        deliver: Deliver,
        done: Callable[["Enrolment"], None],
    ) -> None:
        self.host = host
        self.failure: str | None = None
        self.agent: AgentConnection | None = None
        self.machine: wire.Message = {}
        # Without an address, a rank takes the one at which the coordinator sees its host.
        self.route = Route(lobby.endpoint(), address="")
        self._plan, self._lobby, self._deliver, self._done = plan, lobby, deliver, done
        self._replies: queue.SimpleQueue[wire.Message] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._ready = self._closed = False
        network.start_thread(self._run)

    def close(self, timeout: float) -> None:
        """The agent ends its ranks, and nothing more is heard of it but their output."""
        with self._lock:
            self._closed = True
        if self.agent:
            self.agent.close(timeout)

    def _run(self) -> None:
        try:
            self._connect()
        except LaunchError as error:
            self.failure = str(error)
            self.close(1.0)
        with self._lock:
            self._ready = True
            self._done(self)
            while self.agent and not self._closed and not self._replies.empty():
                self._deliver(self.agent, self._replies.get(), b"")

    def _heard(self, agent: AgentConnection, message: wire.Message, body: bytes) -> None:
        with self._lock:
            if not self._ready:
                self._replies.put(message)
                return
        if not self._closed or message["op"] == "output":
            self._deliver(agent, message, body)

    def _reply(self) -> wire.Message:
        seconds = self._plan.start_timeout
        try:
            message = self._replies.get(timeout=seconds + 2)
        except queue.Empty:
            message = {"op": "lost", "text": f"no answer in {seconds:g} s; see --start-timeout"}
        if message["op"] != "reply":
            raise LaunchError(f"host {self.host}: {message['text']}")
        return message

    def _connect(self) -> None:
        plan, local = self._plan, is_local(self.host)
        with self._lock:
            if self._closed:
                raise LaunchError("the job has ended")
            agent = self.agent = AgentConnection(self.host, plan, self._heard, local=local)
        self._reply()
        settings = variables.for_host(plan, local=local, by_mpi=False)
        agent.send("setup", cwd=os.getcwd(), command=plan.command, desk=None, **settings)
        self.machine = self._reply()
        if not local:
            self._reach_launcher(agent)
        if plan.interfaces:
            secret = self.route.coordinator.secret.hex()
            agent.send("listen", secret=secret, interfaces=plan.interfaces)
            address, (interface, subnet) = next(iter(self._reply()["addresses"].items()))
            agent.send("unlisten")
            self.route = replace(self.route, address=address, interface=interface, network=subnet)

    def _reach_launcher(self, agent: AgentConnection) -> None:
        endpoint = self._lobby.endpoint(launcher_addresses(self._plan.interfaces))
        endpoint = replace(endpoint, port=self._lobby.outside_port())
        timeout = self._plan.start_timeout / 3
        agent.send("probe", endpoint=endpoint.to_message(), timeout=timeout, hold=True)
        reply = self._reply()
        if "failure" in reply:
            raise LaunchError(
                f"host {self.host} cannot reach the launcher: {reply['failure']}. {ADVICE}"
            )
        self.route = Route(replace(endpoint, addresses=(reply["address"],)), "", local=False)
