"""Making a host ready for ranks, and finding by trial which addresses it must use.

These functions wait for agents, so the drivers call them on background threads.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from hvdp.control.coordinator.server import CoordinatorServer
from hvdp.control.net import network
from hvdp.launch.messages import Machine, Reach, SetUp
from hvdp.launch.plan import LaunchPlan
from hvdp.launch.workers.connection import AgentConnection


@dataclass(frozen=True)
class Host:
    agent: AgentConnection
    machine: Machine
    coordinator: network.Endpoint  # as this host reaches it
    address: str  # at which others reach it; if empty, the one that the coordinator sees

    @property
    def interface(self) -> network.Interface | None:
        return self.machine.addresses.get(self.address)


def set_up(
    agent: AgentConnection, request: SetUp, plan: LaunchPlan, coordinator: CoordinatorServer
) -> Host:
    """Raises LaunchError, with the host's name in it."""
    machine, endpoint = agent.call(request), coordinator.endpoint()
    if not agent.local:
        # The named interfaces come first. A login node need not have them, so the rest follow.
        known = network.interface_addresses()
        named = [address for address in known if known[address].name in plan.interfaces]
        addresses = dict.fromkeys([*named, *network.candidate_addresses()])
        endpoint = coordinator.endpoint(addresses, outside=True)
        address = _reach(agent, "the launcher", Reach(endpoint, plan.start_timeout / 3, hold=True))
        endpoint = replace(endpoint, addresses=(address,))
    address = next(iter(machine.addresses), "" if plan.elastic else network.LOOPBACK)
    return Host(agent, machine, endpoint, address)


def ring_of(hosts: Mapping[str, Host]) -> dict[str, Host]:
    """For each host, the one that is to try its addresses. The launcher's machine counts once."""
    remote = [name for name, host in hosts.items() if not host.agent.local]
    ring = [name for name in hosts if name not in remote][:1] + remote
    return {name: hosts[ring[index - 1]] for index, name in enumerate(ring)}


def find_address(host: Host, peer: Host, plan: LaunchPlan) -> str:
    """The address at which `peer` reaches `host`. Those that both have are tried last."""
    addresses = sorted(host.machine.addresses, key=lambda each: each in peer.machine.addresses)
    endpoint = replace(host.coordinator, addresses=tuple(addresses), port=host.machine.port)
    request = Reach(endpoint, plan.start_timeout / 3, hold=False)
    return _reach(peer.agent, f"host {host.agent.host}", request)


def _reach(agent: AgentConnection, target: str, request: Reach) -> str:
    advice = "Open the firewall between them, or choose the network with --network-interface"
    problem = f"host {agent.host} cannot reach {target}"
    return agent.call(request, lambda why: f"{problem}: {why}. {advice}")
