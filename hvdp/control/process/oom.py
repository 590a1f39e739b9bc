"""Whether the kernel has killed a process for want of memory."""

import contextlib
import re
from pathlib import Path

from hvdp.control.process import cgroups

OUT_OF_MEMORY = (
    "it looks like the out-of-memory killer. Use a smaller batch, fewer ranks or data-loading "
    "workers per host, or more memory"
)


class OomKills:
    """Counts in this process's control group if it can, and else on the whole host."""

    def __init__(self, root: Path = cgroups.ROOT) -> None:
        self._root = root
        self._explained = self._count()

    def explain_a_death(self) -> bool:
        """Whether there was a kill that no earlier call has accounted for."""
        if self._count() <= self._explained:
            return False
        self._explained += 1
        return True

    def _count(self) -> int:
        for group in cgroups.folders("memory", self._root):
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
