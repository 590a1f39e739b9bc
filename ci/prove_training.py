"""The stages of ci/gpu that train a small model on the ranks, and compare it with one process.

In a rehearsal, those that run PyTorch's own C++ code or its compiler have the CPU instead.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import hvdp.torch as hvd
from ci.prove_ranks import IS_REHEARSAL, gpu, result
from hvdp.core import devices
from tests.gpu import all_loops, dying
from tests.gpu.ranks import transport_name
from tests.gpu.test_torch_loops import CASES, SELECTED
from tests.torch.loops import World, mlp, sgd

STEPS, FATAL_STEP = 8, 4
ENDING_SECONDS = 40
"""How long a rank may outlive a peer that has left a collective unfinished."""


def batch(step, model, is_shared=True):
    """This rank's part of 12 rows, or all of them."""
    rows = slice(hvd.rank(), None, hvd.size()) if is_shared else slice(None)
    weight = next(model.parameters())
    return [part[rows].to(weight.device, weight.dtype) for part in World(3).batch(step)]


def learn(model, optimizer, x, y, scaler=None):
    optimizer.zero_grad()
    with torch.autocast(x.device.type, torch.float16, enabled=scaler is not None):
        loss = (model(x) - y).square().mean()
    (scaler.scale(loss) if scaler else loss).backward()
    (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()


def train(model, optimizer, is_shared=True, scaler=None):
    for step in range(STEPS):
        learn(model, optimizer, *batch(step, model, is_shared), scaler)
    return model


def weights(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([param.detach().cpu().double().flatten() for param in whole])


def compare(name, model, make=sgd, tolerance=1e-9, judge=None):
    """The error counts against how far training has moved the weights."""
    judge = judge or train(alone := mlp(), make(alone), is_shared=False)
    error = (weights(model) - weights(judge)).norm() / (weights(judge) - weights(mlp())).norm()
    assert error < tolerance, f"{name}: the weights are off by {error:.2g} of their change"
    result(name)


def compiled(model):
    return torch.compile(model, backend="aot_eager" if IS_REHEARSAL else "inductor")


def loops():
    """A selection of the catalogue of training loops, in one job."""

    def in_this_job(_, function, *arguments):
        return hvd.allgather_object(function(*arguments))

    hvd.init(process_sets="dynamic")
    gpu()
    for name in SELECTED:
        print(name, flush=True)
        function, arguments, options = CASES[name]
        function(in_this_job, hvd.size(), *arguments, **options)
    result(f"{len(SELECTED)} loops of {all_loops.__name__}")


def resume(scratch):
    """Uneven batches from `prepare`, sharding, a new start from a checkpoint, and DiLoCo."""
    data = TensorDataset(*World(5).batch(0))

    def epoch(model, optimizer, loader):
        for x, y in loader:
            learn(model, optimizer, *(part.to(next(model.parameters()).device) for part in (x, y)))

    hvd.init()
    judge = mlp()
    optimizer = sgd(judge)
    for _ in range(2):
        epoch(judge, optimizer, DataLoader(data, 7))
    for option in ("shard_optimizer", "shard_gradients"):
        for seed in range(2):
            model, path = mlp(seed).to(gpu()), f"{scratch}/{option}.pt"
            _, optimizer, loader = hvd.prepare(
                model, sgd(model), DataLoader(data, 7), **{option: True}
            )
            hvd.load(path, model=model, optimizer=optimizer)
            epoch(model, optimizer, loader)
            hvd.save(path, model=model, optimizer=optimizer)
        compare(option, model, judge=judge)
    # With these settings, DiLoCo's mean of the ranks' steps is one step on the mean gradient.
    model = mlp().to(gpu())
    optimizer = hvd.DiLoCo(sgd(model), sync_every=1, outer_lr=1.0, outer_momentum=0.0)
    train(model, optimizer)
    optimizer.synchronize()
    compare("DiLoCo", model, tolerance=1e-4)


def backend():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    where = gpu()
    for asked in ("gloo" if IS_REHEARSAL else None, "hvdp"):
        hvd.init_process_group(asked)
        name = dist.get_backend()
        assert name == (asked or "cpu:gloo,cuda:nccl"), name
        model = DistributedDataParallel(mlp().to(where), bucket_cap_mb=1e-4)
        compare(f"DDP on {name}", train(model, sgd(model)))
        model, mesh = mlp().to(where), init_device_mesh(where.type, (hvd.size(),))
        for part in (*model[::2], model):
            fully_shard(part, mesh=mesh)
        compare("FSDP2", train(model, sgd(model)))
        if asked == "hvdp":
            model = DistributedDataParallel(mlp().to(where))
            hvd.register_comm_hook(model, optimizer := sgd(model), hvd.Compression.fp16)
            compare("the comm hook", train(model, optimizer), tolerance=0.01)
        dist.destroy_process_group()
    assert IS_REHEARSAL or transport_name() == "NCCL"


def fast():
    def fused(model):
        return torch.optim.AdamW(model.parameters(), 0.01, fused=True)

    hvd.init()
    for options in ({}, {"shard_gradients": True}):
        model, suffix = mlp().to(gpu()), ", sharded" * len(options)
        train(model, hvd.DistributedOptimizer(fused(model), **options))
        compare(f"fused{suffix}", model, fused, 1e-5)
        model, scaler = mlp().float().to(gpu()), torch.GradScaler(gpu().type, 256.0)
        train(model, hvd.DistributedOptimizer(sgd(model), **options), scaler=scaler)
        compare(f"autocast{suffix}", model, tolerance=0.02)
    model = mlp().to(gpu())
    compare("compiled", train(compiled(model), hvd.DistributedOptimizer(sgd(model))))
    assert IS_REHEARSAL or transport_name() == "NCCL"


def lightning():
    import lightning as L

    from hvdp.lightning import HorovodStrategy

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def training_step(self, step):
            x, y = batch(int(step), self)
            self.log("loss", loss := (self.layers(x) - y).square().mean(), sync_dist=True)
            return loss

        def configure_optimizers(self):
            return sgd(self)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    options = {"max_epochs": 1, "precision": "64-true", "use_distributed_sampler": False, **quiet}
    trainer = L.Trainer(accelerator=gpu().type, strategy=HorovodStrategy(), **options)
    trainer.fit(model := Module(), DataLoader(range(STEPS)))
    compare("the strategy", model)
    assert IS_REHEARSAL or transport_name() == "NCCL"


def die_before(call):
    """This rank soon dies, with its next such call to NCCL still queued on its GPU."""
    if IS_REHEARSAL:
        return dying.hold_back(call)
    torch.cuda._sleep(10_000_000_000)  # five seconds or more
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGKILL)).start()


def elastic(moment):
    """The others' kernels are stuck in a reduction, or in the broadcasts of a commit."""
    hvd.init()
    model, times = mlp().to(gpu()), {}
    optimizer = hvd.DistributedOptimizer(sgd(model), shard_optimizer=moment == "commit")

    @hvd.elastic.run
    def run(state):
        while state.step < STEPS:
            is_fatal = (state.step, hvd.rank(), hvd.size()) == (FATAL_STEP, 1, 3)
            x, y = batch(state.step, model)
            if is_fatal and moment == "backward":
                die_before("ncclAllReduce")
            learn(model, optimizer, x, y)
            if is_fatal and moment == "commit":
                weights(model)  # the step itself is finished
                die_before("ncclBroadcast")
            state.step += 1
            state.commit()
            times[state.step] = time.monotonic()
        assert transport_name() == "NCCL"

    run(hvd.elastic.TorchState(model, optimizer, step=0))
    assert hvd.size() == 2
    lost = times[FATAL_STEP + 2] - times[FATAL_STEP]
    compare(f"2 of 3 ranks went on after {lost:.1f} s", model)


def death(how, scratch):
    """Starts two ranks with variables alone, since a launcher would end the survivor itself."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    file = Path(scratch, f"after a death, {how}")
    command = [sys.executable, "-m", "ci.prove_ranks", "doomed", how, file]
    survivor, victim = (
        subprocess.Popen(command, env={**os.environ, **place, "RANK": rank, "WORLD_SIZE": "2"})
        for rank in "01"
    )
    assert victim.wait() == -signal.SIGKILL, "rank 1 ended before its time"
    start = time.monotonic()
    assert survivor.wait(ENDING_SECONDS), "rank 0 took no notice of the death"
    assert not file.exists(), "rank 0 saved what NCCL had left unfinished"
    result(f"the survivor ended after {time.monotonic() - start:.1f} s, and saved nothing")


def doomed(how, file):
    """Rank 0 is past `step()` when rank 1 dies. It saves, or first fills its queue of launches."""
    devices.FROZEN_SECONDS = ENDING_SECONDS / 2
    hvd.init()
    model = mlp().to(gpu())
    forward = compiled(model) if how == "compiled" and not IS_REHEARSAL else model
    train(forward, optimizer := hvd.DistributedOptimizer(sgd(model)))
    x, y = batch(0, model)
    weights(model)
    if hvd.rank() == 1:
        die_before("ncclAllReduce")
    learn(forward, optimizer, x, y)
    for _ in range(5000 if how == "compiled" else 0):
        forward(x)
    torch.save(model.state_dict(), f"{file}.{hvd.rank()}")
    os.rename(f"{file}.{hvd.rank()}", file)
