"""The meeting point of a job on Ray, in the form that `ray.train.horovod` also uses."""

import weakref
from typing import Any

import ray

from hvdp.control import environment
from hvdp.control.coordinator.server import CoordinatorServer, RankEvent
from hvdp.control.net import network
from hvdp.log import announce
from hvdp.ray.utils import detect_nics


def _warn_of_late_ranks(event: RankEvent) -> None:
    if event.kind == "late":
        announce(event.text)


class Coordinator:
    """Register every rank, give each its own variables, then give all the meeting point's."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self._nodes: dict[int, str] = {}
        self._names: dict[str, str] = {}
        self.server = CoordinatorServer(_warn_of_late_ranks)  # it opens no port yet

    @property
    def hostnames(self) -> list[str]:
        """One per node, even where nodes share a name."""
        return list(self._names.values())

    @property
    def world_size(self) -> int:
        return len(self._nodes)

    def register(self, hostname: str, node_id: str, world_rank: int) -> None:
        self._nodes[world_rank] = node_id
        self._names[node_id] = hostname

    def finalize_registration(self) -> dict[int, dict[str, str]]:
        places = environment.place_ranks([self._nodes[rank] for rank in range(self.world_size)])
        return {place.rank: place.variables() for place in places}

    def establish_rendezvous(self) -> dict[str, str]:
        outside = set(self._names) != {ray.get_runtime_context().get_node_id()}
        addresses = [network.LOOPBACK]
        if outside:
            nics = detect_nics(self.settings, self.hostnames)
            preferred = [] if nics else [ray.util.get_node_ip_address()]
            addresses = list(dict.fromkeys([*preferred, *network.candidate_addresses(nics)]))
        weakref.finalize(self, self.server.close)
        return environment.endpoint_variables(self.server.endpoint(addresses, outside=outside))
