"""LightningModules, and their training on the ranks or in one process on the joined batches."""

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics.classification import BinaryAUROC

import hvdp.torch as hvd
from hvdp.lightning import HorovodStrategy
from tests.torch.loops import mlp, sgd

ROWS, BATCHES = 4, 5
"""In each rank's batch, and in an epoch."""


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(seed=hvd.rank())  # the strategy must send rank 0's weights
        self.auroc = BinaryAUROC()  # which no mean of the ranks' values gives

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        x, y = batch
        return (self(x) - y).square().mean()

    def training_step(self, batch, _):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, _):
        x, y = batch
        self.auroc.update(self(x)[:, 0].sigmoid(), (y[:, 0] > 0).long())
        self.log("auroc", self.auroc)
        self.log("error", self.loss(batch), sync_dist=True)
        self.log("largest", x.max(), reduce_fx="max", sync_dist=True)
        self.log("rows", float(len(x)), reduce_fx="sum", sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = sgd(self)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


class Adam(Task):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.03)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return [optimizer], [{"scheduler": plateau, "monitor": "error"}]


class LineSearch(Task):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2, line_search_fn="strong_wolfe")


class Normalized(Task):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(8).double())


class Gan(Task):
    """Two optimizers by hand. The critic accumulates over two batches, and is clipped."""

    def __init__(self):
        super().__init__()
        self.critic = mlp(seed=10 + hvd.rank(), width=2, out=1)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        (x, y), (generator, critic) = batch, self.optimizers()
        with critic.toggle_model(sync_grad=index % 2 == 0):
            self.manual_backward((self.critic(self(x).detach()) - self.critic(y)).mean())
            if index % 2 == 0:
                self.clip_gradients(critic, 0.05, "norm")
                critic.step()
                critic.zero_grad()
        generator.zero_grad()
        with self.toggled_optimizer(generator):
            self.manual_backward(self.loss(batch) - self.critic(self(x)).mean())
            generator.step()

    def configure_optimizers(self):
        return sgd(self.net), torch.optim.Adam(self.critic.parameters(), 0.01)


class Odd(Task):
    """A loss that reaches no parameter on one rank, and a tensor that is not the module's."""

    def __init__(self):
        super().__init__()
        self.outside = [torch.full((), 1.0 + hvd.rank(), dtype=torch.float64, requires_grad=True)]

    def training_step(self, batch, index):
        x, y = batch
        errors = (self(x) * self.outside[0] - y).square().mean(1)
        if index != 1:
            return errors.mean()
        if self.trainer.world_size == 1:  # rank 1 has every size-th row
            return (errors * (torch.arange(len(x)) % hvd.size() != 1)).mean()
        return torch.zeros((), requires_grad=True) if self.global_rank == 1 else errors.mean()

    def validation_step(self, batch, index):
        if self.global_rank == 0:
            with torch.enable_grad():
                self.loss(batch).backward()
        super().validation_step(batch, index)

    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), *self.outside], 0.1, momentum=0.9)


class Overflowing(Task):
    """One row, and so one rank, overflows in the second batch."""

    def training_step(self, batch, index):
        overflows = index == 1 and self.global_rank == self.trainer.world_size - 1
        return self.loss(batch) * (torch.inf if overflows else 1)


def data(dtype=torch.float64):
    count = ROWS * BATCHES * hvd.size()
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(0), dtype=dtype)
    return TensorDataset(x, x[:, :2].sin())


def loaders(alone, dtype=torch.float64):
    """For training and evaluation. Alone, each batch is what the ranks have together."""
    dataset = data(dtype)
    if not alone:
        return DataLoader(dataset, ROWS, shuffle=True), DataLoader(dataset, ROWS)
    rows, order = ROWS * hvd.size(), DistributedSampler(dataset, num_replicas=1, rank=0)
    return DataLoader(dataset, rows, sampler=order), DataLoader(dataset, rows)


def trainer(strategy, **options):
    """With a strategy of None, it is alone."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 2, "enable_checkpointing": False, **quiet, **options}
    if strategy is None:  # Lightning would otherwise start MPI, to ask it for ranks
        options["plugins"] = [*options.get("plugins", ()), LightningEnvironment()]
    return L.Trainer(strategy=strategy or "auto", **options)


def fit(kind, strategy, dtype=torch.float64, resume=None, **options):
    task, fitter = kind().to(dtype), trainer(strategy, **options)
    fitter.fit(task, *loaders(strategy is None, dtype), ckpt_path=resume)
    return task


def outcome(task):
    metrics = {name: value.double() for name, value in task.trainer.callback_metrics.items()}
    return dict(task.state_dict()), metrics, task.trainer.global_step


def compare(kind, options=dict, tolerance=1e-9, **strategy):
    """Trains alone and on the ranks, each with `options()` for the Trainer."""
    alone = outcome(fit(kind, None, **options())) if hvd.rank() == 0 else None
    weights, metrics, steps = hvd.broadcast_object(alone)
    task = fit(kind, HorovodStrategy(**strategy), **options())
    hvd.check_replicas(task.state_dict())
    torch.testing.assert_close(outcome(task)[0], weights, rtol=tolerance, atol=tolerance)
    logged = max(tolerance, 1e-6)  # Lightning logs in float32
    torch.testing.assert_close(outcome(task)[1], metrics, rtol=logged, atol=logged)
    assert outcome(task)[2] == steps > 0
    return task
