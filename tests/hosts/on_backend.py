"""Compares the collectives with Gloo's, in a job on several hosts."""

import os

import torch
import torch.distributed as dist

import hvdp.torch as hvd
from hvdp.core import runtime
from tests.backend import calls
from tests.backend.test_collectives import compare
from tests.backend.test_like_gloo import point_to_point

dist.init_process_group("gloo")  # as an unedited DDP script does
dist.all_reduce(total := torch.tensor(dist.get_rank()))
assert total == 3
dist.destroy_process_group()

hvd.init_process_group()
point_to_point()
for ranks in ([0, 1, 2], [1, 2, 0], [0, 2]):
    groups = [dist.new_group(ranks, backend=name, sort_ranks=False) for name in ("hvdp", "gloo")]
    for call in calls.ON_TENSORS if hvd.rank() in ranks else ():
        compare(call, *groups, how="work", shape=(3, 4001))
places = (os.environ[name] for name in ("RANK", "LOCAL_RANK", "GROUP_RANK", "MASTER_ADDR"))
print("found", *places, runtime.communicator().transport.name, flush=True)
dist.barrier()
