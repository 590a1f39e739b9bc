"""The fine-tuning example, on a tiny GPT-2 that is read from a folder."""

import functools
import re
from unittest import mock

import pytest

import hvdp.torch as hvd
from tests.harness import on_ranks, run_example

pytestmark = pytest.mark.xdist_group("trainers")

finetune = functools.partial(run_example, "finetune_gpt2.py")


def test_it_learns_and_resumes_exactly(tmp_path):
    text, model = tmp_path / "text.txt", tmp_path / "model"
    text.write_text("Größe ist nicht alles.\r\n\r\nAch ja?\r\n\r\n" * 50, encoding="utf-16")

    def run():
        import transformers

        if hvd.rank() == 0:
            transformers.set_seed(0)
            config = transformers.GPT2Config(vocab_size=384, n_embd=64, n_layer=1, n_head=2)
            transformers.GPT2LMHeadModel(config).save_pretrained(model)
            transformers.ByT5Tokenizer().save_pretrained(model)
        hvd.barrier()
        flags = ["--model", model, "--length", 16, "--held-out", 3, "--lr", 0.02, "--steps", 24]
        whole = finetune(*flags, "--text", text)
        flags += ["--checkpoint", tmp_path / "checkpoint", "--save-every", 5]
        losses = [1.0] * 7 + [KeyboardInterrupt]  # one perplexity and six steps
        with (
            mock.patch.object(hvd, "average_metrics", side_effect=losses),
            pytest.raises(KeyboardInterrupt),
        ):
            finetune(*flags, "--text", text)
        with pytest.raises(SystemExit, match="Give a longer text"):
            finetune(*flags, "--text", text, "--held-out", 999)
        return whole, finetune(*flags, "--text", text)

    (whole, resumed), others = on_ranks(2, run)
    before, after = map(float, re.findall(r"perplexity after \d+ steps: ([\d.]+)", whole))
    assert after < before / 5 and not any(others)
    assert "after 5 steps" in resumed and resumed.splitlines()[1:] == whole.splitlines()[6:]
