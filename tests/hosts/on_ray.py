"""Checks of `horovod.ray` against a real Ray, which this script starts and stops."""

import os

import pytest
import ray
from horovod.ray import RayExecutor

from hvdp.core import calls, runtime
from hvdp.errors import PeerError


class Trainer:
    def __init__(self, factor):
        runtime.init()
        self.factor = factor

    def total(self):
        return sum(calls.allgather_object(self.factor * (runtime.rank() + 1)))


def fail_on_rank_one(trainer):
    if os.environ["HOROVOD_RANK"] == "1":
        raise KeyError("no such sample")
    trainer.total()


def check_executor():
    executor = RayExecutor(RayExecutor.create_settings(), num_workers=2)
    executor.start(Trainer, [10], extra_env_vars={"NOTE": "passed"})
    assert executor.execute(Trainer.total) == [30, 30]
    assert executor.execute_single(lambda trainer: trainer.factor) == 10
    assert executor.run(os.getenv, ["HOROVOD_LOCAL_RANK"]) == ["0", "1"]
    assert ray.get(executor.run_remote(os.getenv, kwargs={"key": "NOTE"})) == ["passed"] * 2
    with pytest.raises(KeyError, match="no such sample"):
        executor.execute(fail_on_rank_one)
    with pytest.raises(PeerError, match="rank 1 raised"):  # rank 0 no longer waits
        executor.execute_single(Trainer.total)
    executor.shutdown()


def check_placement():
    """Needs every CPU, so the executor before it must have released its own."""
    settings = RayExecutor.create_settings()
    executor = RayExecutor(settings, num_hosts=1, num_workers_per_host=2, use_gpu=True)
    executor.start()
    seen = executor.run(os.getenv, ["CUDA_VISIBLE_DEVICES"])
    assert seen[0] == seen[1] and sorted(seen[0].split(",")) == ["0", "1"]
    executor.shutdown()
    with pytest.raises(TimeoutError, match="did not find 2 x"):
        RayExecutor(RayExecutor.create_settings(placement_group_timeout_s=0.1), num_hosts=2).start()
    for wrong in ({}, {"num_workers": 1, "min_workers": 1}, {"num_workers": 1, "max_workers": 2}):
        with pytest.raises(ValueError, match="workers"):
            RayExecutor(settings, **wrong)


if __name__ == "__main__":
    # The GPUs are only numbers in Ray's books.
    ray.init(num_cpus=2, num_gpus=2, include_dashboard=False, object_store_memory=80 << 20)
    try:
        check_executor()
        check_placement()
    finally:
        ray.shutdown()
    print("all checks passed")
