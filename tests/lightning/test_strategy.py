"""`HorovodStrategy` in the real Lightning, against one process on the joined batches."""

import copy
import pickle
import re
import signal
import sys
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import hvdp.torch as hvd
from hvdp.errors import MismatchError
from tests.elastic.support import forgetting_signals
from tests.harness import run_command, run_example
from tests.lightning.support import notices, ranks
from tests.torch.loops import counting_elements

pytestmark = pytest.mark.xdist_group("trainers")

SCATTERED = {"shard_gradients": True}


@pytest.mark.parametrize(
    ("task", "size", "options", "strategy"),
    [
        ("Task", 2, {}, {}),
        ("Task", 3, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}, {"groups": 2}),
        ("Task", 2, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}, {}),
        ("Task", 2, {"devices": 2, "val_check_interval": 3, "accumulate_grad_batches": 2}, {}),
        ("Adam", 3, {"gradient_clip_val": 0.1}, {"shard_optimizer": True}),
        ("Adam", 2, {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}, SCATTERED),
        ("Gan", 2, {}, SCATTERED),
        ("Odd", 2, {"gradient_clip_val": 0.1}, SCATTERED),
        ("LineSearch", 2, {"max_epochs": 1}, {}),
        ("Gan", 3, {}, {}),
        ("Gan", 2, {}, {"shard_optimizer": True}),
        ("Odd", 3, {"gradient_clip_val": 0.1}, {}),
    ],
    ids=str,
)
@ranks
def test_it_trains_like_one_process(task, size, options, strategy):
    from tests.lightning import tasks

    alone = {name: value for name, value in options.items() if name != "devices"}
    choices = iter([alone, options] if hvd.rank() == 0 else [options])
    with notices() as told:
        trainer = tasks.compare(getattr(tasks, task), lambda: next(choices), **strategy).trainer
    assert told == []
    assert (trainer.num_devices, trainer.num_nodes, trainer.world_size) == (size, 1, size)
    assert trainer.global_rank == trainer.local_rank == hvd.rank()


@pytest.mark.quick
@ranks
def test_accumulation_communicates_once_for_each_update():
    from tests.lightning import tasks

    with counting_elements() as counts:
        task = tasks.fit(tasks.Task, tasks.HorovodStrategy(groups=1), accumulate_grad_batches=3)
    weights = sum(param.numel() for param in task.parameters())
    assert task.trainer.global_step == 4
    assert sum(count for count in counts if count > 1) == 4 * weights


@ranks
def test_clipping_does_not_fetch_gradients_that_are_sharded():
    from tests.lightning import tasks

    class Watching(tasks.Task):
        def configure_gradient_clipping(self, optimizer, **options):
            super().configure_gradient_clipping(optimizer, **options)
            are_shares.append(optimizer._hvdp.sync.exchange.is_scattered)

    are_shares = []
    tasks.fit(Watching, tasks.HorovodStrategy(**SCATTERED), gradient_clip_val=0.1, max_epochs=1)
    assert len(are_shares) == 5 and all(are_shares[1:])  # the first round agrees on the buckets


@pytest.mark.parametrize("size", [3])
@ranks
def test_counts_weight_the_ranks_and_the_accumulated_batches(size):
    from tests.lightning import tasks

    def errors(model, batch):
        x, y = batch
        return (model(x) - y)[x[:, 5] > 0.3].square().sum(1)

    class Counting(tasks.Task):
        def training_step(self, batch, _):
            self.optimizers().add_count(len(each := errors(self, batch)))
            return each.sum()

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "max_epochs": 1}
    task = tasks.fit(Counting, tasks.HorovodStrategy(), **options)
    model, batches = tasks.mlp(), list(tasks.loaders(alone=True)[0])
    optimizer = tasks.sgd(model)
    for start in range(0, len(batches), 2):  # the last update has one batch
        optimizer.zero_grad()
        torch.cat([errors(model, batch) for batch in batches[start : start + 2]]).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert_close(task.net.state_dict(), model.state_dict(), rtol=1e-9, atol=1e-9)


@ranks
def test_a_loss_scaler_skips_the_step_in_which_one_rank_overflows():
    from lightning.pytorch.plugins import MixedPrecision

    from tests.lightning import tasks

    def options():
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)]
        return {"plugins": plugins, "gradient_clip_val": 0.2, "max_epochs": 1}

    # Autocast leaves float64 alone, so this is the scaler's part, to the last digits.
    task = tasks.compare(tasks.Overflowing, options)
    assert task.trainer.precision_plugin.scaler.get_scale() == 128


@ranks
def test_bfloat16_autocast():
    from tests.lightning import tasks

    class Mixed(tasks.Task):
        def forward(self, x):
            output = self.net(x)
            assert output.dtype == torch.bfloat16
            return output.float()

    options = {"precision": "bf16-mixed", "dtype": torch.float32, "gradient_clip_val": 0.5}
    tasks.compare(Mixed, lambda: options, tolerance=0.01)


@ranks
def test_batch_normalisation_is_synchronised_or_evaluated_as_rank_0_saves_it():
    from tests.lightning import tasks

    choices = iter([False, True][hvd.rank() :])  # alone, the layer sees the joined batch anyway
    tasks.compare(tasks.Normalized, lambda: {"sync_batchnorm": next(choices)})
    task = tasks.fit(tasks.Normalized, tasks.HorovodStrategy())
    hvd.check_replicas(task.state_dict())
    error = task.eval().loss(tasks.data()[:])
    assert_close(
        task.trainer.callback_metrics["error"], error, check_dtype=False, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("size", [3])
@ranks
def test_early_stopping_one_checkpoint_and_evaluation(size, tmp_path):
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    from tests.lightning import tasks

    folders = iter(["alone", "ranks"][min(hvd.rank(), 1) :])

    def options():
        folder = tmp_path / next(folders)
        stop = EarlyStopping("error", min_delta=0.02, patience=1)
        callbacks = [stop, ModelCheckpoint(monitor="error")]
        more = {"callbacks": callbacks, "enable_checkpointing": True, "logger": CSVLogger(folder)}
        return {"max_epochs": 20, **more}

    task = tasks.compare(tasks.Task, options)
    trainer = task.trainer
    assert 1 < trainer.current_epoch < 20
    files = sorted(path.suffix for path in (tmp_path / "ranks").rglob("*.*"))
    assert files == [".ckpt", ".csv"], files
    best = trainer.checkpoint_callback.best_model_path
    x, y = tasks.data()[:]
    plain = tasks.Task.load_from_checkpoint(best)
    loader = tasks.loaders(alone=False)[1]
    (tested,) = trainer.test(tasks.Task(), loader, ckpt_path=best, verbose=False)
    plain.auroc.sync_on_compute = False
    auroc = plain.auroc(plain(x)[:, 0].sigmoid(), (y[:, 0] > 0).long())
    expected = {"error": plain.loss((x, y)), "auroc": auroc, "largest": x.max(), "rows": len(x)}
    assert tested == pytest.approx({k: float(v) for k, v in expected.items()}, rel=1e-5)
    # Without a checkpoint, every rank predicts with rank 0's weights.
    predicted = torch.cat(trainer.predict(fresh := tasks.Task(), loader))
    assert_close(predicted, tasks.mlp(seed=0)(x)[hvd.rank() :: size])
    assert fresh.all_gather(torch.tensor(hvd.rank())).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("task", "size", "codec", "sharding"),
    [
        ("Adam", 2, None, SCATTERED),
        ("Adam", 3, None, {"shard_optimizer": True}),
        ("Task", 3, "topk", {}),
        ("Adam", 2, "powersgd", {"shard_optimizer": True}),
        ("Gan", 2, "onebit", {}),
    ],
    ids=str,
)
@ranks
def test_resuming_is_exact(task, size, codec, sharding, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.lightning import tasks

    def fit(folder, epochs, codec=codec, **options):
        compression = getattr(hvd.Compression, codec)(min_elements=8) if codec else None
        strategy = tasks.HorovodStrategy(compression, **sharding)
        saving = ModelCheckpoint(tmp_path / folder, "saved", enable_version_counter=False)
        options.update(callbacks=saving, enable_checkpointing=True, max_epochs=epochs)
        return tasks.outcome(tasks.fit(getattr(tasks, task), strategy, **options))

    whole = fit("whole", 3)
    fit("parts", 1)
    (saved,) = (tmp_path / "parts").iterdir()
    assert ("hvdp_compression" in torch.load(saved)["optimizer_states"][0]) == bool(codec)
    hvd.barrier()
    assert_close(fit("parts", 3, resume=saved), whole, rtol=0, atol=0)
    if codec:
        with pytest.raises(AssertionError, match="not close"):
            assert_close(fit("dense", 3, codec=None)[0], whole[0])


@pytest.mark.parametrize(("size", "rank", "batch"), [(3, 2, 5), (2, 0, 4), (2, 1, 2)])
@ranks
def test_sigterm_saves_at_the_next_update_and_the_run_resumes_exactly(size, rank, batch, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.lightning import tasks

    class Signalled(tasks.Task):
        def training_step(self, rows, index):
            if (self.global_rank, self.current_epoch * tasks.BATCHES + index) == (rank, batch):
                signal.raise_signal(signal.SIGTERM)
            return super().training_step(rows, index)

    def fit(kind, folder, **options):
        saving = ModelCheckpoint(tmp_path / folder, save_top_k=0)
        options.update(callbacks=saving, enable_checkpointing=True, accumulate_grad_batches=2)
        return tasks.fit(kind, tasks.HorovodStrategy(shard_optimizer=True), **options)

    with forgetting_signals():
        whole = fit(tasks.Task, "whole")
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        with pytest.raises(SystemExit, match="143"):
            fit(Signalled, "stopped")
    saved = torch.load(tmp_path / "stopped/last-sigterm.ckpt")
    assert saved["global_step"] == {2: 2, 4: 3, 5: 4}[batch]
    resumed = fit(tasks.Task, "stopped", resume="last")
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("size", [3])
@ranks
def test_evaluation_counts_each_sample_once(size):
    from torch.utils.data import DataLoader, Subset

    from tests.lightning import tasks

    class Task(tasks.Task):
        def validation_step(self, batch, index):
            super().validation_step(batch, index)
            if rows > 1:  # the ranks then take equally many steps
                self.log("step", 1.0, on_step=True, on_epoch=False, sync_dist=True)

    for count, rows in ((13, 4), (11, 4), (4, 8), (7, 1)):
        task, (x, y) = Task(), tasks.data()[:count]
        loader = DataLoader(Subset(tasks.data(), range(count)), rows)
        trainer = tasks.trainer(tasks.HorovodStrategy(), max_epochs=1)
        trainer.fit(task, tasks.loaders(alone=False)[0], loader)
        in_fit = dict(trainer.callback_metrics)
        auroc = tasks.BinaryAUROC(sync_on_compute=False)(task(x)[:, 0].sigmoid(), y[:, 0] > 0)
        expected = {"error": task.loss((x, y)), "auroc": auroc, "rows": count}
        for found in (in_fit, trainer.test(task, loader, verbose=False)[0]):
            for name, value in expected.items():
                assert float(found[name]) == pytest.approx(float(value), rel=1e-5), name
    with pytest.raises(ValueError, match=r"2 sample\(s\) for 3 ranks"):
        trainer.test(task, DataLoader(Subset(tasks.data(), range(2))))


@pytest.mark.parametrize("size", [3])
@ranks
def test_a_bounded_evaluation_with_fewer_samples_in_a_batch_than_ranks(size):
    from torch.utils.data import DataLoader, Subset

    from tests.lightning import tasks

    def rows_seen(loader, limit):
        options = {"limit_val_batches": limit, "limit_train_batches": 1}
        trainer = tasks.trainer(tasks.HorovodStrategy(), **options)
        trainer.fit(tasks.Task(), tasks.loaders(alone=False)[0], loader)
        return trainer.callback_metrics["rows"]

    data = Subset(tasks.data(), range(7))
    assert rows_seen(DataLoader(data, 1), 2) == 6 and rows_seen(DataLoader(data, 2), 2) == 7
    with pytest.raises(ValueError, match=r"hvd.prepare.*Pass the plain DataLoader"):
        rows_seen(hvd.prepare(DataLoader(data, 2)), 2)


@pytest.mark.parametrize("size", [3])
@ranks
def test_fabrics_evaluation_counts_each_sample_once(size):
    from lightning import Fabric

    def seen():
        return hvd.allgather(torch.cat(list(loader))).sort().values.tolist()

    hvd.init_process_group()
    fabric = Fabric(strategy="ddp", devices=size)
    fabric.launch()
    loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(range(7), 2))
    model = fabric.setup(torch.nn.Linear(2, 2))
    assert len(seen()) == 9, "in training, every rank needs equally many"
    with torch.no_grad():
        assert seen() == list(range(7))
    for _ in loader:
        fabric.backward(model(torch.ones(2)).sum())
    with pytest.raises(ValueError, match=r"only evaluated.*model\.eval"):
        for _ in loader:
            with torch.no_grad():
                model(torch.ones(2))
    model.eval()
    assert seen() == list(range(7))


@ranks
def test_a_sharded_checkpoint_resumes_in_one_process_without_the_strategy(tmp_path):
    from tests.lightning import tasks

    path, expected = tmp_path / "saved.ckpt", tasks.fit(tasks.Task, tasks.HorovodStrategy())
    sharded = tasks.fit(tasks.Task, tasks.HorovodStrategy(shard_optimizer=True), max_epochs=1)
    sharded.trainer.save_checkpoint(path)
    torch.distributed.destroy_process_group()
    if hvd.rank() == 0:
        assert_close(tasks.fit(tasks.Task, None, resume=path).state_dict(), expected.state_dict())


@ranks
def test_optimizers_that_come_later_are_wrapped_and_the_scripts_own_wrapping_stays():
    from tests.lightning import tasks

    class Changing(tasks.Task):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.trainer.optimizers = [torch.optim.Adam(self.parameters(), 0.01)]

        def configure_optimizers(self):
            if self.trainer.world_size == 1:
                return torch.optim.SGD(self.parameters(), 0.2)
            return hvd.DistributedOptimizer(torch.optim.SGD(self.parameters(), 0.1), op=hvd.Sum)

    tasks.compare(Changing)


@ranks
def test_after_fit_one_rank_may_run_backward_and_fit_may_follow():
    from tests.lightning import tasks

    def twice(strategy):
        task = tasks.fit(tasks.Task, strategy(), max_epochs=1)
        if hvd.rank() == 0:
            task.loss(tasks.data()[:]).backward()
            assert_close(copy.deepcopy(task).state_dict(), task.state_dict())
            pickle.loads(pickle.dumps(task.trainer))  # as for a loader's spawned workers
        tasks.trainer(strategy()).fit(task, *tasks.loaders(strategy() is None))
        return task.state_dict()

    with notices() as told:
        expected = hvd.broadcast_object(twice(lambda: None) if hvd.rank() == 0 else None)
        assert_close(twice(tasks.HorovodStrategy), expected)
    assert told == []


@ranks
def test_a_compiled_module_is_accepted():
    from tests.lightning import tasks

    expected = tasks.fit(tasks.Task, tasks.HorovodStrategy(), max_epochs=1, limit_val_batches=0)

    class Plain(tasks.Task):
        def training_step(self, batch, _):
            return self.loss(batch)

    trainer = tasks.trainer(tasks.HorovodStrategy(), max_epochs=1, limit_val_batches=0)
    trainer.fit(torch.compile(task := Plain(), backend="eager"), *tasks.loaders(alone=False))
    assert_close(task.state_dict(), expected.state_dict())


@ranks
def test_an_optimizer_that_is_slipped_into_the_list_is_wrapped():
    from tests.lightning import tasks

    class Slipping(tasks.Task):
        def configure_optimizers(self):
            return tasks.sgd(self.net[0])

        def on_train_start(self):
            self.trainer.optimizers[0] = tasks.sgd(self)

    tasks.compare(Slipping)


@ranks
def test_an_optimizer_that_the_trainer_does_not_know_is_an_error():
    from tests.lightning import tasks

    class Hidden(tasks.Task):
        automatic_optimization = False

        def training_step(self, batch, _):
            self.manual_backward(self.loss(batch))
            tasks.sgd(self).step()

        def configure_optimizers(self):
            return None

    with pytest.raises(MismatchError, match=r"(?s)'net.0.weight' differs.*configure_optimizers"):
        tasks.fit(Hidden, tasks.HorovodStrategy())


@ranks
def test_wrong_arguments_and_devices_are_explained():
    from hvdp.lightning.strategy import devices_of_host
    from tests.lightning import tasks

    with pytest.raises(TypeError, match=r"'backward_passes_per_step'.*accumulate_grad_batches"):
        tasks.HorovodStrategy(backward_passes_per_step=2)
    with pytest.raises(TypeError, match=r"'find_unused_parameters'.*DistributedOptimizer"):
        tasks.HorovodStrategy(find_unused_parameters=True)
    with notices() as told:
        trainer = tasks.trainer(tasks.HorovodStrategy(), devices=4, num_nodes=2)
    assert (trainer.num_devices, trainer.num_nodes, trainer.world_size) == (2, 1, 2)
    assert len(told) == 1 and re.search("4 device.*2 rank.*starts no processes", told[0])

    def chosen(asked, ranks, visible):
        devices = devices_of_host([torch.device("cuda", at) for at in asked], ranks, visible)
        return [device.index for device in devices]

    assert chosen(range(4), 2, 4) == chosen([0], 2, 4) == [0, 1]
    assert chosen([2, 3], 2, 4) == [2, 3] and chosen([0], 3, 1) == [0, 0, 0]
    with pytest.raises(ValueError, match="runs 3 ranks, but the Trainer has only cuda:1, cuda:2"):
        chosen([1, 2], 3, 4)


@ranks
def test_the_package_of_lightning_is_the_scripts_or_the_error_says_what_to_do():
    import lightning

    from hvdp.lightning import HorovodStrategy, compat

    with mock.patch.dict(sys.modules, pytorch_lightning=mock.Mock()):
        assert 'pytorch_lightning 1, use strategy="horovod"' in repr(HorovodStrategy())
        with mock.patch.object(compat.metadata, "version", return_value="2.6.0"):
            assert "import pytorch_lightning, and not lightning, before" in repr(HorovodStrategy())
            assert compat.choose_package() == "lightning.pytorch"
            del sys.modules["lightning"]
            assert compat.choose_package() == "pytorch_lightning"
        assert compat.choose_package() == "lightning.pytorch"  # version 1 has its own strategy
    assert sys.modules["lightning"] is lightning


def test_it_may_be_imported_first_and_runs_without_a_launcher():
    script = """
from hvdp.lightning import HorovodStrategy
from lightning.pytorch.demos.boring_classes import BoringModel
import lightning, pytorch_lightning

options = dict(max_steps=2, barebones=True, strategy=HorovodStrategy(shard_optimizer=True))
trainer = lightning.Trainer(**options)
trainer.fit(BoringModel())
print(trainer.world_size, trainer.global_step)
pytorch_lightning.Trainer(strategy=HorovodStrategy())
"""
    done = run_command([sys.executable, "-c", script])
    assert done.stdout == "1 2\n", done.stderr
    assert 'use strategy="horovod"' in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("size", [2, 3])
@ranks
def test_fabric_trains_through_the_backend(size, tmp_path):
    from lightning import Fabric

    from tests.lightning import tasks

    def train(model, optimizer, loader, fabric=None):
        for index, (x, y) in enumerate(loader):
            loss = (model(x) - y).square().mean()
            if fabric is None:
                loss.backward()
            else:
                with fabric.no_backward_sync(model, enabled=index % 2 == 1):
                    fabric.backward(loss)
            if index % 2 == 0:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return loss.detach()

    alone = tasks.mlp()
    expected = train(alone, optimizer := tasks.sgd(alone), tasks.loaders(alone=True)[1])
    hvd.init_process_group()
    with notices() as told:
        fabric = Fabric(strategy="ddp", devices=hvd.local_size(), num_nodes=hvd.cross_size())
        fabric.launch()
        model = tasks.mlp(seed=hvd.rank())
        model, wrapped = fabric.setup(model, tasks.sgd(model))
        loader = fabric.setup_dataloaders(tasks.loaders(alone=False)[1])
        assert_close(fabric.all_reduce(train(model, wrapped, loader, fabric)), expected)
    assert told == [] and torch.distributed.get_backend() == "hvdp"
    fabric.save(tmp_path / "saved.ckpt", {"model": model, "optimizer": wrapped})
    restored = tasks.mlp(seed=9)
    fabric.load(
        tmp_path / "saved.ckpt", {"model": restored, "optimizer": (new := tasks.sgd(restored))}
    )
    assert_close(restored.state_dict(), alone.state_dict())
    assert_close(new.state_dict()["state"], optimizer.state_dict()["state"])


@ranks
def test_the_example_learns_and_resumes(tmp_path):
    words = ("lightning_digits.py", "--folder", tmp_path, "--shard-optimizer", "--epochs")
    run_example(*words, 2)
    assert torch.load(tmp_path / "digits.ckpt")["epoch"] == 1
    last = run_example(*words, 4)
    if hvd.rank() == 0:
        assert "Epoch 1" not in last and "Epoch 3" in last
        assert float(re.search(r"with 2 rank\(s\): ([\d.]+)%", last)[1]) > 90
    else:
        assert last == ""
