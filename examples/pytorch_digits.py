"""Trains a small network on the handwritten digits that scikit-learn ships.

    horovodrun -np 2 python examples/pytorch_digits.py

The data are the UCI optical digits, by E. Alpaydin and C. Kaynak. Run it again with more
--epochs, on any number of ranks, and it resumes from its checkpoint.
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

import hvdp.torch as hvd


def load_data(device):
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8).to(device)
    labels = torch.tensor(labels).to(device)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    train, test = order[360:], order[:360]
    return TensorDataset(images[train], labels[train]), TensorDataset(images[test], labels[test])


def build_model():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


@torch.no_grad()
def accuracy(model, test):
    images, labels = test[hvd.rank() :: hvd.size()]
    correct = (model(images).argmax(1) == labels).sum()
    return hvd.allreduce(correct, op=hvd.Sum).item() / len(test)


def resume(path, model, optimizer):
    """Rank 0 reads the checkpoint, if there is one, and everyone starts from its state."""
    epoch = 0
    if hvd.rank() == 0 and path.exists():
        saved = torch.load(path, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        epoch = saved["epoch"]
        print(f"Resuming from {path} after epoch {epoch}")
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    return hvd.broadcast_object(epoch)


def save(path, model, optimizer, epoch):
    # A job that is stopped while it writes must not lose the previous checkpoint.
    unfinished = path.with_name(path.name + ".partial")
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
    torch.save(state, unfinished)
    unfinished.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=64, help="over all ranks")
    parser.add_argument("--checkpoint", type=Path, default=Path("digits.pt"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    hvd.init()
    if args.device == "cuda":
        torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    torch.manual_seed(0)
    train, test = load_data(args.device)
    sampler = DistributedSampler(train, hvd.size(), hvd.rank())
    loader = DataLoader(train, max(1, args.batch_size // hvd.size()), sampler=sampler)
    model = build_model().to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    first = resume(args.checkpoint, model, optimizer)

    epochs = range(first, args.epochs)
    progress = tqdm(epochs, initial=first, total=args.epochs, unit="epoch", disable=hvd.rank() > 0)
    for epoch in progress:
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        progress.set_postfix(accuracy=f"{accuracy(model, test):.1%}", refresh=False)
        if hvd.rank() == 0:
            save(args.checkpoint, model, optimizer, epoch + 1)

    final = accuracy(model, test)
    if hvd.rank() == 0:
        print(f"Test accuracy with {hvd.size()} rank(s): {final:.2%}")


if __name__ == "__main__":
    main()
