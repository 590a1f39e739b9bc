"""Accelerate, the Trainer of transformers and torchmetrics, against the same in one process."""

import contextlib
import copy
import os
import re
import signal

import pytest
import torch
import torch.distributed as dist

import hvdp.torch as hvd
from tests.backend.support import (
    Net,
    in_group,
    loss_of,
    on_group,
    same_weights,
    sgd,
    training_separately,
)
from tests.elastic.support import forgetting_signals
from tests.harness import on_ranks, run_example

pytestmark = pytest.mark.xdist_group("trainers")

RANKS = 3


@contextlib.contextmanager
def fresh_accelerate():
    """Accelerate keeps its idea of the job in globals, and these processes serve many jobs."""
    from accelerate.state import AcceleratorState, GradientState

    try:
        yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


@fresh_accelerate()
def with_accelerate(folder, compression):
    from accelerate import Accelerator

    rows = torch.randn(8 * 2 * RANKS, 70, generator=torch.Generator().manual_seed(0))

    def start():
        accelerator, model = Accelerator(gradient_accumulation_steps=2), Net()
        loaders = (torch.utils.data.DataLoader(part, 2) for part in (rows, rows[:11]))
        model, optimizer, *loaders = accelerator.prepare(model, sgd(model.parameters()), *loaders)
        hook = compression and hvd.register_comm_hook(model, optimizer, compression)
        return accelerator, model, optimizer, hook, *loaders

    def epoch():
        for values in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, values))
                optimizer.step()
                optimizer.zero_grad()

    accelerator, model, optimizer, hook, loader, _ = start()
    assert accelerator.num_processes == RANKS and dist.get_backend() == "hvdp"
    epoch()
    if hook:
        hook.consolidate_state_dict()
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    epoch()
    uninterrupted = model
    accelerator, model, optimizer, _, loader, held_out = start()
    accelerator.load_state(folder)
    epoch()
    same_weights(model, uninterrupted, 1e-6 if compression is None else 0)

    expected = Net()
    plain = sgd(expected.parameters())
    for values in rows.split(2 * 2 * RANKS) * 2:
        plain.zero_grad()
        loss_of(expected, values).backward()
        plain.step()
    with torch.no_grad():
        outputs = torch.cat([accelerator.gather_for_metrics(model(each)) for each in held_out])
        return (outputs - expected(rows[:11])).abs().max().item()


def test_accelerate_trains_evaluates_saves_and_resumes(tmp_path):
    assert max(on_group(RANKS, with_accelerate, tmp_path, None)) < 1e-5


def test_accelerate_resumes_exactly_with_a_comm_hook(tmp_path):
    assert min(on_group(RANKS, with_accelerate, tmp_path, hvd.Compression.onebit())) > 1e-3


def tiny_gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 70, "n_positions": 16, "n_embd": 64, "n_layer": 1, "n_head": 2}
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))


@fresh_accelerate()
def with_the_trainer(folder, rows, resume=None, **options):
    """The weights and the evaluation's loss. The sequences have different numbers of labels."""
    import transformers

    from hvdp.torch.trainer import Trainer

    tokens = torch.randint(70, (48, 8), generator=torch.Generator().manual_seed(0))
    data = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) > 1 + at % 7, -100)}
        for at, row in enumerate(tokens)
    ]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=rows,
        per_device_eval_batch_size=rows,
        gradient_accumulation_steps=2,
        max_steps=4,
        save_steps=2,
        optim="sgd",
        learning_rate=0.3,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = (Trainer if options else transformers.Trainer)(
        tiny_gpt(), arguments, train_dataset=data, eval_dataset=data[: 4 * RANKS], **options
    )
    if options:
        trainer.evaluate()  # after which transformers' own Trainer leaves DDP out
    trainer.train(resume and str(resume))
    return trainer.model.state_dict(), trainer.evaluate()["eval_loss"]


def trainer_runs(folder):
    with training_separately():
        expected = with_the_trainer(folder / f"alone-{os.getpid()}", 2 * RANKS)

    @in_group
    def together():
        whole = with_the_trainer(folder / "whole", 2)
        resumed = with_the_trainer(folder / "resumed", 2, folder / "whole/checkpoint-2")
        ours = with_the_trainer(folder / "ours", 2, compression=None)
        for result in (whole, resumed, ours):
            torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-5)

        codec = {"compression": hvd.Compression.powersgd(rank=8)}
        coded = with_the_trainer(folder / "coded", 2, **codec)
        assert 1e-4 < abs(coded[1] - expected[1]) < 0.05
        resumed = with_the_trainer(folder / "more", 2, folder / "coded/checkpoint-2", **codec)
        torch.testing.assert_close(resumed, coded, rtol=0, atol=0)

    together()


def test_the_trainer_trains_evaluates_saves_and_resumes_with_and_without_a_codec(tmp_path):
    on_ranks(RANKS, trainer_runs, tmp_path, init=False)


class Tagger(torch.nn.Embedding):
    """Its `forward` takes no further keywords, so transformers counts no labels for it."""

    def forward(self, input_ids, labels):
        scores = super().forward(input_ids).transpose(1, 2)
        return {"loss": torch.nn.functional.cross_entropy(scores, labels)}


def plain_means(folder):
    """Against a loop on the joined batches. Some of a rank's batches have no label at all."""
    import transformers

    from hvdp.torch.trainer import Trainer

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=30, intermediate_size=8, **sizes, **no_dropout)
    tokens = torch.randint(1, 30, (4 * RANKS, 5))
    tags = (tokens % 2).masked_fill(torch.arange(5) >= torch.arange(4 * RANKS)[:, None] // 2, -100)
    for model, labels, passes in [
        (transformers.BertForSequenceClassification(config), tokens[:, 0] % 2, 1),
        (transformers.BertForTokenClassification(config), tags, 2),
        (Tagger(30, 2), tags, 1),
    ]:
        expected = copy.deepcopy(model.double())
        optimizer, losses = torch.optim.SGD(expected.parameters(), 0.3), []
        for _ in range(3):
            optimizer.zero_grad()
            (loss := expected(input_ids=tokens, labels=labels)["loss"]).backward()
            losses.append(loss.item())
            optimizer.step()
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=4 // passes,
            per_device_eval_batch_size=4,
            gradient_accumulation_steps=passes,
            train_sampling_strategy="sequential",
            max_steps=3,
            optim="sgd",
            learning_rate=0.3,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_strategy="no",
            disable_tqdm=True,
        )
        data = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
        with fresh_accelerate():
            trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
            assert abs(trainer.train().training_loss - sum(losses) / 3) < 1e-5
            same_weights(model, expected, 1e-9)
            loss = expected(input_ids=tokens, labels=labels)["loss"]
            assert abs(trainer.evaluate()["eval_loss"] - loss) < 1e-6


def test_the_trainer_gives_one_processes_result_for_a_loss_that_is_a_plain_mean(tmp_path):
    on_group(RANKS, plain_means, tmp_path)


def tagging(folder, model, data, rows=2, **options):
    import transformers

    from hvdp.torch.trainer import Trainer

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=rows,
        gradient_accumulation_steps=2,
        max_steps=5,
        save_strategy="no",
        learning_rate=0.1,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    return Trainer(model, arguments, train_dataset=data, **options)


def tags(count):
    tokens = torch.randint(30, (count, 5), generator=torch.Generator().manual_seed(0))
    labels = (tokens % 2).masked_fill(torch.arange(5) > torch.arange(count)[:, None] % 4, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def evaluation(folder):
    torch.manual_seed(0)
    model = Tagger(30, 2)
    for count, kind in ((1, list), (7, list), (9, list), (11, list), (12, list), (10, Stream)):
        data = tags(count)
        batches = torch.utils.data.DataLoader(data, 2 * RANKS)
        expected = sum(model(**each)["loss"].item() * len(each["labels"]) for each in batches)
        with fresh_accelerate():
            found = tagging(folder, model, None).evaluate(kind(data))["eval_loss"]
        assert found == pytest.approx(expected / count, rel=1e-5), count


def test_the_trainers_evaluation_counts_each_sample_once(tmp_path):
    on_group(RANKS, evaluation, tmp_path)


def stopping(folder):
    import transformers

    class Signal(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if (state.global_step, hvd.rank()) == (1, 2):
                signal.raise_signal(signal.SIGTERM)

    @fresh_accelerate()
    def train(resume=None, **options):
        torch.manual_seed(0)
        codec = hvd.Compression.onebit(min_elements=8)
        trainer = tagging(folder, Tagger(30, 2), tags(18), compression=codec, **options)
        trainer.train(resume)
        return trainer.model.weight.tolist()

    with forgetting_signals():
        whole = train()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        with pytest.raises(SystemExit, match="143"):
            train(callbacks=[Signal()])
    assert os.listdir(folder) == ["checkpoint-2"]
    assert train(resume=True) == whole


def test_after_sigterm_to_one_rank_the_trainer_saves_exits_and_resumes_exactly(tmp_path):
    on_group(RANKS, stopping, tmp_path)


def metrics():
    import torchmetrics

    generator = torch.Generator().manual_seed(0)
    scores, labels = torch.rand(31, generator=generator), torch.arange(31) % 2
    for kind in (
        torchmetrics.classification.BinaryAccuracy,
        torchmetrics.classification.BinaryAUROC,
    ):
        mine = torch.arange(31).split([3, 17, 11])[hvd.rank()]
        metric, resumed, alone = kind(), kind(), kind(sync_on_compute=False)
        metric.update(scores[mine[:2]], labels[mine[:2]])
        metric.persistent(True)
        resumed.load_state_dict(metric.state_dict())
        resumed.update(scores[mine[2:]], labels[mine[2:]])
        alone.update(scores, labels)
        torch.testing.assert_close(resumed.compute(), alone.compute())


def test_torchmetrics_covers_all_ranks_and_resumes():
    on_group(RANKS, metrics)


@fresh_accelerate()
def example(*arguments):
    try:
        return run_example("transformers_trainer.py", *arguments)
    finally:
        dist.destroy_process_group()


def make_model_folder(folder):
    """A tiny model, with a tokenizer that knows single characters."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    letters = {letter: at for at, letter in enumerate("? .,abcdefghijklmnopqrstuvwxyz")}
    tokenizer = Tokenizer(models.BPE(letters, [], unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="?").save_pretrained(folder)
    tiny_gpt().save_pretrained(folder)


def test_the_example_learns_and_resumes(tmp_path):
    on_ranks(RANKS, lambda: hvd.rank() or make_model_folder(tmp_path / "model"))
    common = ["--model", tmp_path / "model", "--output", tmp_path / "run", "--length", 16]
    common += ["--lr", 0.003, "--compression", "powersgd", "--steps"]
    first, second = (on_ranks(RANKS, example, *common, steps, init=False)[0] for steps in (6, 8))
    before, after = map(float, re.findall(r"perplexity.*: ([\d.]+)", first))
    assert after < 0.8 * before
    assert "Resuming" in second and (tmp_path / "run/checkpoint-8").is_dir()
