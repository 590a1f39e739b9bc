"""The ranks' side of `run()`: fetch the function, call it, hand back what came of it."""

import contextlib
import io
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

from hvdp.control.client import CoordinatorClient
from hvdp.control.environment import read_endpoint
from hvdp.control.messages import Get, Put
from hvdp.control.rank.elastic_client import WORKER

CALL_KEY = "run/call"


def outcome_key(kind: str, rank: int) -> str:
    """kind: "result", "exception" or "traceback"."""
    return f"run/{kind}/{rank}"


class _Pickler(cloudpickle.Pickler):
    """cloudpickle drops a function's file name, without which a traceback shows no source."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            return _named_code, (*self.dispatch_table[CodeType](obj), obj.co_filename)
        return super().reducer_override(obj)


def _named_code(make: Callable[..., CodeType], parts: tuple[Any, ...], filename: str) -> CodeType:
    return make(*parts).replace(co_filename=filename)


def pack_call(call: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(call)
    return file.getvalue()


def main() -> None:
    rank = int(os.environ.get(WORKER) or os.environ["HOROVOD_RANK"])
    client = CoordinatorClient(read_endpoint())  # both ends have proved the secret from here on

    def put(kind: str, value: bytes) -> None:
        client.call(Put(outcome_key(kind, rank), value))

    paths, payload = pickle.loads(client.call(Get(CALL_KEY)))
    sys.path[:] = dict.fromkeys([*paths, *sys.path])
    try:
        function, args, kwargs = pickle.loads(payload)
        put("result", cloudpickle.dumps(function(*args, **kwargs)))
    except Exception as error:
        put("traceback", traceback.format_exc().encode(errors="replace"))
        with contextlib.suppress(Exception):  # not every exception can be pickled
            put("exception", cloudpickle.dumps(error))
        raise
