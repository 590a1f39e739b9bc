"""Signs bytes with the job's secret, since unpickling a stranger's bytes would run their code.

MPI, Gloo and NCCL authenticate nobody. Whatever is decoded from them passes through here first.
"""

from __future__ import annotations

import hmac
import io
import pickle
from typing import Any

import cloudpickle

from hvdp.errors import HorovodInternalError

_SIGNATURE_BYTES = 16


class Signer:
    """A signature holds for one `scope`, and for one `sender` where that is given."""

    def __init__(self, secret: bytes, scope: str = "") -> None:
        self._key = hmac.digest(secret, f"signer {scope}".encode(), "sha256")

    def signature(self, data: bytes | memoryview, sender: int = -1) -> bytes:
        """What is to follow `data`."""
        return hmac.new(self._key + b"%d" % sender, data, "sha256").digest()[:_SIGNATURE_BYTES]

    def checked(self, signed: bytes | memoryview, sender: int = -1) -> memoryview:
        """The data without its signature."""
        data, signature = memoryview(signed)[:-_SIGNATURE_BYTES], signed[-_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self.signature(data, sender)):
            raise HorovodInternalError(
                "A message lacks this job's signature, so it was not opened. It was altered on "
                "its way, or came from a process outside the job. Check the network between the "
                "hosts, and who can reach it."
            )
        return data

    def dumps(self, value: object) -> memoryview:
        cloudpickle.dump(value, stream := io.BytesIO())
        with stream.getbuffer() as data:  # a large object is not copied
            signature = self.signature(data)
        stream.write(signature)
        return stream.getbuffer()

    def loads(self, signed: bytes | memoryview) -> Any:
        return pickle.loads(self.checked(signed))
