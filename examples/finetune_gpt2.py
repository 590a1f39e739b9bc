"""Fine-tunes distilgpt2 with LAMB, a warm-up, gradient accumulation and compression.

    pip install transformers
    horovodrun -np 2 python examples/finetune_gpt2.py [--text FILE] [--checkpoint FILE]

Each paragraph is a sample, so ranks and passes hold different numbers of tokens; `add_count` gives
every token the same weight. Without --text it learns from the Python language reference that ships
with Python.
"""

import argparse
import codecs
import math
import re
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import LinearLR, SequentialLR
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import hvdp.torch as hvd

PADDING = -100  # the label that cross_entropy ignores
COMPRESSORS = {
    "none": hvd.Compression.none,
    "bf16": hvd.Compression.bf16,
    "int8": hvd.Compression.int8(),
    "onebit": hvd.Compression.onebit(),
    "topk": hvd.Compression.topk(0.01),
    "powersgd": hvd.Compression.powersgd(rank=4),
}


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a text file, in UTF-8 or UTF-16")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--compression", choices=COMPRESSORS, default="powersgd")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--batch", type=positive, default=2, help="sequences per rank and pass")
    parser.add_argument("--accumulate", type=positive, default=2, help="passes per step")
    parser.add_argument("--length", type=positive, default=64, help="most tokens per sequence")
    parser.add_argument("--held-out", type=positive, default=25, help="sequences to evaluate on")
    parser.add_argument("--lr", type=float, default=5e-4, help="the rate for one rank and pass")
    parser.add_argument("--checkpoint", type=Path, help="resume from this file, and save to it")
    parser.add_argument("--save-every", type=positive, default=10, help="steps")
    args = parser.parse_args()
    if args.text and not args.text.is_file():
        parser.error(f"--text: there is no file {args.text}")
    if args.checkpoint and not args.checkpoint.parent.is_dir():
        parser.error(f"--checkpoint: there is no folder {args.checkpoint.parent}")
    return args


def read_text(path):
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", "replace").replace("\r\n", "\n")


def load_sequences(args):
    """Sequences to train on, and the text's last ones to evaluate on. Long paragraphs are cut."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    paragraphs = tokenizer(re.split(r"\n\s*\n", read_text(args.text)), verbose=False).input_ids
    pieces = (piece for tokens in paragraphs for piece in torch.tensor(tokens).split(args.length))
    sequences = [piece for piece in pieces if len(piece) > 1]
    if len(sequences) <= args.held_out:
        raise SystemExit(
            f"The text has {len(sequences)} sequences, and {args.held_out} are held out. "
            "Give a longer text, or lower --held-out or --length."
        )
    return sequences[: -args.held_out], sequences[-args.held_out :]


def summed_loss(model, sequences):
    """The loss summed over the predicted tokens, and their number."""
    batch = pad_sequence(sequences, batch_first=True, padding_value=PADDING).to(model.device)
    # Padding follows the text, so a causal model needs no mask to ignore it.
    logits = model(batch[:, :-1].clamp(min=0)).logits
    loss = cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="sum")
    return loss, sum(len(sequence) - 1 for sequence in sequences)


def mean_loss(total, tokens):
    """Over the tokens of all ranks."""
    return hvd.average_metrics(total / max(tokens, 1), weight=tokens)


@torch.no_grad()
def perplexity(model, sequences):
    model.eval()
    results = [summed_loss(model, [sequence]) for sequence in hvd.shard(sequences)]
    model.train()
    return math.exp(mean_loss(sum(loss for loss, _ in results), sum(n for _, n in results)))


def say(text):
    if hvd.rank() == 0:
        print(text, flush=True)


def resume(path, model, optimizer, schedule):
    """Only rank 0 needs the file. Returns the number of steps done."""
    if hvd.rank() == 0 and path and path.exists():
        saved = torch.load(path, map_location="cpu")
        for part, state in zip((model, optimizer, schedule), saved, strict=True):
            part.load_state_dict(state)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    schedule.load_state_dict(hvd.broadcast_object(schedule.state_dict()))
    return schedule.last_epoch


def save(path, model, optimizer, schedule):
    optimizer.consolidate_state_dict()  # all ranks call this, for the sake of their residuals
    if hvd.rank() == 0:
        partial = path.with_name(path.name + ".partial")
        torch.save([part.state_dict() for part in (model, optimizer, schedule)], partial)
        partial.replace(path)


def main():
    args = parse_arguments()
    hvd.init()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    training, held_out = load_sequences(args)
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device)

    optimizer = hvd.DistributedOptimizer(
        hvd.LAMB(model.parameters(), args.lr, weight_decay=0.01),
        model.named_parameters(),
        compression=COMPRESSORS[args.compression],
        backward_passes_per_step=args.accumulate,
    )
    rising = max(args.steps // 5, 1)
    warmup = hvd.ScaledWarmup(optimizer, rising, hvd.size() * args.accumulate, rule="sqrt")
    decay = LinearLR(optimizer, 1, 0, max(args.steps - rising, 1))
    schedule = SequentialLR(optimizer, [warmup, decay], [rising])
    done = resume(args.checkpoint, model, optimizer, schedule)

    say(f"Held-out perplexity after {done} steps: {perplexity(model, held_out):.2f}")
    for step in range(done, args.steps):
        torch.manual_seed(step * hvd.size() + hvd.rank())  # each rank draws batches of its own
        optimizer.zero_grad()
        total, tokens = 0.0, 0
        for rows in torch.randint(len(training), (args.accumulate, args.batch)):
            loss, count = summed_loss(model, [training[row] for row in rows])
            optimizer.add_count(count)
            loss.backward()
            total, tokens = total + loss.item(), tokens + count
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        say(f"step {step + 1}: loss {mean_loss(total, tokens):.3f}")
        if args.checkpoint and ((step + 1) % args.save_every == 0 or step + 1 == args.steps):
            save(args.checkpoint, model, optimizer, schedule)
    if done < args.steps:
        say(f"Held-out perplexity after {args.steps} steps: {perplexity(model, held_out):.2f}")


if __name__ == "__main__":
    main()
