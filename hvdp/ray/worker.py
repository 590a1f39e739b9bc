"""The actor that is one rank."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray


class BaseHorovodWorker:
    executable: Any = None

    def __init__(self, world_rank: int = 0, world_size: int = 1) -> None:
        place = {"HOROVOD_RANK": world_rank, "HOROVOD_SIZE": world_size}
        self.update_env_vars({"HOROVOD_HOSTNAME": self.node_id(), **place})

    def node_id(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def hostname(self) -> str:
        return socket.gethostname()

    def get_gpu_ids(self) -> list[Any]:
        return list(ray.get_gpu_ids())

    def update_env_vars(self, env_vars: Mapping[str, object]) -> None:
        os.environ.update({name: str(value) for name, value in env_vars.items()})

    def env_vars(self) -> dict[str, str]:
        return dict(os.environ)

    def start_executable(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if executable_cls is not None:
            self.executable = executable_cls(*(executable_args or ()), **(executable_kwargs or {}))

    def execute(self, func: Callable[[Any], Any]) -> Any:
        return func(self.executable)
