"""The engine's settings, read from the environment at `init()`."""

from __future__ import annotations

import os
from dataclasses import dataclass

from hvdp.control.process import cgroups
from hvdp.environ import count, number, switch


def has_spare_core(local_size: int) -> bool:
    """Whether the ranks' compute threads leave each of them a core for communication."""
    own, needed = cgroups.allowed_cpus(), count("OMP_NUM_THREADS") + 1
    # A launcher that binds each rank to cores of its own is itself allowed on all of them.
    shared = min(len(own | cgroups.allowed_cpus(os.getppid())), cgroups.cpu_quota())
    return 1 < needed <= len(own) and needed * local_size <= shared


@dataclass(frozen=True)
class Autotune:
    warmup_samples: int = 3
    steps_per_sample: int = 10
    log_file: str = ""

    @classmethod
    def from_environment(cls) -> Autotune | None:
        """None if it is off, or if the size that it would tune was given."""
        if not switch("HOROVOD_AUTOTUNE") or os.environ.get("HOROVOD_FUSION_THRESHOLD"):
            return None
        return cls(
            int(number("HOROVOD_AUTOTUNE_WARMUP_SAMPLES", cls.warmup_samples)),
            max(1, int(number("HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE", cls.steps_per_sample))),
            os.environ.get("HOROVOD_AUTOTUNE_LOG", ""),
        )


@dataclass(frozen=True)
class Settings:
    bucket_bytes: int = 4 << 20
    """How much is fused into one reduction; 0 turns fusion off."""
    local_bucket_bytes: int = 0
    """Unless 0, the size of gradient buckets if all ranks share memory, where a bucket's fixed
    cost counts for more than its early start."""
    gpu_bucket_bytes: int = 0
    """Unless 0, their size on GPUs, whose links a smaller bucket would not fill."""
    cache_capacity: int = 1024
    dynamic_process_sets: bool = False
    timeline: str = ""
    mark_cycles: bool = False
    check_finite: bool = False
    autotune: Autotune | None = None

    @classmethod
    def from_environment(cls) -> Settings:
        # An elastic job may spread to other hosts, and traced functions keep their buckets.
        is_fixed = os.environ.get("HOROVOD_FUSION_THRESHOLD") or switch("HOROVOD_ELASTIC")
        return cls(
            bucket_bytes=int(number("HOROVOD_FUSION_THRESHOLD", cls.bucket_bytes)),
            local_bucket_bytes=0 if is_fixed else 25 << 20,
            gpu_bucket_bytes=0 if os.environ.get("HOROVOD_FUSION_THRESHOLD") else 25 << 20,
            cache_capacity=int(number("HOROVOD_CACHE_CAPACITY", cls.cache_capacity)),
            dynamic_process_sets=switch("HOROVOD_DYNAMIC_PROCESS_SETS"),
            timeline=os.environ.get("HOROVOD_TIMELINE", ""),
            mark_cycles=switch("HOROVOD_TIMELINE_MARK_CYCLES"),
            check_finite=switch("HOROVOD_CHECK_FINITE"),
            autotune=Autotune.from_environment(),
        )

    def ring_bucket_bytes(self, ranks: int) -> int:
        """The smallest bucket whose pieces are still worth a hop each, unless a size was given."""
        is_given = not self.gpu_bucket_bytes
        return self.bucket_bytes if is_given else min(max(ranks, 4) << 18, self.bucket_bytes)

    def shared(self) -> dict[str, int]:
        """The settings that must be equal on all ranks, by the variable that sets them."""
        return {
            "HOROVOD_FUSION_THRESHOLD": self.bucket_bytes,
            "Whether HOROVOD_FUSION_THRESHOLD is set": not self.gpu_bucket_bytes,
            "HOROVOD_CACHE_CAPACITY": self.cache_capacity,
            "Whether HOROVOD_TIMELINE is set": bool(self.timeline),
            "HOROVOD_CHECK_FINITE": self.check_finite,
        }
