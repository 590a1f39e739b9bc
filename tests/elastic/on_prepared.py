"""A single-process script with `hvd.prepare`, and shards that are made at its top."""

import horovod.torch as hvd
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

ROWS = torch.randn(23, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
EPOCHS = 3


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(12))


def build(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(4, 1).double()
    loader = DataLoader(TensorDataset(ROWS), 7, shuffle=True)
    return model, torch.optim.Adam(model.parameters(), 0.1), loader


def step(model, optimizer, rows):
    torch.nn.functional.mse_loss(model(rows[:, :4]), rows[:, 4:]).backward()
    optimizer.step()
    optimizer.zero_grad()


@hvd.elastic.run
def train(state, shards):
    faults.resumed(state.step)
    for shard in shards:
        everyone = hvd.allgather_object([int(each) for each in shard])
        assert sorted(each for part in everyone for each in part) == list(range(12))
    while state.epoch < EPOCHS:
        for (rows,) in state.loader:
            faults.reach(state.step)
            faults.phase("compute")
            step(state.model, state.optimizer, rows)
            state.step += 1
            state.commit()
            faults.pause_if_planned(state.step, state)
        state.epoch += 1


def main():
    hvd.init()
    model, optimizer, loader = hvd.prepare(*build(hvd.rank()))
    options = {"num_workers": 1, "persistent_workers": True, "generator": torch.Generator()}
    workers = DataLoader(hvd.shard(Stream()), None, **options)
    numbers, doubles = hvd.shard((torch.arange(12), np.arange(12) * 2))
    try:
        doubles.astype(float)
    except ValueError as error:
        faults.note("refused", text=str(error))
    pairs = DataLoader(TensorDataset(numbers), None, collate_fn=sum, **options)
    state = hvd.elastic.TorchState(model, optimizer, loader=loader, epoch=0, step=0)
    train(state, [hvd.shard(12), hvd.shard(Stream()), workers, numbers, pairs])
    faults.note("done", step=state.step, weights=model.weight.tolist())


if __name__ == "__main__":
    from tests.elastic import faults

    main()
