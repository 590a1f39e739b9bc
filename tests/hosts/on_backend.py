"""Compares the collectives with Gloo's, in a job on several hosts."""

import os

import psutil
import torch.distributed as dist

import hvdp.torch as hvd
from hvdp.core import runtime
from tests.backend import calls
from tests.backend.test_collectives import compare

hvd.init_process_group()
for name, addresses in psutil.net_if_addrs().items():
    if any(each.address == runtime.engine().job.address for each in addresses):
        os.environ["GLOO_SOCKET_IFNAME"] = name
for ranks in ([0, 1, 2], [1, 2, 0], [0, 2]):
    groups = [dist.new_group(ranks, backend=name, sort_ranks=False) for name in ("hvdp", "gloo")]
    for call in calls.ON_TENSORS if hvd.rank() in ranks else ():
        compare(call, *groups, how="work", shape=(3, 4001))
places = (os.environ[name] for name in ("RANK", "LOCAL_RANK", "GROUP_RANK", "MASTER_ADDR"))
print("found", *places, runtime.communicator().transport.name, flush=True)
dist.barrier()
