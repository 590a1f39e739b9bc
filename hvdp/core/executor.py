"""Runs the requests that all ranks have agreed on, one by one or fused."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from hvdp.core import devices
from hvdp.core.request import Metadata, Request
from hvdp.errors import MismatchError
from hvdp.transport.base import Transport


@dataclass(slots=True)
class Execution:
    request: Request
    metadata: Metadata
    began: float = 0.0
    ended: float = 0.0
    """0 unless it has run."""
    result: Any = None
    error: BaseException | None = None

    def run(self, transport: Transport) -> None:
        request, self.began = self.request, perf_counter()
        try:
            if request.stream is None:
                self.result = request.run(transport, self.metadata)
            else:
                with devices.launching(request, request.stream) as link:
                    self.result = request.run(link, self.metadata)
        except MismatchError as error:
            self.error = error
        self.ended = perf_counter()


def execute(
    transport: Transport, executions: Iterable[Execution], complete: Callable[[Execution], None]
) -> None:
    fused: dict[Hashable, list[Execution]] = {}
    with np.errstate(all="ignore"):  # an overflow is the user's result, not our warning
        for each in executions:
            if each.request.fusion is not None:
                fused.setdefault(each.request.fusion, []).append(each)
            else:
                each.run(transport)
                complete(each)
        for group in fused.values():
            requests, began = [each.request for each in group], perf_counter()
            results = requests[0].run_fused(transport, requests)
            for each, result in zip(group, results, strict=True):
                each.began, each.ended, each.result = began, perf_counter(), result
                complete(each)
