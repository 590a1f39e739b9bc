"""Fine-tunes distilgpt2 with LAMB, a warm-up, gradient accumulation and compression.

    pip install transformers
    horovodrun -np 2 python examples/finetune_gpt2.py [--text FILE] [--checkpoint FILE]

Without --text it learns from the Python language reference that ships with Python.
"""

import argparse
import codecs
import math
from pathlib import Path

import torch
from torch.optim.lr_scheduler import LinearLR, SequentialLR
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import hvdp.torch as hvd

COMPRESSORS = {
    "none": hvd.Compression.none,
    "bf16": hvd.Compression.bf16,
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
    parser.add_argument("--length", type=positive, default=64, help="tokens per sequence")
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
    """Sequences to train on, and the text's last ones to evaluate on."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(read_text(args.text), verbose=False).input_ids)
    count = len(tokens) // args.length
    if count <= args.held_out:
        raise SystemExit(
            f"The text has {count} sequences of {args.length} tokens, and {args.held_out} are held "
            "out. Give a longer text, or lower --held-out or --length."
        )
    sequences = tokens[: count * args.length].view(count, args.length)
    return sequences[: -args.held_out], sequences[-args.held_out :]


def loss_on(model, batch):
    batch = batch.to(model.device)
    return model(batch, labels=batch).loss


@torch.no_grad()
def perplexity(model, sequences):
    model.eval()
    mine = hvd.shard(sequences)
    losses = [loss_on(model, sequence[None]).item() for sequence in mine]
    model.train()
    return math.exp(hvd.average_metrics(sum(losses) / max(len(mine), 1), weight=len(mine)))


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
        total = 0.0
        for rows in torch.randint(len(training), (args.accumulate, args.batch)):
            loss = loss_on(model, training[rows]) / args.accumulate
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        say(f"step {step + 1}: loss {hvd.average_metrics(total):.3f}")
        if args.checkpoint and ((step + 1) % args.save_every == 0 or step + 1 == args.steps):
            save(args.checkpoint, model, optimizer, schedule)
    if done < args.steps:
        say(f"Held-out perplexity after {args.steps} steps: {perplexity(model, held_out):.2f}")


if __name__ == "__main__":
    main()
