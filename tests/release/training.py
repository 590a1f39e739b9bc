"""Short runs on 2 ranks that save halfway, or that resume from what a release saved there.

Each returns its final weights. Those that resume start from other weights, so only the file can
bring them to the release's result. A release's files depend on this code: add runs, change none.
"""

import importlib
import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np

from hvdp.common.process_sets import global_process_set

HALF = 3
FIRST, SECOND = range(HALF), range(HALF, 2 * HALF)


def _waves(seed, *shape):
    """Numbers that depend on no library's random generator."""
    return np.sin(seed + np.arange(np.prod(shape)) ** 2 * 0.37).reshape(shape).astype(np.float32)


def _batch(step):
    seed = 10 * step + global_process_set.rank()
    return _waves(seed, 4, 8), _waves(seed + 0.5, 4, 6)


def _flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays]).tolist()


class _Torch:
    def __init__(self, codec, resume):
        import torch

        import hvdp.torch as hvd

        self.model = _linear(resume)
        self.codec = getattr(hvd.Compression, codec)(*CODECS[codec], min_elements=8)
        self.optimizer = hvd.DistributedOptimizer(
            torch.optim.AdamW(self.model.parameters(), lr=0.05),
            self.model.named_parameters(),
            compression=self.codec,
            shard_optimizer=True,
        )

    def train(self, steps):
        import torch

        for step in steps:
            x, y = map(torch.tensor, _batch(step))
            self.optimizer.zero_grad()
            torch.nn.functional.mse_loss(self.model(x), y).backward()
            self.optimizer.step()
        return _flat(each.detach().numpy() for each in self.model.parameters())


CODECS = {"topk": (0.25,), "onebit": (), "powersgd": (1,)}


def _torch_checkpoint(codec):
    def run(folder, resume):
        import torch

        job, path = _Torch(codec, resume), folder / f"{codec}.pt"
        if resume:
            saved = torch.load(path, weights_only=True)
            job.model.load_state_dict(saved["model"])
            job.optimizer.load_state_dict(saved["optimizer"])
        else:
            job.train(FIRST)
            job.optimizer.consolidate_state_dict()
            if global_process_set.rank() == 0:
                saved = {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}
                torch.save(saved, path)
        return job.train(SECOND)

    return run


def _through_commit(elastic, state, folder, resume, train):
    state.commit_to(folder, keep=1, trusted=True)

    @elastic.run
    def run(state):
        if not resume:
            train(FIRST)
            state.step = HALF
            state.commit()
        assert state.step == HALF
        return train(SECOND)

    return run(state)


def torch_commit(folder, resume):
    from hvdp.torch import elastic

    job = _Torch("onebit", resume)
    sampler = elastic.ElasticSampler(range(10), shuffle=False)
    state = elastic.TorchState(job.model, job.optimizer, sampler=sampler, step=0)

    def train(steps):
        if steps == FIRST:
            sampler.record_batch(0, 2)
        return job.train(steps)

    weights = _through_commit(elastic, state, folder / "torch-commits", resume, train)
    return [*weights, sampler.state_dict()["processed_num"]]


def _keras_model(resume):
    import keras

    import hvdp.keras as hvd

    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(6, name="dense")], name="model")
    model.set_weights([_waves(resume, 8, 6), _waves(resume, 6)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.05)), "mse")
    return model


def _train_keras(model, steps):
    for step in steps:
        model.train_on_batch(*_batch(step))
    return _flat(model.get_weights())


def keras_model(folder, resume):
    import hvdp.keras as hvd

    if resume:
        return _train_keras(hvd.load_model(folder / "model.keras"), SECOND)
    model = _keras_model(resume)
    _train_keras(model, FIRST)
    if hvd.rank() == 0:
        model.save(folder / "model.keras")
    return _train_keras(model, SECOND)


def keras_commit(folder, resume):
    from hvdp.keras import elastic

    model = _keras_model(resume)
    state = elastic.KerasState(model, step=0)
    return _through_commit(
        elastic, state, folder / "keras-commits", resume, lambda steps: _train_keras(model, steps)
    )


def jax_commit(folder, resume):
    import jax
    import optax

    import hvdp.jax as hvd

    codec = hvd.Compression.topk(0.25, min_elements=8)
    optimizer = hvd.DistributedOptimizer(optax.adam(0.05), compression=codec)
    params = {"weight": jax.numpy.array(_waves(resume, 8, 6))}
    state = hvd.elastic.JaxState(params=params, moments=optimizer.init(params), codec=codec, step=0)
    gradient = jax.grad(lambda params, x, y: ((x @ params["weight"] - y) ** 2).mean())

    def train(steps):
        for step in steps:
            gradients = gradient(state.params, *_batch(step))
            updates, state.moments = optimizer.update(gradients, state.moments, state.params)
            state.params = optax.apply_updates(state.params, updates)
        return _flat(state.params.values())

    return _through_commit(hvd.elastic, state, folder / "jax-commits", resume, train)


def _linear(resume):
    import torch

    layer = torch.nn.Linear(8, 6)
    weights = {"weight": _waves(resume, 6, 8), "bias": _waves(resume, 6)}
    layer.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})
    return layer


def lightning_checkpoint(folder, resume):
    import lightning
    import torch

    import hvdp.torch as hvd
    from hvdp.lightning import HorovodStrategy

    path = folder / "lightning.ckpt"

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = _linear(resume)

        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.05)

    def fit(epochs, steps, **options):
        codec = hvd.Compression.onebit(min_elements=8)
        trainer = lightning.Trainer(
            strategy=HorovodStrategy(compression=codec, shard_optimizer=True),
            accelerator="cpu",
            max_epochs=epochs,
            barebones=True,
            use_distributed_sampler=False,
        )
        batches = torch.utils.data.DataLoader(list(map(_batch, steps)), batch_size=None)
        trainer.fit(Model(), batches, **options)
        return trainer

    if not resume:
        fit(1, FIRST).save_checkpoint(path)
    model = fit(2, SECOND, ckpt_path=path).lightning_module
    return _flat(each.detach().numpy() for each in model.parameters())


def transformers_checkpoint(folder, resume):
    import torch
    import transformers

    import hvdp.torch as hvd
    from hvdp.torch.trainer import Trainer

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = _linear(resume)

        def forward(self, x, y):
            return {"loss": torch.nn.functional.mse_loss(self.layer(x), y)}

    hvd.init_process_group()
    saved = folder / "transformers" / f"checkpoint-{HALF + 1}"
    arguments = transformers.TrainingArguments(
        str(saved.parent),
        per_device_train_batch_size=4,
        max_steps=2 * HALF,
        save_steps=HALF + 1,
        learning_rate=0.05,
        optim="adamw_torch",
        train_sampling_strategy="sequential",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    data = [{"x": _waves(row, 8), "y": _waves(row + 0.5, 6)} for row in range(16 * HALF)]
    codec = hvd.Compression.powersgd(1, min_elements=8)
    trainer = Trainer(Model(), arguments, train_dataset=data, compression=codec)
    trainer.train(str(saved) if resume else None)
    hvd.barrier()
    if hvd.rank() == 0 and not resume:
        # These are large, and hold nothing of hvdp's. The last checkpoint has no steps left.
        shutil.rmtree(saved.with_name(f"checkpoint-{2 * HALF}"))
        for path in (saved / "training_args.bin", *saved.glob("rng_state*")):
            path.unlink()
    return _flat(each.detach().numpy() for each in trainer.model.parameters())


RUNS = {
    "torch": {
        **{f"{codec}_checkpoint": _torch_checkpoint(codec) for codec in CODECS},
        "torch_commit": torch_commit,
    },
    "jax": {"keras_model": keras_model, "keras_commit": keras_commit, "jax_commit": jax_commit},
    "trainers": {"lightning": lightning_checkpoint, "transformers": transformers_checkpoint},
}
"""By the kind of ranks that they need. Keras runs on JAX."""


def _write(kind):
    hvd = importlib.import_module("hvdp.jax" if kind == "jax" else "hvdp.torch")
    results = {}
    for name, run in RUNS[kind].items():
        hvd.init()
        results[name], is_first = run(Path(), resume=False), hvd.rank() == 0
        if kind == "trainers":
            importlib.import_module("torch.distributed").destroy_process_group()
        hvd.shutdown()
    if is_first:
        print(json.dumps(results))


def _trace():
    import hvdp.torch as hvd

    def load_steps():
        for step in range(2 * HALF):
            time.sleep(0.02)
            yield step

    hvd.init()
    job = _Torch("onebit", resume=False)
    for step in load_steps():
        job.train([step])
        time.sleep(0.02)


if __name__ == "__main__":
    _trace() if sys.argv[1] == "timeline" else _write(sys.argv[1])
