"""Ranks as Ray actors. Needs hvdp's `ray` extra."""

from hvdp.ray.executor import ElasticRayExecutor, RayExecutor
from hvdp.ray.worker import BaseHorovodWorker

__all__ = ["BaseHorovodWorker", "ElasticRayExecutor", "RayExecutor"]
