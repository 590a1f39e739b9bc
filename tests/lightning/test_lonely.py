"""A trainer that would train alone is refused, and a metric gets one notice."""

import os
import pickle
import re
import sys

import pytest
import torch

import hvdp.torch as hvd
from hvdp import lonely
from tests.backend.support import gloo_on_loopback, training_separately
from tests.harness import horovodrun, run_command
from tests.lightning.support import notices, ranks

pytestmark = pytest.mark.xdist_group("trainers")


def lightning_trainer(_):
    from tests.lightning import tasks

    tasks.fit(tasks.Task, None, max_epochs=1, limit_val_batches=0)


def ddp_on_too_few_devices(_):
    from tests.lightning import tasks

    os.environ["LOCAL_RANK"] = "0"  # as on hosts with one rank each
    trainer = tasks.trainer("ddp", max_epochs=1, plugins=[tasks.LightningEnvironment()])
    trainer.fit(tasks.Task(), tasks.loaders(alone=True)[1])


def fabric(_):
    from tests.lightning import tasks

    tasks.L.Fabric(plugins=tasks.LightningEnvironment()).setup(tasks.mlp())


def accelerator(_):
    from accelerate import Accelerator

    return Accelerator().num_processes


def accelerator_without_cpu(_):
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

    data = [{"x": torch.ones(2), "labels": torch.ones(1)}] * 4
    arguments = TrainingArguments(folder, max_steps=2, save_strategy="no", report_to=[])
    trainer = Trainer(Regression(2, 1), arguments, train_dataset=data, eval_dataset=data)
    if evaluate:
        trainer.evaluate()
    if evaluate and hvd.rank() == 0:  # it would wait for rank 1, which is refused
        return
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
    ("case", "has_group", "words"),
    [
        (lightning_trainer, False, r"Lightning's Trainer .* 2 ranks.*strategy=HorovodStrategy"),
        (ddp_on_too_few_devices, True, r"Lightning's Trainer .*strategy=HorovodStrategy\(\)"),
        (fabric, False, r"Fabric .*init_process_group.*devices=hvd.local_size"),
        (accelerator, False, r"Accelerate.*hvd.init_process_group\(\)"),
        (accelerator_without_cpu, True, r"Accelerate.*Accelerator\(cpu=True\)"),
        (transformers_trainer, False, r"transformers Trainer.*init_process_group"),
        (evaluation_before_training, True, r"left DDP out.*eval_on_start"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@ranks
def test_a_lonely_trainer_is_refused_with_the_line_to_add(case, has_group, words, tmp_path):
    fresh_accelerate()
    if has_group:
        hvd.init_process_group()
    else:  # as under mpirun or srun
        for name in (*lonely.PLACE, "MASTER_ADDR", "TORCHELASTIC_RUN_ID"):
            del os.environ[name]
    if hvd.rank() == 1:
        with pytest.raises(RuntimeError, match=f"{words}.*{lonely.SWITCH}=0") as caught:
            case(tmp_path)
        assert len(str(caught.value)) < 480  # the launcher's last line quotes no more
    elif case is evaluation_before_training:
        case(tmp_path)
    hvd.barrier()
    fresh_accelerate()


@ranks
def test_scripts_that_are_right_are_left_alone(tmp_path):
    from tests.lightning import tasks

    fresh_accelerate()
    with notices() as told:
        metric(None, sync_on_compute=False)
        tasks.trainer(None).predict(tasks.Task(), tasks.loaders(alone=True)[1])
        if hvd.rank() == 0:
            metric(None)
            lightning_trainer(None)
        with training_separately():
            metric(None)
            lightning_trainer(None)
            assert accelerator(None) == 1
        fresh_accelerate()
        hvd.init_process_group()
        assert metric(None) == 0.5 and accelerator(None) == 2
        evaluation_before_training(tmp_path, evaluate=False)
    fresh_accelerate()
    assert told == []


@ranks
def test_trainers_find_the_ranks_of_a_script_that_knows_nothing_of_hvdp(tmp_path):
    from tests.lightning import tasks

    fresh_accelerate()
    with gloo_on_loopback():
        assert accelerator(None) == 2 and torch.distributed.get_backend() == "gloo"
        evaluation_before_training(tmp_path, evaluate=False)
        (trainer := tasks.trainer("ddp", devices=2)).fit(tasks.Task(), *tasks.loaders(alone=False))
    hvd.check_replicas(trainer.lightning_module)
    fresh_accelerate()


@ranks
def test_an_optimizer_that_a_pickle_has_unwrapped_must_be_wrapped_again():
    model = torch.nn.Linear(2, 1)
    mine = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
    pickle.loads(pickle.dumps(mine)).step()  # a copy for this rank's own use
    model, optimizer = hvd.allgather_object((model, mine))[1 - hvd.rank()]
    if hvd.rank() == 1:
        with pytest.raises(RuntimeError, match=r"undone its wrapping.*hvd.DistributedOptimizer"):
            optimizer.step()
    hvd.DistributedOptimizer(optimizer, model.named_parameters())
    hvd.broadcast_parameters(model, 0)
    model(torch.full((2,), 1.0 + hvd.rank())).backward()
    optimizer.step()
    hvd.check_replicas(model)


@ranks
def test_the_check_leaves_a_compiled_step_whole():
    from torch._dynamo.testing import CompileCounter

    (weight := torch.zeros(2, requires_grad=True)).grad = torch.ones(2)
    counter = CompileCounter()
    torch.compile(torch.optim.SGD([weight], 1.0).step, backend=counter)()
    assert weight.tolist() == [-1, -1] and hvd.allgather_object(counter.frame_count) == [1, 1]


def test_ludwig_finds_the_class_that_it_imports():
    from horovod.torch.optimizer import _DistributedOptimizer

    assert issubclass(_DistributedOptimizer, torch.optim.Optimizer)


@pytest.mark.quick
@ranks
def test_a_metric_gets_one_notice():
    lonely._metric_calls = 0
    with notices() as told:
        assert metric(None) == metric(None) == hvd.rank()
    words = r"metric MeanMetric \(.*test_lonely.py:\d+\).* 2 ranks.*hvd.init_process_group\(\)"
    assert len(told) == 1 and re.search(words, told[0]), told


@ranks
def test_steady_steps_run_the_librarys_own_code():
    from torchmetrics import MeanMetric, Metric

    hvd.init_process_group()
    lonely._metric_calls = 0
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


def test_a_lonely_trainer_fails_the_job_unless_the_switch_is_set(tmp_path):
    (folder := tmp_path / "lightning_fabric").mkdir()
    (folder / "__init__.py").touch()
    fabric = "class Fabric:\n    global_rank, world_size = 0, 1\n    def setup(self): pass\n"
    (folder / "fabric.py").write_text(fabric)
    code = "from lightning_fabric.fabric import Fabric; Fabric().setup()"
    command = horovodrun("-np", 2, sys.executable, "-c", code)
    done = run_command(command, cwd=tmp_path)
    assert done.returncode == 1
    assert re.search(r"the job failed: rank 1 .*Fabric does not know.*launch\(\)", done.stderr)
    assert run_command(command, cwd=tmp_path, env={lonely.SWITCH: "0"}).returncode == 0
