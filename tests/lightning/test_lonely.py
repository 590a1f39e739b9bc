"""A trainer or metric that believes it is alone gets one warning, and no other does."""

import os
import re
import sys

import pytest
import torch

import hvdp.torch as hvd
from hvdp import lonely
from tests.harness import horovodrun, run_command
from tests.lightning.support import notices, ranks


def lightning_trainer(_):
    from tests.lightning import tasks

    tasks.fit(tasks.Task, None, max_epochs=1)  # which has a metric too


def ddp_on_too_few_devices(_):
    from tests.lightning import tasks

    hvd.init_process_group()
    os.environ["LOCAL_RANK"] = "0"  # as on hosts with one rank each
    trainer = tasks.trainer("ddp", max_epochs=1, plugins=[tasks.LightningEnvironment()])
    trainer.predict(tasks.Task(), tasks.loaders(alone=True)[1])


def fabric(_):
    from tests.lightning import tasks

    tasks.L.Fabric(plugins=tasks.LightningEnvironment()).setup(tasks.mlp())


def accelerator(_):
    from accelerate import Accelerator

    Accelerator()


def accelerator_without_cpu(_):
    hvd.init_process_group()
    os.environ["ACCELERATE_USE_CPU"] = "false"
    accelerator(_)


def transformers_trainer(folder):
    from transformers import Trainer, TrainingArguments

    Trainer(torch.nn.Linear(2, 2), TrainingArguments(folder, report_to=[]))


class Regression(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


def evaluation_before_training(folder, evaluate=True):
    from transformers import Trainer, TrainingArguments

    hvd.init_process_group()
    data = [{"x": torch.ones(2), "labels": torch.ones(1)}] * 4
    arguments = TrainingArguments(folder, max_steps=2, save_strategy="no", report_to=[])
    trainer = Trainer(Regression(2, 1), arguments, train_dataset=data, eval_dataset=data)
    if evaluate:
        trainer.evaluate()
    trainer.train()


def metric(_, **options):
    from torchmetrics import MeanMetric

    mean = MeanMetric(**options)
    mean.update(hvd.rank())
    return mean.compute()


def fresh_accelerate():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("case", "size", "words"),
    [
        (lightning_trainer, 3, r"Lightning's Trainer \(.*tasks.py:\d+\).*strategy=HorovodStrategy"),
        (ddp_on_too_few_devices, 2, r"Lightning's Trainer .*strategy=HorovodStrategy\(\)"),
        (fabric, 2, r"Fabric \(.*test_lonely.py.*init_process_group.*devices=hvd.local_size"),
        (accelerator, 2, r"Accelerator \(.*test_lonely.py.*hvd.init_process_group\(\)"),
        (accelerator_without_cpu, 2, r"Accelerator .*Accelerator\(cpu=True\)"),
        (transformers_trainer, 2, r"transformers Trainer \(.*test_lonely.py.*init_process_group"),
        (evaluation_before_training, 2, r"Trainer's model \(.*test_lonely.py.*eval_on_start"),
        (metric, 3, r"metric MeanMetric \(.*test_lonely.py.*hvd.init_process_group\(\)"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@ranks
def test_the_job_gets_one_warning_with_the_line_to_add(case, size, words, tmp_path):
    fresh_accelerate()
    with notices() as told:
        case(tmp_path)
        case(tmp_path)
    fresh_accelerate()
    assert len(told) == 1 and re.search(words, told[0]) and f"{size} ranks" in told[0], told


@ranks
def test_scripts_that_are_right_get_no_warning(tmp_path):
    fresh_accelerate()
    with notices() as told:
        metric(None, sync_on_compute=False)
        if hvd.rank() == 0:
            metric(None)
            lightning_trainer(None)
        os.environ[lonely.SWITCH] = "0"
        metric(None)
        del os.environ[lonely.SWITCH]
        hvd.init_process_group()
        assert metric(None) == 0.5
        accelerator(None)
        evaluation_before_training(tmp_path, evaluate=False)
    fresh_accelerate()
    assert told == []


@ranks
def test_steady_steps_run_the_librarys_own_code():
    from torchmetrics import MeanMetric, Metric

    hvd.init_process_group()
    mean = MeanMetric()
    assert (Metric.sync.__code__.co_filename == lonely.__file__) == (hvd.rank() == 1)
    for step in range(40):
        mean(step)
    assert Metric.sync.__code__.co_filename.endswith("torchmetrics/metric.py")


# What is under test is the launcher's part and the import, for which a small stand-in will do.
STAND_IN = "class Metric:\n    def sync(self): pass\n"
SCRIPT = """
import sys
from torchmetrics.metric import Metric
Metric().sync()
print("trained", "hvdp" in sys.modules, file=sys.stderr)
import hvdp.core.runtime
hvdp.core.runtime.init()
Metric().sync()
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "torchmetrics").mkdir()
    (tmp_path / "torchmetrics/__init__.py").touch()
    (tmp_path / "torchmetrics/metric.py").write_text(STAND_IN)
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


@pytest.mark.parametrize("flags", [(), ("--mpi",)], ids=str)
def test_horovodrun_warns_a_script_that_has_not_imported_hvdp(script, flags):
    done = run_command(horovodrun("-np", 2, *flags, sys.executable, script))
    assert done.returncode == 0 and done.stderr.count("does not know") == 1, done.stderr
    assert re.search(r"(?s)train.py:4\) does not know.*\[1\]<stderr>:trained False", done.stderr)


def test_importing_hvdp_patches_nothing_and_one_rank_is_not_lonely(script):
    check = "import hvdp.core.runtime as r, torchmetrics.metric as m; sync = m.Metric.sync; "
    check += "assert not hasattr(sync, '__wrapped__')"
    variables = {"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2"}
    assert (
        run_command([sys.executable, "-c", check], env=variables, cwd=script.parent).returncode == 0
    )
    done = run_command(horovodrun("-np", 1, sys.executable, script))
    assert done.returncode == 0 and "does not know" not in done.stderr, done.stderr
