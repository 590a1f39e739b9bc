"""A deadline with a message, as Ray's Horovod integration passes around."""

import time


class Timeout:
    def __init__(self, timeout: float, message: str) -> None:
        self._seconds = timeout
        self._message = message
        self._deadline = time.time() + timeout  # wall time, since the object may be pickled

    def remaining(self) -> float:
        return max(self._deadline - time.time(), 0.0)

    def timed_out(self) -> bool:
        return self.remaining() == 0

    def check_time_out_for(self, activity: str) -> None:
        if self.timed_out():
            message = self._message.replace("{activity}", activity)
            raise TimeoutError(f"{message} (the limit was {self._seconds:g} s)")
