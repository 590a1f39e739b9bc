"""This process's control groups, and how many cores they and its affinity leave it."""

import contextlib
import math
import os
from pathlib import Path

ROOT = Path("/")


def folders(controller: str, root: Path = ROOT) -> list[Path]:
    """This process's group under cgroups v1 and under v2. A container may have mounted neither."""
    found, mount = [], root / "sys/fs/cgroup"
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                found.append(mount / group.lstrip("/"))
            elif controller in controllers.split(","):
                found.append(mount / controller / group.lstrip("/"))
    return found


def cpu_quota(root: Path = ROOT) -> float:
    """In cores. A pod, a systemd slice or a scheduler may have set it on any group above."""
    quotas = [math.inf]
    for folder in (each for own in folders("cpu", root) for each in (own, *own.parents)):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # such as "max", for no limit
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                quotas += [quota / period] if quota > 0 else []
    return min(quotas)


def allowed_cpus(pid: int = 0) -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(pid)
    return set(range(os.cpu_count() or 1))


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores that this process may use, within its quota."""
    import psutil

    cpus, topology = allowed_cpus(), "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    try:
        cores = len({(root / topology.format(cpu)).read_text() for cpu in cpus})
    except OSError:
        cores = min(len(cpus), psutil.cpu_count(logical=False) or len(cpus))
    return max(int(min(cores, cpu_quota(root))), 1)
