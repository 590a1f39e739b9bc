"""This process's control groups: the cores that they leave it, and their kills for memory."""

import contextlib
import math
import os
import re
from pathlib import Path

ROOT = Path("/")
OUT_OF_MEMORY = (
    "it looks like the out-of-memory killer. Use a smaller batch, fewer ranks or data-loading "
    "workers per host, or more memory"
)


def _folders(controller: str, root: Path) -> list[Path]:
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
    for folder in (each for own in _folders("cpu", root) for each in (own, *own.parents)):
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
    cpus, topology = allowed_cpus(), "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    try:
        cores = len({(root / topology.format(cpu)).read_text() for cpu in cpus})
    except OSError:
        import psutil

        cores = min(len(cpus), psutil.cpu_count(logical=False) or len(cpus))
    return max(int(min(cores, cpu_quota(root))), 1)


class OomKills:
    """Counts in this process's control group if it can, and else on the whole host."""

    def __init__(self, root: Path = ROOT) -> None:
        self._root = root
        self._explained = self._count()

    def explain_a_death(self) -> bool:
        """Whether there was a kill that no earlier call has accounted for."""
        self._explained += (is_new := self._count() > self._explained)
        return is_new

    def _count(self) -> int:
        for group in _folders("memory", self._root):
            # Slurm gives each task a group inside the step's. Higher ones hold other jobs too.
            is_task = re.fullmatch(r"task_\d+", group.name)
            group = group.parent if is_task else group
            # Version 2 counts a kill in all groups above the victim's, and version 1 in none.
            tasks = group.glob("task_*/memory.oom_control") if is_task else ()
            if counts := _read(group / "memory.events", group / "memory.oom_control", *tasks):
                return sum(counts)
        return sum(_read(self._root / "proc/vmstat"))


def _read(*paths: Path) -> list[int]:
    counts: list[int] = []
    for path in paths:
        with contextlib.suppress(OSError):
            counts += map(int, re.findall(r"^oom_kill (\d+)$", path.read_text(), re.MULTILINE))
    return counts
