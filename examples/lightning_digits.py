"""Trains a small network on scikit-learn's handwritten digits, with Lightning.

    horovodrun -np 2 python examples/lightning_digits.py

Only `strategy=` and the batch size know of the ranks. The data are the UCI optical digits, by
E. Alpaydin and C. Kaynak. Run it again with more --epochs, and it resumes from its checkpoint.
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

from hvdp.lightning import HorovodStrategy


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 10),
        )
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch, _):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, prog_bar=True)
        return loss

    def validation_step(self, batch, _):
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def load_data():
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    data = TensorDataset(images, torch.tensor(labels))
    return random_split(data, [len(data) - 360, 360], torch.Generator().manual_seed(0))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=64, help="over all ranks")
    parser.add_argument("--folder", type=Path, default=Path("digits"), help="for the checkpoint")
    parser.add_argument("--shard-optimizer", action="store_true")
    args = parser.parse_args()

    torch.manual_seed(0)
    trainer = L.Trainer(
        strategy=HorovodStrategy(shard_optimizer=args.shard_optimizer),
        max_epochs=args.epochs,
        gradient_clip_val=1.0,
        callbacks=ModelCheckpoint(args.folder, "digits", enable_version_counter=False),
        logger=False,
    )
    batch_size = max(1, args.batch_size // trainer.world_size)
    train, test = load_data()
    train, test = DataLoader(train, batch_size, shuffle=True), DataLoader(test, batch_size)
    model, saved = Classifier(), args.folder / "digits.ckpt"
    trainer.fit(model, train, test, ckpt_path=saved if saved.exists() else None)

    accuracy = trainer.validate(model, test, verbose=False)[0]["accuracy"]
    trainer.print(f"Test accuracy with {trainer.world_size} rank(s): {accuracy:.2%}")


if __name__ == "__main__":
    main()
