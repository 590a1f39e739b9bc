"""Fine-tunes distilgpt2 with the Trainer of transformers, on hvdp's backend.

    pip install transformers accelerate
    horovodrun -np 2 python examples/transformers_trainer.py [--compression powersgd]

It learns from the Python language reference that ships with Python, and resumes from the last
checkpoint in --output. The lines that name hvdp are all that a script for one process lacks.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

import hvdp.torch as hvd
from hvdp.torch.trainer import Trainer

COMPRESSORS = {
    "none": None,
    "bf16": hvd.Compression.bf16,
    "onebit": hvd.Compression.onebit(),
    "powersgd": hvd.Compression.powersgd(rank=4),
}
HELD_OUT = 24


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", type=Path, default="trainer-run", help="for checkpoints")
    parser.add_argument("--compression", choices=COMPRESSORS, default="none")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2, help="paragraphs per rank and step")
    parser.add_argument("--length", type=int, default=64, help="the most tokens of a paragraph")
    parser.add_argument("--lr", type=float, default=1e-4)
    return parser.parse_args()


def main():
    args = parse_arguments()
    hvd.init_process_group("hvdp")  # hvdp: before TrainingArguments, which looks for other ranks

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    texts = (" ".join(each.split()) for each in "\n\n".join(topics.values()).split("\n\n"))
    paragraphs = list(dict.fromkeys(text for text in texts if len(text) > 100))
    tokens = tokenizer(paragraphs, truncation=True, max_length=args.length).input_ids
    data = [{"input_ids": each} for each in tokens]

    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(args.model),
        TrainingArguments(
            args.output,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch,
            per_device_eval_batch_size=args.batch,
            learning_rate=args.lr,
            logging_steps=5,
            save_steps=10,
            save_total_limit=1,
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
        ),
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=data[:-HELD_OUT],
        eval_dataset=data[-HELD_OUT:],
        compression=COMPRESSORS[args.compression],  # hvdp
    )

    def report(when):
        perplexity = math.exp(trainer.evaluate()["eval_loss"])
        if trainer.is_world_process_zero():
            print(f"Held-out perplexity {when}: {perplexity:.2f}", flush=True)

    checkpoint = get_last_checkpoint(args.output) if args.output.is_dir() else None
    if checkpoint is None:
        report("before training")
    elif trainer.is_world_process_zero():
        print(f"Resuming from {checkpoint}")
    trainer.train(checkpoint)
    report(f"after {trainer.state.global_step} steps")


if __name__ == "__main__":
    main()
