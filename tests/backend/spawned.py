"""A script as torch's tutorials have it, with no launcher: it ends in a deadlock under DDP."""

import sys

import torch
import torch.distributed as dist

if torch.__version__ < "2.14":
    import hvdp.torch  # noqa: F401 - later versions find the backend through its entry point


def main(rank, file):
    dist.init_process_group("hvdp", init_method=f"file://{file}", rank=rank, world_size=2)
    import hvdp.torch as hvd

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    other = dist.new_group()
    model(torch.tensor([1.0 + rank])).backward()
    print(f"rank {hvd.rank()} of {hvd.size()} has {model.module.weight.grad.item()}", flush=True)
    loss = model(torch.ones(1))
    if rank == 0:
        loss.backward()  # the extra pass
    dist.barrier(other)  # the barrier


if __name__ == "__main__":
    import torch._dynamo  # DDP loads it, which the children are spared

    torch.multiprocessing.start_processes(main, (sys.argv[1],), 2, start_method="fork")
