"""Picks the bucket size from measured steps."""

from __future__ import annotations

import statistics
from time import perf_counter

from hvdp.core.settings import Autotune
from hvdp.log import notice

BUCKET_SIZES = (256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20, 256 << 20)


class Autotuner:
    """Runs on one rank, which tells the others its `choice`."""

    def __init__(self, settings: Autotune, start: int, total_bytes: int) -> None:
        self.choice = start
        self._settings = settings
        # Every size from the model's own up gives the same single bucket.
        sizes = [size for size in BUCKET_SIZES if size // 4 < total_bytes] or [BUCKET_SIZES[0]]
        self._to_try = sizes + sizes[::-1]  # up and down, so that a drift favours neither end
        self._warmup = settings.warmup_samples
        self._steps: list[float] = []
        self._tried: list[tuple[int, list[float]]] = []
        self._last: float | None = None
        self._done = False

    def stepped(self, bucket_bytes: int, now: float | None = None) -> None:
        """A step has ended, and the next one will use buckets of `bucket_bytes`."""
        if self._done:
            return
        now = perf_counter() if now is None else now
        if self._last is not None:
            self._steps.append(now - self._last)
        self._last = now if bucket_bytes == self.choice else None
        if len(self._steps) < self._settings.steps_per_sample:
            return
        steps, self._steps, self._last = self._steps, [], None
        if self._warmup > 0:
            self._warmup -= 1
        elif self.choice == self._to_try[0]:
            self._tried.append((self._to_try.pop(0), steps))
        if not self._to_try:
            self._finish()
        elif not self._warmup:
            self.choice = self._to_try[0]

    def _finish(self) -> None:
        pooled: dict[int, list[float]] = {}
        for size, steps in self._tried:
            pooled.setdefault(size, []).extend(steps)
        medians = {size: statistics.median(steps) for size, steps in pooled.items()}
        self.choice, self._done = min(medians, key=medians.__getitem__), True
        tried = ", ".join(f"{size / 2**20:g} MiB: {s * 1e3:.1f} ms" for size, s in medians.items())
        notice(
            f"Autotune chose buckets of {self.choice / 2**20:g} MiB (a step took {tried}). "
            f"To skip tuning next time, set HOROVOD_FUSION_THRESHOLD={self.choice}."
        )
        if self._settings.log_file:
            rows = [(size, statistics.median(steps)) for size, steps in self._tried]
            rows.append((self.choice, medians[self.choice]))
            try:
                with open(self._settings.log_file, "w") as file:
                    file.write("fusion_threshold_bytes,step_seconds\n")
                    file.writelines(f"{size},{seconds:.6f}\n" for size, seconds in rows)
            except OSError as error:
                notice(f"Autotune could not write {self._settings.log_file!r}: {error.strerror}.")
