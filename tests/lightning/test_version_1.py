"""A real client, unchanged: PyTorch Lightning 1.9.5 with its Horovod strategy."""

import os

import pytest
import torch

from hvdp import lonely
from tests.lightning.support import leaving_no_trace, notices
from tests.torch.loops import World, mlp, replicas, sgd

pytestmark = pytest.mark.xdist_group("trainers")


def fit(world, folder):
    import pytorch_lightning as pl

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(seed=world.ranks[0])

        def training_step(self, step, _):
            loss = world.loss(self.net, int(step))
            self.log("loss", self.trainer.strategy.reduce(loss.detach()), batch_size=1)
            return loss

        def validation_step(self, step, _):
            # This version ignores sync_dist=True unless torch.distributed is running.
            losses = self.all_gather(world.loss(self.net, int(step)))
            self.log("val", losses.mean(), batch_size=1)

        def configure_optimizers(self):
            optimizer = sgd(self.net)
            # The strategy multiplies the rate by the number of ranks.
            optimizer.param_groups[0]["lr"] *= len(world.ranks)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    task, steps = Task(), torch.utils.data.DataLoader(range(4))
    trainer = pl.Trainer(
        strategy="horovod" if world.distributed else pl.strategies.SingleDeviceStrategy(),
        max_epochs=3,
        gradient_clip_val=0.1,
        replace_sampler_ddp=False,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(task, steps, steps)
    return [*task.net.state_dict().values(), trainer.callback_metrics["val"].float()]


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_like_one_process(tmp_path):
    def both(world):
        with leaving_no_trace():
            with notices() as told:
                distributed = fit(world, tmp_path / "ranks")
            assert told == []
            if world.ranks == [1]:
                with pytest.raises(RuntimeError, match='Add `strategy="horovod"`'):
                    fit(World(2), tmp_path / "refused")
            os.environ[lonely.SWITCH] = "0"
            torch.testing.assert_close(distributed, fit(World(2), tmp_path / str(world.ranks)))
        return distributed

    replicas(both)
    assert list((tmp_path / "ranks").rglob("*.ckpt"))
