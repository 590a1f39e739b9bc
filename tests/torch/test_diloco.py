import contextlib
import copy
import gc
import io
import pickle
import sys
import weakref
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import hvdp.torch as hvd
from hvdp.core import runtime
from hvdp.errors import MismatchError
from hvdp.gradients.round import Round
from tests.diloco_rule import simulate
from tests.elastic.support import forgetting_signals
from tests.harness import horovodrun, on_ranks, run_command
from tests.launch.support import wait_until
from tests.torch.loops import World, mlp, overlap, replicas

pytestmark = pytest.mark.xdist_group("torch")

# The sizes of mlp()'s tensors are 48, 8, 64, 8, 16 and 2.
PARTS = {1: [range(6)], 2: [[2, 1, 5], [0, 4, 3]], 3: [[2], [0], [4, 1, 3, 5]]}
STREAMING = {"sync_every": 4, "fragments": 2, "delay": 3, "alpha": 0.5}


def adam(model, **options):
    return torch.optim.Adam(model.parameters(), 0.01, **options)


def step(model, optimizer, t, ranks=None):
    world = World(0)
    world.ranks = ranks or [hvd.rank()]
    optimizer.zero_grad()
    x, y = (each.to(next(model.parameters()).dtype) for each in world.batch(t))
    (model(x) - y).square().mean().backward()
    optimizer.step()


def train(model, optimizer, first, last):
    for t in range(first, last + 1):
        step(model, optimizer, t)


def weights(model):
    return [param.detach().clone() for param in model.parameters()]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def judged(hosts, steps, ends=(), skipped=(), fragments=1, **settings):
    """`hosts` has, for each model that drifts, the ranks whose batches it joins."""
    models = [mlp() for _ in hosts]
    optimizers = list(map(adam, models))

    def local_step(at, t):
        if (at, t) not in skipped:
            step(models[at], optimizers[at], t, hosts[at])

    arrays = [[param.detach().numpy() for param in model.parameters()] for model in models]
    found = simulate(arrays, local_step, steps, PARTS[fragments], ends=ends, **settings)
    return list(map(torch.from_numpy, found))


def alone(size):
    return [[rank] for rank in range(size)]


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize(
    "settings",
    [
        {"sync_every": 3},
        {"sync_every": 4, "outer_lr": 1, "outer_momentum": 0},
        {"sync_every": 3, "delay": 1},
        {"sync_every": 5, "fragments": 3, "delay": 1},
        STREAMING,
    ],
    ids=str,
)
def test_it_follows_the_published_rule(size, settings):
    def loop(world):
        model = mlp()
        optimizer = hvd.DiLoCo(adam(model), **settings)
        for t in range(1, 15):
            step(model, optimizer, t)
            hvd.allreduce(torch.ones(1))  # as for a log, while fragments are on their way
            if t in (9, 14):
                optimizer.synchronize()
        return weights(model)

    expected = judged(alone(size), 14, ends=(9, 14), **settings)
    for bucket_bytes in (200, 1 << 20):  # as on a network, and on shared memory
        torch.testing.assert_close(replicas(loop, size, bucket_bytes), expected, rtol=0, atol=1e-10)


def test_on_a_network_a_rank_does_not_wait_for_the_others_delayed_steps(tmp_path):
    def loop():
        model = mlp()
        optimizer = hvd.DiLoCo(adam(model), **STREAMING)
        train(model, optimizer, 1, 14)  # a fragment leaves at step 12, and another at 14
        if hvd.rank() == 1:
            wait_until((tmp_path / "arrived").exists, 30)
        train(model, optimizer, 15, 17)
        (tmp_path / "arrived").touch()
        optimizer.synchronize()
        return weights(model)

    expected = judged(alone(3), 17, ends=[17], **STREAMING)
    for actual in on_ranks(3, loop, flags=("--gloo",)):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)


def test_a_fragment_that_has_arrived_is_freed_without_the_garbage_collector():
    def loop():
        model, rounds, vote = mlp(), weakref.WeakSet(), Round.vote
        optimizer = hvd.DiLoCo(adam(model), **STREAMING)

        def noted(self, *args, **kwargs):
            rounds.add(self)
            vote(self, *args, **kwargs)

        gc.disable()
        try:
            with mock.patch.object(Round, "vote", noted):
                train(model, optimizer, 1, 20)
            assert rounds
            optimizer.synchronize()
            wait_until(lambda: not rounds, 10)
        finally:
            gc.enable()

    on_ranks(3, loop, flags=("--gloo",))


def test_one_rank_with_tied_weights_a_closure_and_a_script_module():
    def run():
        first, second = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
        second.weight = first.weight
        model = nn.Sequential(first, second, torch.jit.trace(nn.Linear(2, 1), torch.ones(2)))
        optimizer, start = hvd.DiLoCo(adam(model), sync_every=5), weights(model)
        assert optimizer.step(lambda: model(torch.ones(2)).backward() or 7) == 7
        same(list(model.state_dict().values()), [start[0], *start])
        expected = [a - 0.7 * 1.9 * (a - w) for a, w in zip(start, weights(model), strict=True)]
        with torch.inference_mode():
            optimizer.synchronize()
        torch.testing.assert_close(weights(model), expected)

    on_ranks(1, run)


def test_only_hosts_drift_apart_with_dense_within_host(tmp_path):
    def loop(world):
        runtime.engine().job.hosts = ["a", "a", "b", "b"]
        model = mlp()
        optimizer = hvd.DiLoCo(adam(model), dense_within_host=True, **STREAMING)
        for t in range(1, 10):
            step(model, optimizer, t)
            optimizer.clip_grad_norm_(1e9)
            if t in (3, 5):
                hvd.save(tmp_path / "run.pt", model=model, optimizer=optimizer)
                hvd.load(tmp_path / "run.pt", model=model, optimizer=optimizer)
        optimizer.synchronize()
        return weights(model)

    expected = judged([[0, 1], [2, 3]], 9, ends=[9], **STREAMING)
    torch.testing.assert_close(replicas(loop, 4), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize(("fused", "unscales"), [(False, False), (False, True), (True, False)])
def test_a_step_that_one_rank_skips_keeps_the_ranks_in_time(fused, unscales):
    def loop(world):
        model = mlp().float()
        optimizer = hvd.DiLoCo(adam(model, fused=fused), sync_every=3)
        scaler = torch.amp.GradScaler("cpu")
        for t in range(1, 8):
            x, y = world.batch(t)
            loss = (model(x.float()) - y).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss * (np.inf if (hvd.rank(), t) == (1, 3) else 1)).backward()
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        optimizer.synchronize()
        return weights(model.double())

    expected = judged(alone(3), 7, ends=[7], skipped={(1, 3)}, sync_every=3)
    torch.testing.assert_close(replicas(loop, 3), expected, rtol=0, atol=1e-5)


class Doubled:
    compress = staticmethod(lambda tensor: (tensor.mul(2), None))
    decompress = staticmethod(lambda tensor, _: tensor.div(2))


def test_every_compressor_works_and_codecs_send_later_what_they_left_out():
    def error(compression, cancels=False):
        torch.manual_seed(0)
        moves, param = torch.randn(3, 64, 64), nn.Parameter(torch.zeros(64, 64))
        size = moves.mean(0).norm()
        moves -= moves.mean(0) * cancels  # which leaves no mean to be rounded
        settings = {"sync_every": 2, "delay": 1, "outer_lr": 1, "outer_momentum": 0}
        optimizer = hvd.DiLoCo(torch.optim.SGD([param], 1), compression=compression, **settings)
        for t in range(21):
            param.grad = -moves[hvd.rank()] * (t == 0)
            optimizer.step()
        hvd.check_replicas([param])
        return float((param.detach() - moves.mean(0)).norm() / size)

    def run():
        overlap()
        kinds = hvd.Compression
        assert error(Doubled) < 1e-6
        for compression in (kinds.fp16, kinds.bf16, kinds.int8()):
            assert 1e-5 < (of_the_mean := error(compression)) < 0.02
            assert error(compression, cancels=True) < of_the_mean / 20
        for codec in (kinds.onebit, partial(kinds.topk, 0.25), partial(kinds.powersgd, rank=8)):
            assert error(codec()) < error(codec(error_feedback=False)) / 3, codec

    on_ranks(3, run)


def normalised():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(6, affine=False), nn.Linear(6, 8), nn.Linear(8, 2))
    model.register_buffer("mask", torch.tensor([-np.inf, 0.1]))
    model.register_buffer("seed", torch.tensor(2**62 + 1))
    return model


def test_synchronize_leaves_one_model_with_the_mean_of_the_statistics():
    def run():
        model, own = normalised(), normalised()
        optimizer = hvd.DiLoCo(adam(model), sync_every=10)
        train(model, optimizer, 1, 3)
        train(own, adam(own), 1, 3)
        optimizer.synchronize()
        hvd.check_replicas(model.state_dict())
        for name in ("running_mean", "running_var"):
            expected = hvd.allreduce(getattr(own[0], name))
            torch.testing.assert_close(getattr(model[0], name), expected)
        assert model[0].num_batches_tracked == 3
        same([model.mask, model.seed], [own.mask, own.seed])

    on_ranks(3, run)


def test_in_mid_round_a_model_saves_and_compares_as_the_last_shared_one():
    def run():
        model = normalised()
        optimizer = hvd.DiLoCo(adam(model), sync_every=3)
        train(model, optimizer, 1, 3)
        anchors = weights(model)
        train(model, optimizer, 4, 5)
        shared = copy.deepcopy(model.state_dict())
        same([shared[name] for name, _ in model.named_parameters()], anchors)
        hvd.check_replicas(shared)
        hvd.check_replicas(model)
        own = weights(model)
        hvd.elastic.TorchState(model, optimizer).sync()
        same(weights(model), own)
        with pytest.raises(ValueError, match=r"optimizer\.synchronize"):
            pickle.dumps(model)
        # A script may evaluate other weights, and then put back what it had.
        model.load_state_dict(normalised().state_dict())
        same(weights(model), weights(normalised()))
        model.load_state_dict(shared)
        same(weights(model), own)
        same(weights(copy.deepcopy(model)), anchors)
        same(weights(model), own)
        optimizer.synchronize()
        assert b"hvdp" not in pickle.dumps((model, optimizer))

    on_ranks(2, run)


def resumable(dtype=torch.float32):
    model, codec = normalised().to(dtype), hvd.Compression.topk(0.2, min_elements=8)
    return model, hvd.DiLoCo(adam(model), compression=codec, **STREAMING)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_dicts_resume_exactly_from_every_place_in_a_round(dtype):
    def run():
        overlap()
        (model, optimizer), files = resumable(dtype), {}
        for t in range(1, 13):
            step(model, optimizer, t)
            torch.save(
                [model.state_dict(), optimizer.state_dict()], files.setdefault(t, io.BytesIO())
            )
        optimizer.synchronize()
        expected = copy.deepcopy(model.state_dict())
        for t in (1, 2, 5, 6, 7, 8):
            parts = resumable(dtype)
            train(*parts, 1, t % 3)  # what is on its way by then must not arrive
            files[t].seek(0)
            pairs = list(zip(parts, torch.load(files[t], weights_only=True), strict=True))
            for part, state in pairs[:: 1 if t % 2 else -1]:
                part.load_state_dict(state)
            train(*parts, t + 1, 12)
            parts[1].synchronize()
            same(parts[0].state_dict(), expected)

    on_ranks(3, run)


def test_save_and_load_resume_exactly_and_other_ranks_go_on_from_the_mean(tmp_path):
    def first():
        overlap()
        model, optimizer = resumable()
        train(model, optimizer, 1, 7)
        scaler = torch.amp.GradScaler("cpu", 2.0 ** hvd.rank())
        hvd.save(tmp_path / "run.pt", policy=model, optimizer=optimizer, scaler=scaler)
        mean = hvd.grouped_allreduce(weights(model))
        train(model, optimizer, 8, 12)
        optimizer.synchronize()
        other, resumed = resumable()
        hvd.load(tmp_path / "run.pt", policy=other, optimizer=resumed)
        train(other, resumed, 8, 12)
        resumed.synchronize()
        same(other.state_dict(), model.state_dict())
        return mean

    def second():
        model, optimizer = resumable()
        scaler = torch.amp.GradScaler("cpu")
        hvd.load(tmp_path / "run.pt", policy=model, optimizer=optimizer, scaler=scaler)
        assert scaler.get_scale() == 1
        loaded = weights(model)
        train(model, optimizer, 8, 12)
        optimizer.synchronize()
        hvd.check_replicas(model.state_dict())
        return loaded

    mean = on_ranks(3, first)[0]
    torch.testing.assert_close(on_ranks(2, second), [mean] * 2)
    normalised().load_state_dict(torch.load(tmp_path / "run.pt", weights_only=True)["policy"])


@pytest.mark.parametrize("behind", [None, 1, 2])
def test_survivors_keep_their_own_round_even_if_only_others_finished_the_commit(behind, tmp_path):
    def run():
        overlap()
        model, optimizer = resumable()
        state, failed = hvd.elastic.TorchState(model, optimizer, t=0, own=0), []
        state.commit_to(tmp_path, every=100)

        def save(save=state.save):
            if state.t == 6 and not failed and hvd.rank() == behind:
                raise hvd.HorovodInternalError("planned")
            save()

        @hvd.elastic.run
        def job(state):
            while state.t < 12:
                state.t += 1
                state.own += hvd.rank()
                step(model, optimizer, state.t)
                try:
                    state.commit()
                    if state.t == 6 and not failed:
                        hvd.barrier()
                        raise hvd.HorovodInternalError("planned")
                except hvd.HorovodInternalError:
                    failed.append(True)
                    raise hvd.HorovodInternalError("planned") from None
            optimizer.synchronize()

        state.save = save
        with forgetting_signals():
            job(state)
        other, unbroken = resumable()
        train(other, unbroken, 1, 12)
        unbroken.synchronize()
        same(model.state_dict(), other.state_dict())
        assert failed and state.own == 12 * hvd.rank()

    on_ranks(3, run)


@pytest.mark.parametrize("ending", ["return", "due", "raise"])
def test_a_folder_gets_every_ranks_round_unless_the_job_fails_before_it_is_due(ending, tmp_path):
    def launch(stop):
        model = mlp()
        state = hvd.elastic.TorchState(model, hvd.DiLoCo(adam(model), **STREAMING), t=0)
        state.commit_to(tmp_path, every=5 if ending == "due" else 100)

        @hvd.elastic.run
        def job(state):
            while state.t < stop:
                state.t += 1
                step(model, state.optimizer, state.t)
                state.commit()
            if stop and ending != "return":
                raise KeyError

        with forgetting_signals(), contextlib.suppress(KeyError):
            job(state)
        found = weights(model)
        state.optimizer.synchronize()
        return found

    left, resumed = on_ranks(3, launch, 5), on_ranks(3, launch, 0)
    same(resumed, [left[0]] * 3 if ending == "raise" else left)


def test_prepare_leaves_it_stepping_alone_and_gives_every_rank_each_step():
    x = torch.randn(13, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def run():
        model, seen = mlp(seed=hvd.rank()), []
        optimizer = hvd.DiLoCo(adam(model), **STREAMING)
        with pytest.raises(ValueError, match=r"Give them to hvd\.DiLoCo"):
            hvd.prepare(optimizer, shard_optimizer=True)
        # The last batch has one sample for three ranks.
        model, optimizer, loader = hvd.prepare(model, optimizer, torch.utils.data.DataLoader(x, 6))
        for _ in range(2):
            for batch in loader:
                seen.append(batch)
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
        optimizer.synchronize()
        return seen, weights(model)

    seen, results = zip(*on_ranks(3, run), strict=True)
    assert torch.equal(torch.cat([each[0] for each in seen]), x[:6])
    models = [mlp() for _ in seen]
    optimizers = list(map(adam, models))

    def local_step(rank, t):
        optimizers[rank].zero_grad()
        models[rank](seen[rank][t - 1]).square().mean().backward()
        optimizers[rank].step()

    arrays = [[param.detach().numpy() for param in model.parameters()] for model in models]
    expected = simulate(arrays, local_step, 6, PARTS[2], 4, delay=3, alpha=0.5, ends=[6])
    torch.testing.assert_close(results, [list(map(torch.from_numpy, expected))] * 3)


def test_a_checkpoint_that_one_rank_loads_can_be_broadcast():
    def run():
        model, other = mlp(), mlp(seed=hvd.rank())
        optimizer, resumed = (hvd.DiLoCo(adam(each), sync_every=2) for each in (model, other))
        train(model, optimizer, 1, 4)
        if hvd.rank() == 0:
            other.load_state_dict(model.state_dict())
            resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        hvd.broadcast_parameters(other.state_dict(), 0)
        hvd.broadcast_optimizer_state(resumed, 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        train(model, optimizer, 5, 8)
        train(other, resumed, 5, 8)
        same(weights(other), weights(model))

    on_ranks(2, run)


@pytest.mark.parametrize("steps", [3, 5])
def test_prepare_keeps_what_each_rank_has_loaded(steps, tmp_path):
    def run():
        model, other = normalised(), normalised()
        optimizer, resumed = (hvd.DiLoCo(adam(each), sync_every=3) for each in (model, other))
        hvd.prepare(model, optimizer)
        wrappers = [nn.Sequential(each) for each in (model, other) if hvd.rank() == 0]
        train(model, optimizer, 1, steps)
        hvd.save(tmp_path / "run.pt", model=model, optimizer=optimizer)
        hvd.load(tmp_path / "run.pt", model=other, optimizer=resumed)
        hvd.prepare(other, resumed)
        train(model, optimizer, steps + 1, 9)
        train(other, resumed, steps + 1, 9)
        same(other.state_dict(), model.state_dict())
        del wrappers  # as of an EMA that one rank keeps, they must not change that rank's names

    on_ranks(3, run)


def test_no_rank_takes_anothers_state_from_mid_round():
    def run():
        model = mlp()
        optimizer = hvd.DiLoCo(adam(model))
        train(model, optimizer, 1, 2)
        own, states = weights(model), hvd.allgather_object(optimizer.state_dict())
        with pytest.raises(ValueError, match=rf"by rank {1 - hvd.rank()} of 2.*hvd\.save"):
            optimizer.load_state_dict(states[1 - hvd.rank()])
        with pytest.raises(ValueError, match=r"would drop.*hvd\.save"):
            hvd.broadcast_optimizer_state(optimizer, 0)
        same(weights(model), own)
        optimizer.synchronize()

    on_ranks(2, run)


def test_a_loop_may_turn_requires_grad_off_before_the_step():
    def loop(world):
        model = mlp()
        optimizer = hvd.DiLoCo(adam(model), sync_every=3)
        for t in range(1, 8):
            x, y = world.batch(t)
            (model.requires_grad_(True)(x) - y).square().mean().backward()
            model.requires_grad_(False)
            optimizer.step()
            optimizer.zero_grad()
            optimizer.load_state_dict(optimizer.state_dict())
        optimizer.synchronize()
        return weights(model)

    torch.testing.assert_close(replicas(loop, 3), judged(alone(3), 7, ends=[7], sync_every=3))


def test_weights_that_are_unfrozen_in_mid_round_are_shared_too():
    def loop(world):
        model = mlp()
        model[0].requires_grad_(False)
        optimizer = hvd.DiLoCo(adam(model), **STREAMING)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        for t in range(1, 9):
            model[0].requires_grad_(t > 3)
            step(model, optimizer, t)
            schedule.step()
        optimizer.synchronize()
        return weights(model)

    assert not torch.equal(replicas(loop)[0], mlp()[0].weight)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("start", r"different models: '0\.weight'.*rank 2"),
        ("steps", "step counts have parted"),
        ("rate", "differ in the option outer_lr"),
    ],
)
def test_a_rank_that_differs_is_named(fault, words):
    def run():
        odd = fault if hvd.rank() == 2 else None
        model = mlp()
        model[0].weight.data += odd == "start"
        optimizer = hvd.DiLoCo(adam(model), outer_lr=0.5 if odd == "rate" else 0.7)
        train(model, optimizer, 1, 3 if odd == "steps" else 2)
        with pytest.raises(MismatchError, match=words):
            optimizer.synchronize()
        optimizer.load_state_dict(adam(model).state_dict())

    on_ranks(3, run)


def test_what_cannot_work_is_refused():
    def run():
        for settings, words in [
            ({"shard_optimizer": True}, "no option shard_optimizer.*nothing can be sharded"),
            ({"sync_every": 0}, "sync_every must be"),
            ({"sync_every": 2, "fragments": 3}, "at most 2 fragments"),
            ({"sync_every": 2, "delay": 2}, "delay of 0 to 1"),
            ({"outer_momentum": 1}, "below 1"),
        ]:
            with pytest.raises(ValueError, match=words):
                hvd.DiLoCo(adam(mlp()), **settings)
        with pytest.raises(ValueError, match="both a DiLoCo and a DistributedOptimizer"):
            hvd.DiLoCo(hvd.DistributedOptimizer(adam(mlp()), shard_gradients=True))
        with pytest.raises(ValueError, match="both a DiLoCo and a DistributedOptimizer"):
            hvd.DistributedOptimizer(hvd.DiLoCo(adam(mlp()))).step()
        model = mlp()
        optimizer = hvd.DiLoCo(adam(model))
        train(model, optimizer, 1, 1)
        with pytest.raises(hvd.HorovodInternalError, match=r"join\(\) does not go with"):
            hvd.join()
        with pytest.raises(ValueError, match="differs from that one in 'sync_every'"):
            hvd.DiLoCo(adam(model), sync_every=7).load_state_dict(optimizer.state_dict())
        optimizer.synchronize()

    on_ranks(2, run)


ENDING = """
import sys, numpy as np, hvdp.adapter.diloco as diloco
from hvdp.core import runtime

class Loop(diloco.OuterLoop):
    find, read, write = lambda _: (["w"], []), lambda *_: np.ones(1), lambda *_: None

def main():
    runtime.init()
    loop = Loop()
    loop.before_step(), loop.after_step()
    getattr(loop, sys.argv[1])()

main()
"""


@pytest.mark.parametrize(
    ("last", "code", "is_told"),
    [("find", 1, True), ("state_dict", 0, True), ("synchronize", 0, False)],
)
def test_a_job_does_not_end_silently_in_mid_round(last, code, is_told):
    done = run_command(horovodrun("-np", 2, sys.executable, "-c", ENDING, last))
    assert (done.returncode, "middle of a round" in done.stderr) == (code, is_told), done.stderr
