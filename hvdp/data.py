"""Base classes for data loaders, one of which prefetches on a thread."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

__all__ = ["AsyncDataLoaderMixin", "BaseDataLoader"]

_BATCH, _END, _ERROR = range(3)
_POLL_SECONDS = 0.1


class BaseDataLoader:
    """A subclass supplies `__len__` and `_iterate`, and perhaps `_process_batch`."""

    def __len__(self) -> int:
        raise NotImplementedError

    def _iterate(self) -> Iterable[Any]:
        """The batches of one epoch."""
        raise NotImplementedError

    def _process_batch(self, batch: Any) -> Any:
        return batch

    def __iter__(self) -> Iterator[Any]:
        return map(self._process_batch, self._iterate())


class _Prefetcher:
    """Reads an epoch into a queue, but not before it is asked for: `set_epoch` may come first.

    Its own thread owns the loader's iterator and only puts; the training thread only takes.
    """

    def __init__(self, iterate: Callable[[], Iterable[Any]], size: int) -> None:
        self._queue: queue.Queue[tuple[int, Any]] = queue.Queue(size)
        self.stopped = threading.Event()
        self._wanted, self._is_in_epoch = threading.Semaphore(0), False
        self._thread = threading.Thread(target=self._fill, args=(iterate,), daemon=True)
        self._thread.start()

    def _put(self, kind: int, item: Any = None) -> bool:
        while not self.stopped.is_set():
            with suppress(queue.Full):
                self._queue.put((kind, item), timeout=_POLL_SECONDS)
                return True
        return False

    def _fill(self, iterate: Callable[[], Iterable[Any]]) -> None:
        try:
            while self._wanted.acquire() and not self.stopped.is_set():
                if all(self._put(_BATCH, batch) for batch in iterate()):
                    self._put(_END)
        except BaseException as error:
            self._put(_ERROR, error)

    def epoch(self) -> Iterator[Any]:
        """What is left of the last epoch, or if nothing is, the next one."""
        rest = self._rest()
        for first in rest:
            return chain([first], rest)
        self._is_in_epoch = True
        self._wanted.release()
        return self._rest()

    def _rest(self) -> Iterator[Any]:
        while self._is_in_epoch and not self.stopped.is_set():
            try:
                kind, item = self._queue.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if kind == _END:
                self._is_in_epoch = False
                return
            if kind == _ERROR:
                self.stopped.set()
                raise item
            yield item

    def stop(self) -> None:
        self.stopped.set()
        self._wanted.release()
        self._thread.join()


class AsyncDataLoaderMixin:
    """Put it before a `BaseDataLoader` among the bases to read batches ahead on a thread.

    A loop that stops in mid-epoch finds the rest of that epoch the next time, so no batch that
    was read ahead is lost.
    """

    _iterate: Callable[[], Iterable[Any]]
    _process_batch: Callable[[Any], Any]

    def __init__(
        self,
        async_loader_queue_size: int = 64,
        debug_data_loader: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """A queue size of 0 turns prefetching off."""
        self.async_loader_queue_size = async_loader_queue_size
        self.debug_data_loader = debug_data_loader
        self._prefetcher: _Prefetcher | None = None
        super().__init__(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        if self.async_loader_queue_size <= 0:
            return map(self._process_batch, self._iterate())
        if self._prefetcher is None or self._prefetcher.stopped.is_set():
            self._prefetcher = _Prefetcher(self._iterate, self.async_loader_queue_size)
        return map(self._process_batch, self._prefetcher.epoch())

    def close_async_loader(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.stop()
            self._prefetcher = None
