"""Ranks on pretend GPUs, of which one dies or freezes with a collective on its stream."""

import contextlib
import ctypes
import os
import pickle
import signal
import sys
import threading
import time

import torch

import hvdp.torch as hvd
from hvdp.core import devices
from hvdp.transport import nccl_communicator
from tests.gpu import cards, stand_in, streams

GPU, STEPS = "pretend", 6


def hold_back(call):
    """From the next such call to NCCL on, this rank's GPU runs nothing, and soon the rank dies."""
    original = getattr(stand_in.Communicator, call)

    def held(self, *arguments):
        self._run = lambda steps: time.sleep(60)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return original(self, *arguments)

    setattr(stand_in.Communicator, call, held)


def build(where, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(6, 6, dtype=torch.float64).to(where)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if where == GPU:
        hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
    return model, optimizer


def learn(model, optimizer, step, rows=slice(None)):
    torch.manual_seed(step)
    optimizer.zero_grad()
    inputs = torch.randn(12, 6, dtype=torch.float64)[rows].to(model.weight.device)
    (model(inputs) - 1).square().mean().backward()
    optimizer.step()


def mine():
    return slice(hvd.rank(), None, hvd.size())


def alone(steps):
    model, optimizer = build("cpu")
    for step in range(steps):
        learn(model, optimizer, step)
    return model.weight


def elastic(moment, folder=None):
    """The root of a broadcast dies inside a commit, or in the sync after an earlier death."""

    @hvd.elastic.run
    def train(state):
        while state.step < STEPS:
            learn(state.model, state.optimizer, state.step, mine())
            state.step += 1
            if (state.step, hvd.size(), hvd.rank(), moment) == (3, 3, 0, "commit"):
                state.model.weight.cpu()  # the step itself is finished
                hold_back("ncclBroadcast")
            if (state.step, hvd.size(), moment) == (3, 4, "sync"):
                save_through_a_death(state.model, folder)
            state.commit()

    def regrouped():
        if (hvd.size(), hvd.rank(), moment) == (3, 0, "sync"):
            hold_back("ncclBroadcast")

    state = hvd.elastic.TorchState(*build(GPU, shard_optimizer=moment == "commit"), step=0)
    state.register_reset_callbacks([regrouped])
    train(state)
    torch.testing.assert_close(state.model.weight.cpu(), alone(STEPS))
    pickled = pickle.dumps(hvd.elastic.TorchState(torch.nn.Linear(1, 1)).model)
    assert b"hvdp" not in pickled and pickle.loads(pickled).state_dict()
    print(f"as one process on {hvd.size()} ranks")


def save_through_a_death(model, folder):
    """The others save good weights, and then those that the death of rank 3 has left undefined."""

    def save():
        content = model.state_dict() if hvd.rank() == 0 else {"weight": model.weight}
        torch.save(content, f"{folder}/{hvd.rank()}.pt")

    save()
    hvd.save(f"{folder}/all.pt", model=model)
    if hvd.rank() == 3:
        hold_back("ncclAllReduce")
    model.weight.data.copy_(hvd.allreduce(model.weight.detach() + 1))
    with contextlib.suppress(hvd.HorovodInternalError):
        save()
    with contextlib.suppress(hvd.HorovodInternalError):
        hvd.save(f"{folder}/all.pt", model=model)


def checkpoint(folder):
    """Rank 0 is inside `torch.save`, waiting for its GPU, when rank 1 dies."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as if no launcher ended the survivors
    # A pretend GPU runs one stream at a time, so it could not copy beside a stuck collective.
    (model, optimizer), state = build(GPU), hvd.elastic.TorchState(step=1)
    state.commit_to(folder, every=100)
    learn(model, optimizer, 0, mine())
    model.weight.cpu()
    state.commit()
    if hvd.rank() == 1:
        hold_back("ncclAllReduce")
    result = hvd.allreduce(model.weight.detach())
    torch.save({"weight": result}, f"{folder}/checkpoint.{hvd.rank()}")


def frozen():
    """A call that keeps the GIL waits behind a collective that never ends."""
    devices.FROZEN_SECONDS = 2
    ones = torch.ones(1).to(GPU)
    hvd.allreduce(ones).cpu()
    while nccl_communicator._deadlines._times:  # with nothing queued, the deadline goes
        time.sleep(0.01)
    ctypes.PyDLL(None).sleep(3)
    print("idle ranks live", flush=True)
    hvd.barrier()
    with streams.paused():
        hvd.allreduce(ones)
        ctypes.PyDLL(None).sleep(60)


if __name__ == "__main__":
    nccl_communicator.GRACE_SECONDS = 0.5
    cards.pretend(torch=True, one_card=False)
    hvd.init()
    globals()[sys.argv[1]](*sys.argv[2:])
