"""Whether the kernel has killed a process for want of memory."""

import contextlib
import re
from pathlib import Path

OUT_OF_MEMORY = (
    "it looks like the out-of-memory killer. Use a smaller batch, fewer ranks or data-loading "
    "workers per host, or more memory"
)


class OomKills:
    """Counts in this process's control group if it can, and else on the whole host."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._explained = self._count()

    def explain_a_death(self) -> bool:
        """Whether there was a kill that no earlier call has accounted for."""
        if self._count() <= self._explained:
            return False
        self._explained += 1
        return True

    def _count(self) -> int:
        for path in self._counters():
            with contextlib.suppress(OSError):
                if found := re.search(r"^oom_kill (\d+)$", path.read_text(), re.MULTILINE):
                    return int(found[1])
        return 0

    def _counters(self) -> list[Path]:
        paths, groups = [], self._root / "sys/fs/cgroup"
        with contextlib.suppress(OSError):
            for line in (self._root / "proc/self/cgroup").read_text().splitlines():
                _, controllers, group = line.split(":", 2)
                if not controllers:
                    paths.append(groups / group.lstrip("/") / "memory.events")
                elif controllers == "memory":
                    paths.append(groups / "memory" / group.lstrip("/") / "memory.oom_control")
        return [*paths, self._root / "proc/vmstat"]
