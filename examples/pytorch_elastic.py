"""Trains on scikit-learn's handwritten digits, and goes on when ranks die.

    horovodrun -np 3 --min-np 1 python examples/pytorch_elastic.py

Kill any of the processes that it lists, and the others resume from the last batch. With
--commits FOLDER the whole job may be killed, and started again on any number of ranks.
The data are the UCI optical digits, by E. Alpaydin and C. Kaynak.
"""

import argparse
import os

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hvdp.torch as hvd

BATCH = 16
HELD_OUT = 360


@hvd.elastic.run
def train(state, data, test, epochs):
    print(f"process {os.getpid()} is rank {hvd.rank()} of {hvd.size()}")
    while state.epoch < epochs:
        for batch, (images, labels) in enumerate(DataLoader(data, BATCH, sampler=state.sampler)):
            state.optimizer.zero_grad()
            nn.functional.cross_entropy(state.model(images), labels).backward()
            state.optimizer.step()
            state.sampler.record_batch(batch, BATCH)
            state.commit()
        state.epoch += 1
        state.scheduler.step()
        state.sampler.set_epoch(state.epoch)
        if hvd.rank() == 0:
            accuracy = (state.model(test[0]).argmax(1) == test[1]).float().mean()
            print(f"epoch {state.epoch}: accuracy {accuracy:.3f}")
        state.commit()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--commits", metavar="FOLDER", help="where to keep commits on disk")
    options = parser.parse_args()

    hvd.init()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images / 16, dtype=torch.float32, device=device)
    labels = torch.tensor(labels, device=device)
    data = TensorDataset(images[HELD_OUT:], labels[HELD_OUT:])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    # Nothing up to here communicates: a rank that comes later runs it alone.
    state = hvd.elastic.TorchState(
        model,
        optimizer,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95),
        sampler=hvd.elastic.ElasticSampler(data),
        epoch=0,
    )
    if options.commits:
        state.commit_to(options.commits)
    train(state, data, (images[:HELD_OUT], labels[:HELD_OUT]), options.epochs)


if __name__ == "__main__":
    main()
