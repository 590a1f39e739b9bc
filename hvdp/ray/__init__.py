"""Ranks as Ray actors. Needs `pip install hvdp[ray]`."""

from hvdp.ray.executor import ElasticRayExecutor, RayExecutor
from hvdp.ray.worker import BaseHorovodWorker

__all__ = ["BaseHorovodWorker", "ElasticRayExecutor", "RayExecutor"]
