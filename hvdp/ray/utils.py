"""Two calls that `ray.train.horovod` makes."""

from collections.abc import Iterable, Sequence
from typing import Any


def detect_nics(
    settings: Any, all_host_names: Sequence[str], node_workers: Sequence[Any] | None = None
) -> list[str]:
    """The interfaces that the settings name. Otherwise each rank finds its own, in `init()`."""
    return sorted(getattr(settings, "nics", None) or ())


def nics_to_env_var(nics: Iterable[str]) -> dict[str, str]:
    names = ",".join(nics)
    return {"HOROVOD_GLOO_IFACE": names, "NCCL_SOCKET_IFNAME": f"={names}"} if names else {}
