"""Which address each host uses for the launcher and for its peers, found by trying them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hvdp.control import network, wire
from hvdp.control.coordinator import Coordinator
from hvdp.launch.connection import AgentConnection
from hvdp.launch.errors import LaunchError
from hvdp.launch.plan import LaunchPlan

Collect = Callable[[Sequence[str]], dict[str, wire.Message]]
ADVICE = "Open the firewall between them, or choose the network with --network-interface"


@dataclass(frozen=True)
class Route:
    coordinator: network.Endpoint
    address: str = network.LOOPBACK  # where the other hosts reach this one
    interface: str = ""
    network: str = ""  # that address's subnet
    local: bool = True  # on the launcher's machine


def find_routes(
    plan: LaunchPlan, agents: dict[str, AgentConnection], coordinator: Coordinator, collect: Collect
) -> dict[str, Route]:
    remote = [name for name, agent in agents.items() if not agent.local]
    routes = dict.fromkeys(agents, Route(coordinator.endpoint()))
    if not remote:
        return routes

    def probe(targets: dict[str, tuple[str, network.Endpoint]], hold: bool) -> dict[str, str]:
        timeout = plan.start_timeout / 3
        for name, (_, endpoint) in targets.items():
            agents[name].send("probe", endpoint=endpoint.to_message(), timeout=timeout, hold=hold)
        replies = collect(list(targets))
        for name, reply in replies.items():
            if "failure" in reply:
                raise LaunchError(
                    f"host {name} cannot reach {targets[name][0]}: {reply['failure']}. {ADVICE}"
                )
        return {name: reply["address"] for name, reply in replies.items()}

    launcher = coordinator.endpoint(launcher_addresses(plan.interfaces))
    reached = probe(dict.fromkeys(remote, ("the launcher", launcher)), hold=True)

    for agent in agents.values():
        agent.send("listen", secret=launcher.secret.hex(), interfaces=plan.interfaces)
    offers = collect(list(agents))
    # Each machine tries the next; names of the launcher's own machine count as one.
    ring = [name for name in agents if name not in remote][:1] + remote
    following = dict(zip(ring, ring[1:] + ring[:1], strict=True))
    targets = {}
    for name, peer in following.items():
        addresses = sorted(offers[peer]["addresses"], key=lambda a: a in offers[name]["addresses"])
        endpoint = network.Endpoint(tuple(addresses), offers[peer]["port"], launcher.secret)
        targets[name] = (f"host {peer}", endpoint)
    own = {following[name]: address for name, address in probe(targets, hold=False).items()}

    for name, agent in agents.items():
        agent.send("unlisten")
        address = own.get(name, own[ring[0]])
        interface, subnet = offers[name]["addresses"][address]
        endpoint = coordinator.endpoint([reached.get(name, network.LOOPBACK)])
        routes[name] = Route(endpoint, address, interface, subnet, agent.local)
    return routes


def launcher_addresses(interfaces: list[str]) -> list[str]:
    """The named interfaces first. A login node need not have them, so the rest follow."""
    known = network.interface_addresses()
    named = [address for address in known if known[address].name in interfaces]
    return list(dict.fromkeys(named + network.candidate_addresses()))
