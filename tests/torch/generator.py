"""Seeded random training loops, judged by one process that does the work of all ranks.

The tests run a few seeds. For more: `python -m tests.torch.generator FIRST LAST`, perhaps with
`--shard-gradients`.
"""

import contextlib
import dataclasses
import random
import sys
import time
import warnings

import torch
from torch import nn

import hvdp.torch as hvd
from hvdp.core import runtime
from tests.harness import on_ranks
from tests.torch.loops import World, late_gathers, overlap

STEPS = 5
JOBS = [(2, ()), (3, ()), (4, ()), (3, ("-H", "localhost:2,127.0.0.1:1"))]
"""Numbers of ranks and launcher flags; the last job has shared memory and a network."""


class Halved:
    compress = staticmethod(lambda tensor: (tensor / 2, None))
    decompress = staticmethod(lambda tensor, _: tensor * 2)


COMPRESSORS = {
    "none": (lambda: hvd.Compression.none, 1e-9),
    "pair": (lambda: Halved, 1e-9),
    "codec": (lambda: hvd.Compression.topk(1, min_elements=1), 1e-5),
    "fp16": (lambda: hvd.Compression.fp16, 5e-3),
}


class Tagged(nn.Parameter):
    """A subclass, as libraries make to attach facts to a parameter."""


class Network(nn.Module):
    """With tied, strided, subclassed and sparse weights, a head for each rank and one for none."""

    def __init__(self, world, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(5, 6, sparse=sparse)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.heads = nn.ModuleList(nn.Linear(6, 2) for _ in range(world.size + 2))
        self.double()
        self.table.to(world.sparse_device if sparse else world.device)
        self.layers.to(world.device)
        self.heads.to(world.device)
        self.layers[2].weight = self.layers[1].weight
        self.layers[0].weight.data = self.layers[0].weight.data.T.contiguous().T
        self.layers[3].bias = Tagged(self.layers[3].bias.detach())

    def forward(self, x, rank, head, fail_at=None):
        x = x + self.table(torch.tensor([rank, 0, 0, 4]).to(self.table.weight.device)).to(x.device)
        for depth, layer in enumerate(self.layers):
            if depth == fail_at:
                x.register_hook(out_of_memory)
            x = layer(x).tanh()
        return self.heads[head](x)


def out_of_memory(_):
    time.sleep(0.01)  # lets the buckets that have started run
    raise MemoryError


@dataclasses.dataclass
class Failure:
    at_pass: int
    depth: int
    then: str
    """'retry' or 'skip' after clearing the gradients, or 'go on' with what the pass has left."""
    clear: str


@dataclasses.dataclass
class Step:
    clear: str
    preset: bool
    """Whether each rank sets some gradients before its backward passes."""
    source: str
    own_heads: bool
    failures: dict
    idle: set
    synchronize: bool
    edit: str
    state: str


@dataclasses.dataclass
class Plan:
    op: int
    compressor: str
    bucket_bytes: int
    overlapped: bool
    passes: int
    accumulation: str
    sharded: bool
    sparse: bool
    adam: bool
    hook: str
    steps: list
    scattered: bool = False


CLEARS = ["optimizer", "optimizer in place", "model", "model in place"]
BY_HAND = ["assign", "copy", "copy to data", "assign data"]
SHARED_EDITS = ["", "", "norm", "value", "replace", "scale data", "drop one", "one element"]
OWN_EDITS = ["add own", "add own to data", "replace by own"]


def make_plan(seed, size, scattered=False, on_gpu=False):
    pick = random.Random(seed)
    sharded = pick.random() < 0.25 or scattered
    sparse = not sharded and pick.random() < 0.25
    compressor = pick.choice(["none", "none", "fp16"] if scattered else ["none", *COMPRESSORS])
    passes = pick.choice([1, 1, 2, 3])
    plan = Plan(
        op=pick.choice([hvd.Average, hvd.Sum]),
        compressor=compressor,
        bucket_bytes=pick.choice([1, 200, 700, 1 << 20]),
        overlapped=pick.random() < 0.6,
        passes=passes,
        accumulation=pick.choice(["declared", "no_sync", "undeclared"]),
        sharded=sharded,
        sparse=sparse,
        adam=not sparse and compressor != "fp16" and pick.random() < 0.4,
        hook=pick.choice(["", "", "", "clamp", "read on rank 0"]) if passes == 1 else "",
        steps=[],
    )
    plan.steps = [make_step(pick, plan, size) for _ in range(STEPS)]
    for step in plan.steps if on_gpu else ():
        if step.edit.startswith("add own"):  # on a GPU, a change in place is taken to be shared
            step.edit = "replace by own"
            step.synchronize = True
        if (plan.op, step.clear, step.source) == (hvd.Sum, "keep", "copy to data"):
            step.source = "copy"  # on a GPU it is refused, since it looks like a changed sum
    if scattered:  # nearly every random step falls back, so ordinary ones come between them
        plan.scattered = True
        plan.steps = [each for step in plan.steps for each in (ordinary_step(pick), step)]
    return plan


def ordinary_step(pick):
    own_heads, edit = pick.random() < 0.3, pick.choice(["", "sharded norm"])
    return Step(pick.choice(CLEARS), False, "backward", own_heads, {}, set(), False, edit, "")


def make_step(pick, plan, size):
    def some_ranks(chance):
        count = pick.choice([1, 1, 1, 2, size]) if pick.random() < chance else 0
        return pick.sample(range(size), count)

    step = Step(
        clear=pick.choice([*CLEARS, *CLEARS, "keep", "halve"]),
        preset=pick.random() < 0.15,
        source=pick.choice(["backward"] * 10 + BY_HAND + ["penalty"]),
        own_heads=pick.random() < 0.3,
        failures={},
        idle=set(),
        synchronize=pick.random() < 0.3,
        edit=pick.choice(SHARED_EDITS + OWN_EDITS * (plan.op == hvd.Average)),
        state=pick.choice([""] * 8 + ["clear", "swap"]),
    )
    is_cleared = step.clear in CLEARS
    # Under Sum, only optimizer.zero_grad() tells hvdp that what comes next is a rank's own.
    step.preset &= is_cleared and (plan.op != hvd.Sum or step.clear.startswith("optimizer"))
    if step.source != "backward" and (plan.hook or plan.sparse or plan.passes > 1):
        step.source = "backward"
    if step.source == "penalty":
        step.own_heads, step.preset, step.clear = False, False, "model"
    if step.source == "backward" and plan.hook != "clamp":
        for rank in some_ranks(0.5):
            then = pick.choice(["retry", "skip", "go on"]) if is_cleared else "go on"
            where = (pick.randrange(plan.passes), pick.randrange(4))
            step.failures[rank] = Failure(*where, then, pick.choice(CLEARS))
        if plan.passes == 1 or plan.accumulation != "undeclared":
            step.idle = set(some_ranks(0.15))
    if plan.op == hvd.Sum and step.clear == "halve":  # without a pass, that is refused as ambiguous
        step.idle = set()
    # A rank that is short of passes must get the reduced gradients before the loop changes them.
    is_odd = bool(step.idle or step.failures)
    step.synchronize |= bool(step.edit) and (step.source in BY_HAND or is_odd)
    return step


def may_abort(plan, step):
    """A pass that was reduced already cannot be taken back."""
    return plan.accumulation == "undeclared" and plan.passes > 1 and bool(step.failures)


class Loop:
    """One rank's part of a plan or, in the judge, that of all ranks in turn."""

    def __init__(self, world, plan):
        self.world, self.plan = world, plan
        self.model = Network(world, plan.sparse)
        self.params = list(self.model.parameters())
        self.dense = self.params[1:]
        momentum = 0 if plan.sparse else 0.5
        optimizer = (
            torch.optim.Adam(self.params, 0.01, eps=1e-2)
            if plan.adam
            else torch.optim.SGD(self.params, 0.05, momentum)
        )
        self.optimizer = world.wrap(
            optimizer,
            self.model,
            op=plan.op,
            compression=COMPRESSORS[plan.compressor][0](),
            backward_passes_per_step=plan.passes if plan.accumulation == "declared" else 1,
            shard_optimizer=plan.sharded,
            shard_gradients=plan.scattered,
        )
        # Each rank's loss and gradients count for 1/N, which op=Average sees to by itself.
        self.share = 1 if world.distributed and plan.op == hvd.Average else 1 / world.size
        self.add_hooks()

    def add_hooks(self):
        def clamp(param):
            param.grad.clamp_(-0.03, 0.03)

        for param in self.model.layers.parameters():
            if self.plan.hook == "clamp":
                param.register_post_accumulate_grad_hook(clamp)
            elif self.plan.hook and 0 in self.world.ranks:
                param.register_post_accumulate_grad_hook(lambda param: None)

    def loss(self, number, step, rank, at_pass=0, fail_at=None):
        x, y = self.world.shard(10 * number + at_pass, rank)
        out = self.model(x, rank, 1 + rank if step.own_heads else 0, fail_at)
        return (out - y).square().mean() * self.share

    def joined_loss(self, number, step):
        return sum(self.loss(number, step, rank) for rank in self.world.ranks)

    def own_term(self, param, ranks):
        return sum(torch.full_like(param, 0.01 * (rank + 1) * self.share) for rank in ranks)

    def clear(self, how):
        if how in CLEARS:
            who = self.optimizer if how.startswith("optimizer") else self.model
            who.zero_grad(set_to_none=not how.endswith("in place"))
        for param in self.params if how == "halve" else ():
            if param.grad is not None:
                param.grad.mul_(0.5)

    def preset(self, ranks):
        for param in self.dense[:3]:
            if param.grad is None:
                param.grad = torch.zeros_like(param)
            param.grad.add_(self.own_term(param, ranks))

    def run_passes(self, number, step, rank, failure, weight=1):
        """Gives up after a pass that fails, unless the failure says to go on."""
        for at_pass in range(self.plan.passes):
            is_local = self.plan.accumulation == "no_sync" and at_pass < self.plan.passes - 1
            depth = failure.depth if failure and failure.at_pass == at_pass else None
            try:
                with self.optimizer.no_sync() if is_local else contextlib.nullcontext():
                    (self.loss(number, step, rank, at_pass, depth) * weight).backward()
            except MemoryError:
                if failure.then != "go on":
                    return

    def backward(self, number, step, rank):
        failure = None if rank in step.idle else step.failures.get(rank)
        is_thrown_away = failure and failure.then != "go on"
        if step.preset and (self.world.distributed or not is_thrown_away):
            self.preset([rank])
        if is_thrown_away and self.world.distributed:
            self.run_passes(number, step, rank, failure)
            self.clear(failure.clear)
        elif is_thrown_away and failure.clear.endswith("in place"):
            self.run_passes(number, step, rank, failure, weight=0)  # leaves zeros, not None
            if step.preset:
                self.preset([])
        if rank not in step.idle and not (is_thrown_away and failure.then == "skip"):
            self.run_passes(number, step, rank, None if is_thrown_away else failure)

    def set_by_hand(self, number, step):
        grads = torch.autograd.grad(self.joined_loss(number, step), self.params, allow_unused=True)
        for param, grad in zip(self.params, grads, strict=True):
            if grad is None or param.grad is None or step.source == "assign":
                param.grad = grad
            elif step.source == "assign data":
                param.grad.data = grad
            else:
                (param.grad if step.source == "copy" else param.grad.data).copy_(grad)

    def penalise_gradients(self, number, step):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.joined_loss(number, step).backward(create_graph=True)
        sum(0.1 * p.grad.square().sum() for p in self.params if p.grad is not None).backward()
        for param in self.params:
            if param.grad is not None:
                param.grad.detach_()

    @torch.no_grad()
    def edit(self, how):
        used = [param for param in self.dense if param.grad is not None]
        if how == "sharded norm":
            clip = getattr(self.optimizer, "clip_grad_norm_", None)
            clip(0.1) if clip else nn.utils.clip_grad_norm_(self.params, 0.1)
        if how == "norm":
            nn.utils.clip_grad_norm_(used, 0.1)
        for param in used[:1] if how in ("drop one", "one element") else used:
            if how == "value":
                param.grad.clamp_(-0.02, 0.02)
            elif how == "replace":
                param.grad = param.grad.tanh()
            elif how == "scale data":
                param.grad.data.mul_(0.7)
            elif how == "drop one":
                param.grad = None
            elif how == "one element":
                param.grad[(0, 1)[-param.ndim :]] = 0.5
            elif how == "replace by own":
                param.grad = self.own_term(param, self.world.ranks)
            elif how in OWN_EDITS:
                grad = param.grad if how == "add own" else param.grad.data
                grad.add_(self.own_term(param, self.world.ranks))

    def swap(self):
        self.model.zero_grad()
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            self.model.heads.load_state_dict(self.model.heads.state_dict())
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        self.optimizer.zero_grad()

    def step(self, number, step):
        if step.state == "clear":
            self.optimizer.state.clear()
        elif step.state == "swap":
            self.swap()
        self.clear(step.clear)
        # If every rank throws its gradients away, the zeros from the last step go too.
        thrown = [each for rank, each in step.failures.items() if rank not in step.idle]
        to_none = [each for each in thrown if each.then != "go on" and "place" not in each.clear]
        if len(to_none) == self.world.size and not self.world.distributed:
            self.model.zero_grad()
        if step.source in BY_HAND:
            self.set_by_hand(number, step)
        elif step.source == "penalty":
            self.penalise_gradients(number, step)
        elif self.plan.hook == "clamp":
            self.preset(self.world.ranks) if step.preset else None
            self.joined_loss(number, step).backward()
        else:
            for rank in self.world.ranks:
                self.backward(number, step, rank)
        if step.synchronize:
            self.optimizer.synchronize()
        self.edit(step.edit)
        self.optimizer.step()

    def weights(self):
        return torch.cat([param.detach().flatten().cpu() for param in self.params])


@late_gathers()
def on_one_rank(seed, scattered, place=None):
    """The weights after each step, or the error with which it was aborted."""
    plan, engine = make_plan(seed, hvd.size(), scattered, bool(place)), runtime.engine()
    overlap(plan.overlapped)
    engine.settings = dataclasses.replace(
        engine.settings, bucket_bytes=plan.bucket_bytes, local_bucket_bytes=0, gpu_bucket_bytes=0
    )
    loop, history = Loop(World(hvd.size(), hvd.rank(), place() if place else "cpu"), plan), []
    for number, step in enumerate(plan.steps):
        try:
            loop.step(number, step)
            # After an ordinary step, the next one's passes are the first to use the weights.
            history.append(None if scattered and number % 2 == 0 else loop.weights())
        except hvd.StepAbortedError as error:
            history.append(str(error))
    return history


def check_seed(seed, scattered=False):
    """Returns how many steps were aborted."""
    size, flags = JOBS[seed % len(JOBS)]
    flags = JOBS[-1][1] if scattered and size == 3 else flags
    histories = on_ranks(size, on_one_rank, seed, scattered, flags=flags, timeout=60)
    return judge_histories(make_plan(seed, size, scattered), histories)


def judge_histories(plan, histories):
    (history, *others), size = histories, len(histories)
    judge, tolerance = Loop(World(size), plan), COMPRESSORS[plan.compressor][1]
    for number, (step, weights) in enumerate(zip(plan.steps, history, strict=True)):
        where = f"step {number} of {dataclasses.replace(plan, steps=plan.steps[: number + 1][-2:])}"
        theirs = [other[number] for other in others]
        if isinstance(weights, str):
            assert may_abort(plan, step) and theirs == [weights] * len(theirs), weights + where
            judge.optimizer.state.clear() if step.state == "clear" else None
            judge.model.zero_grad()
            continue
        judge.step(number, step)
        if weights is None:
            continue
        assert all(weights.equal(each) for each in theirs), f"The replicas differ in {where}"
        assert (weights - judge.weights()).abs().max() < tolerance, where
    return sum(isinstance(weights, str) for weights in history)


if __name__ == "__main__":
    from tests.torch import generator  # under this name the ranks can import it

    failed = aborted = 0
    if scattered := "--shard-gradients" in sys.argv:
        sys.argv.remove("--shard-gradients")
    seeds = range(int(sys.argv[1]), int(sys.argv[2]) + 1, *map(int, sys.argv[3:]))
    for each in seeds:
        try:
            aborted += generator.check_seed(each, scattered)
        except Exception as error:
            failed += 1
            lines = [line for line in str(error).splitlines() if not line.startswith(" ")]
            print(f"Seed {each} failed:", *dict.fromkeys(lines), sep="\n  ", flush=True)
    print(f"{len(seeds) - failed} passed, {failed} failed; {aborted} steps were aborted")
    sys.exit(bool(failed))
