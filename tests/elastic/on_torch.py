"""A PyTorch worker with all that has state: sampler, scheduler, loss scaler, shards, compressor."""

import horovod.torch as hvd
import torch

SAMPLES, BATCH, EPOCHS = 46, 2, 2
_generator = torch.Generator().manual_seed(0)
INPUTS = torch.randn(SAMPLES, 6, generator=_generator)
TARGETS = torch.randn(SAMPLES, 1, generator=_generator)


class Ledger:
    """The samples that this rank has trained on, and those that it has taken over from others."""

    def __init__(self):
        self.samples = []

    def state_dict(self):
        return self.samples

    def load_state_dict(self, state):
        self.samples = state

    def load_state_dicts(self, states):
        self.samples = [each for state in states[hvd.rank() :: hvd.size()] for each in state]


def build(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
    return model, optimizer, scheduler, torch.amp.GradScaler("cpu", 4.0, growth_interval=2)


def step(model, optimizer, scheduler, scaler, indices):
    scaler.scale(torch.nn.functional.mse_loss(model(INPUTS[indices]), TARGETS[indices])).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    optimizer.zero_grad()  # last, so that a failed step's gradients would count twice


def outcome(model, optimizer, scheduler, scaler):
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    return {"weights": weights, "rate": scheduler.get_last_lr(), "scale": scaler.get_scale()}


@hvd.elastic.run
def train(state):
    faults.resumed(len(state.batches))
    sampler = state.sampler
    while sampler.epoch < EPOCHS:
        loader = torch.utils.data.DataLoader(range(SAMPLES), BATCH, sampler=sampler)
        for number, indices in enumerate(loader):
            faults.reach(len(state.batches))
            state.batches.append([sampler.epoch, hvd.allgather(indices).tolist()])
            step(state.model, state.optimizer, state.scheduler, state.scaler, indices)
            state.ledger.samples += indices.tolist()
            sampler.record_batch(number, BATCH)
            state.commit()
            faults.pause_if_planned(len(state.batches), state)
        sampler.set_epoch(sampler.epoch + 1)
        state.commit()


def main():
    hvd.init()
    faults.note("started")
    model, optimizer, scheduler, scaler = parts = build(hvd.rank())
    model[0].weight.register_hook(lambda _: faults.phase("backward"))
    hvd.DistributedOptimizer(optimizer, model.named_parameters(), shard_optimizer=True)
    sampler = hvd.elastic.ElasticSampler(range(SAMPLES))
    state = hvd.elastic.TorchState(
        model,
        optimizer,
        scheduler=scheduler,
        scaler=scaler,
        sampler=sampler,
        batches=[],
        ledger=Ledger(),
    )
    train(state)
    kept = [each for samples in hvd.allgather_object(state.ledger.samples) for each in samples]
    assert sorted(kept) == sorted(each for _, batch in state.batches for each in batch)
    faults.note("done", batches=state.batches, **outcome(*parts))


if __name__ == "__main__":
    from tests.elastic import faults

    main()
