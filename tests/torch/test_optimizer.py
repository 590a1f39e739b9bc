"""The wrapper as an object, its errors, and when it communicates."""

import copy
import gc
import io
import pickle
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import hvdp.torch as hvd
from hvdp.core import runtime
from hvdp.gradients.transfer import Transfer
from tests.harness import on_ranks
from tests.torch.loops import World, check, counting_elements, mlp, replicas, sgd, with_buckets

pytestmark = pytest.mark.xdist_group("torch")

HOSTS = ("-H", "localhost:2,127.0.0.1:1")


@pytest.fixture
def alone():
    hvd.init()
    yield
    hvd.shutdown()


def wrapped(model=None, **options):
    model = model or mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters(), **options)
    return World(hvd.size(), hvd.rank()), model, optimizer


def train(world, model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        world.loss(model, step).backward()
        optimizer.step()


def test_the_wrapper_keeps_class_state_and_attributes(alone):
    class Custom(torch.optim.SGD):
        def __init__(self, params, required):
            super().__init__(params, lr=0.1, momentum=0.9)
            self.required = required

    model = mlp()
    plain = Custom(model.parameters(), "kept")
    train(World(1), model, plain, range(1))
    before, calls = copy.deepcopy(plain.state_dict()), []
    optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=3, op=hvd.Sum)
    assert isinstance(optimizer, Custom) and type(optimizer).__name__ == "Custom"
    assert "horovod" in str(type(optimizer))
    assert (optimizer.required, optimizer.backward_passes_per_step) == ("kept", 3)
    assert (optimizer.op, optimizer.gradient_predivide_factor) == (hvd.Sum, 1.0)
    assert (optimizer.sparse_as_dense, optimizer.process_set) == (False, hvd.global_process_set)
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"])
    optimizer.load_state_dict(before)
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    optimizer.step()
    assert calls == [1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda m: {"named_parameters": m.parameters()}, "pairs"),
        (lambda m: {"named_parameters": [("a", p) for p in m.parameters()]}, "'a' twice"),
        (lambda m: {"named_parameters": m[2:].named_parameters()}, "Parameter 0 of group 0"),
        (lambda m: {"backward_passes_per_step": 0}, "backward_passes_per_step"),
        (lambda m: {"op": hvd.Sum, "gradient_predivide_factor": 2}, "needs op=Average"),
        (lambda m: {"op": hvd.Max}, "not Max"),
        (lambda m: {"groups": -1}, "groups"),
        (lambda m: {"groups": [[1]]}, "not a parameter"),
        (lambda m: {"groups": [[m[0].bias], [m[0].bias]]}, "repeats"),
        (lambda m: {"compression": "fp16"}, "hvd.Compression"),
        (lambda m: {"process_set": hvd.ProcessSet([0])}, "not a registered"),
    ],
)
def test_bad_arguments_name_the_cause_and_leave_the_optimizer_plain(alone, options, words):
    model = mlp()
    optimizer = sgd(model)
    with pytest.raises(ValueError, match=words):
        hvd.DistributedOptimizer(optimizer, **options(model))
    assert type(optimizer) is torch.optim.SGD


def test_old_spellings_warn_at_the_callers_line(alone):
    with pytest.warns(DeprecationWarning) as caught:
        wrapped(num_groups=2)
        hvd.allreduce(torch.ones(1), average=False)
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_wrapping_before_init_says_so():
    with pytest.raises(ValueError, match=r"hvd\.init\(\)"):
        hvd.DistributedOptimizer(sgd(mlp()))


def test_copies_and_pickles_are_plain_and_start_no_reductions():
    def run():
        world, model, optimizer = wrapped()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        train(world, model, optimizer, range(2))
        saved = io.BytesIO()
        torch.save((model, optimizer, scheduler), saved)
        assert b"hvdp" not in saved.getvalue() and b"horovod" not in saved.getvalue()
        rounds = runtime.communicator().cycles
        everything = (model, optimizer, scheduler)
        for twin in (copy.deepcopy(everything), pickle.loads(pickle.dumps(everything))):
            assert type(twin[1]) is torch.optim.SGD and twin[2].optimizer is twin[1]
            torch.testing.assert_close(
                twin[1].state_dict()["state"], optimizer.state_dict()["state"]
            )
            train(world, twin[0], twin[1], range(hvd.rank()))
        assert runtime.communicator().cycles == rounds
        sgd(mlp()).load_state_dict(optimizer.state_dict())

    on_ranks(2, run)


def test_a_dropped_model_and_optimizer_are_freed():
    def run():
        world, model, optimizer = wrapped(op=hvd.Sum)
        train(world, model, optimizer, range(2))
        weight = weakref.ref(model[0].weight)
        del model, optimizer
        hvd.barrier()
        gc.collect()
        return weight() is None

    assert on_ranks(2, with_buckets, 200, run, init=False) == [True, True]


@pytest.mark.quick
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("passes", [1, 4])
def test_each_step_reduces_each_gradient_once_in_one_round(op, passes):
    def run():
        world, model, optimizer = wrapped(op=op, backward_passes_per_step=passes)
        rounds = runtime.communicator().cycles
        with counting_elements() as counts, mock.patch("hvdp.gradients.replicas.monotonic", int):
            for step in range(3):
                optimizer.zero_grad()
                for _ in range(passes):
                    world.loss(model, step).backward()
                optimizer.synchronize()
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()
        assert sum(counts) == 3 * sum(param.numel() for param in model.parameters())
        # The pass, synchronize() and step() each report, and the replicas are compared once.
        assert runtime.communicator().cycles - rounds == 3 * 3 + 1

    on_ranks(2, run)


@pytest.mark.parametrize("flags", [HOSTS, ("--mpi",)], ids=["gloo", "mpi"])
def test_buckets_finish_with_no_negotiation_while_an_earlier_layers_backward_waits(flags):
    def run():
        torch.manual_seed(0)
        layers = [nn.Linear(4, 4, bias=False) for _ in range(4)]
        _, model, optimizer = wrapped(nn.Sequential(*layers))
        finished, send, seen = threading.Semaphore(0), Transfer.send, []

        def counted(*arguments):
            send(*arguments)
            finished.release()

        def wait_for_three(_):
            seen.append([finished.acquire(timeout=30) for _ in range(3)])

        model(torch.ones(1, 4)).sum().backward()
        optimizer.step()
        cycles, hidden = runtime.communicator().cycles, model[0](torch.ones(1, 4))
        hidden.register_hook(wait_for_three)
        with mock.patch.object(Transfer, "send", counted):
            model[1:](hidden).sum().backward()
        return seen, runtime.communicator().cycles - cycles

    results = on_ranks(3, with_buckets, 64, run, flags=flags, init=False)
    assert results == [([[True] * 3], 2)] * 3  # the opening and the vote


def test_an_extra_backward_pass_on_one_rank_is_an_error_that_names_no_sync():
    def run(unused):
        world, model, optimizer = wrapped(nn.ModuleList([mlp(), *[nn.Linear(1, 1)] * unused]))
        with pytest.raises(hvd.HorovodInternalError, match=r"rank 0 alone.*no_sync\(\)"):
            if hvd.rank() == 0:
                world.loss(model[0], 9).backward()
            train(world, model[0], optimizer, range(2))
        return hvd.allreduce(torch.ones(1)).item()

    for unused in (0, 1):
        assert on_ranks(2, run, unused) == [1, 1]


def test_models_that_differ_are_named():
    def run():
        _, model, _ = wrapped(mlp(out=2 + hvd.rank()))
        with pytest.raises(hvd.HorovodInternalError) as caught:
            model(torch.ones(1, 6).double()).sum().backward()
        hvd.barrier()
        return str(caught.value)

    for message in on_ranks(2, with_buckets, 200, run, init=False):
        assert "shape of '4.weight'" in message and "0 sent (2, 8); rank 1 sent (3, 8)" in message


def test_backward_on_one_rank_returns_while_the_others_wait_elsewhere_or_have_left():
    def run():
        hvd.init(process_sets=[pair := hvd.ProcessSet([0, 1])])
        world, model, optimizer = wrapped()
        expected = torch.autograd.grad(world.loss(model, 0), model[0].bias)[0]
        for wait in (hvd.barrier, lambda: pair.included() and hvd.barrier(pair), hvd.shutdown):
            model.zero_grad()
            if hvd.rank() == 0:
                world.loss(model, 0).backward()
                assert torch.equal(model[0].bias.grad, expected)
            if hvd.rank() == 0 and wait is hvd.shutdown:
                with pytest.raises(hvd.HorovodInternalError, match="has exited"):
                    optimizer.step()
            wait()
            if hvd.is_initialized():
                hvd.barrier()

    on_ranks(3, run, init=False)


def test_a_slow_rank_with_a_blocked_side_thread_is_awaited():
    def loop(world):
        model = mlp()
        world.wrap(sgd(model), model)
        side = threading.Thread(target=hvd.allreduce, args=(torch.ones(1), None, "side"))
        if world.ranks == [1]:
            side.start()
            time.sleep(0.3)
        world.loss(model, 0).backward()
        if world.ranks == [0]:
            side.start()
        if world.distributed:
            side.join()
        return [param.grad for param in model.parameters()]

    check(loop)


def test_members_of_a_process_set_train_together_and_others_alone():
    def run():
        hvd.init(process_sets=[pair := hvd.ProcessSet([0, 1])])
        world, model, optimizer = wrapped(process_set=pair)
        train(world, model, optimizer, range(3 if pair.included() else 1))
        return model.state_dict()

    results = on_ranks(3, run, init=False)
    for result, world, steps in zip(
        results, (World(2), World(2), World(3, 2)), (3, 3, 1), strict=True
    ):
        model = mlp()
        train(world, model, sgd(model), range(steps))
        torch.testing.assert_close(result, model.state_dict())


def test_an_optimizer_outlives_shutdown_and_init():
    def loop(world):
        model = mlp()
        optimizer = world.wrap(sgd(model), model)
        for step in range(3):
            train(world, model, optimizer, [step])
            if world.distributed:
                hvd.shutdown()
                hvd.init()
        return model

    check(loop)


def test_a_users_own_pair_of_functions_is_what_gets_summed():
    class Doubling:
        compress = staticmethod(lambda tensor: (tensor.flatten().repeat(2), tensor.shape))
        decompress = staticmethod(lambda tensor, shape: tensor.chunk(2)[1].view(shape))

    def loop(world):
        model = mlp()
        train(world, model, world.wrap(sgd(model), model, compression=Doubling), range(3))
        return model

    check(loop)


@pytest.mark.quick
@pytest.mark.parametrize("before_wrapping", [False, True])
def test_a_checkpoint_loaded_on_rank_0_alone_continues_exactly(before_wrapping):
    def build(seed, lr):
        model = mlp(seed)
        model[0].requires_grad_(False)
        return model, torch.optim.AdamW(model.parameters(), lr, (0.8, lr), weight_decay=0.1)

    def loop(world, interrupted):
        model, optimizer = build(0, 0.01)
        train(world, model, world.wrap(optimizer, model), range(3))
        if interrupted:
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            model, optimizer = build(1 + hvd.rank(), 0.5)
            for stage in ("load", "wrap") if before_wrapping else ("wrap", "load"):
                if stage == "wrap":
                    optimizer = world.wrap(optimizer, model)
                elif hvd.rank() == 0:
                    model.load_state_dict(saved[0])
                    optimizer.load_state_dict(saved[1])
            hvd.broadcast_parameters(model.state_dict(), 0)
            hvd.broadcast_optimizer_state(optimizer, 0)
            assert optimizer.param_groups[0]["betas"] == (0.8, 0.01)
        train(world, model, optimizer, range(3, 6))
        return model

    resumed, whole = (replicas(lambda w, i=i: loop(w, i), 3) for i in (True, False))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_broadcasting_fresh_optimizer_state_changes_no_weight_and_clears_other_ranks():
    def run():
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1 + hvd.rank(), weight_decay=0.5)
        if hvd.rank():
            optimizer.state[model[0].bias]["step"] = torch.ones(())
        hvd.broadcast_optimizer_state(optimizer, 0)
        torch.testing.assert_close(model.state_dict(), mlp().state_dict(), rtol=0, atol=0)
        assert not optimizer.state and optimizer.param_groups[0]["lr"] == 1
        with pytest.raises(ValueError, match="LBFGS"):
            hvd.broadcast_optimizer_state(torch.optim.LBFGS(model.parameters()), 0)

    on_ranks(2, run)


def test_a_bfloat16_channels_last_network_with_a_bool_buffer():
    def loop(world):
        torch.manual_seed(world.ranks[0])
        model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Tanh(), nn.Conv2d(4, 2, 2))
        model.register_buffer("mask", torch.rand(30) > 0.5)
        model.to(torch.bfloat16, memory_format=torch.channels_last)
        strides = [param.stride() for param in model.parameters()]
        if world.distributed:
            hvd.broadcast_parameters(model.state_dict(), 0)
        optimizer = world.wrap(sgd(model), model)
        for step in range(3):
            optimizer.zero_grad()
            model(world.batch(step, 27)[0].view(-1, 3, 3, 3).bfloat16()).square().mean().backward()
            optimizer.step()
        assert [param.grad.stride() for param in model.parameters()] == strides
        assert [param.stride() for param in model.parameters()] == strides
        return model

    check(loop, tolerance=1e-2)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None, "affine": False}, {"track_running_stats": False}], ids=str
)
def test_sync_batch_norm_equals_batch_norm_on_the_joined_batches(options):
    rows = (1, 0, 5)

    def loop(world):
        norm = hvd.SyncBatchNorm if world.distributed else nn.BatchNorm1d
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(2, 3, 1), norm(3, **options), nn.Conv1d(3, 1, 1)).double()
        optimizer = world.wrap(sgd(model), model, op=hvd.Sum)
        for step in range(3):
            parts = (torch.randn(sum(rows), 2, 4).double() + 100 * step).split(rows)
            x = torch.cat([parts[rank] for rank in world.ranks])
            optimizer.zero_grad()
            (model(x).sin().sum() / 24).backward()
            optimizer.step()
        return model, [model.eval()(parts[2])] if model[1].track_running_stats else []

    check(loop, 3, tolerance=1e-8)


def test_autotune_changes_the_buckets_on_all_ranks_and_no_value(tmp_path):
    settings = {"": "1", "_LOG": str(tmp_path / "log.csv"), "_STEPS_PER_SAMPLE": "2"}

    def loop(world):
        torch.manual_seed(0)
        model = nn.Sequential(mlp(out=200), nn.Linear(200, 200), nn.Linear(200, 2)).double()
        if world.distributed:
            hvd.shutdown()
            with mock.patch.dict(
                "os.environ", {f"HOROVOD_AUTOTUNE{k}": v for k, v in settings.items()}
            ):
                hvd.init()
        optimizer, layouts = world.wrap(torch.optim.SGD(model.parameters(), 0.01), model), set()
        for step in range(30):
            train(world, model, optimizer, [step])
            layouts.add(
                len(optimizer._hvdp.sync.reducer.plan.buckets) if world.distributed else step
            )
        assert len(layouts) > 1
        return model

    check(loop)
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 1 + 4 + 1


@pytest.mark.parametrize("change", ["group", "optimizer"])
def test_parameters_may_be_added_after_an_uneven_join(change):
    def run():
        first, second = (torch.zeros(1, requires_grad=True) for _ in range(2))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([first], 1.0))
        for _ in range(2 + hvd.rank()):
            first.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        hvd.join()
        if change == "group":
            optimizer.add_param_group({"params": [second]})
        else:
            optimizer = hvd.DistributedOptimizer(torch.optim.SGD([first, second], 1.0))
        (hvd.rank() * (first + second)).backward()
        optimizer.step()
        return second.item()

    assert on_ranks(2, run) == [-0.5, -0.5]


@pytest.mark.quick
def test_more_small_gradients_than_the_packing_buffer_holds():
    def run():
        kinds = [torch.float32, torch.float64] * 100
        params = [torch.zeros(7000, dtype=kind, requires_grad=True) for kind in kinds]
        params.append(torch.zeros(50_000, requires_grad=True))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, 1.0))
        for _ in range(2):
            optimizer.zero_grad()
            sum(param.sum() * (at + hvd.rank()) for at, param in enumerate(params)).backward()
            assert all((param.grad == at + 1).all() for at, param in enumerate(params))
            optimizer.step()

    on_ranks(3, run)


def test_adding_a_group_hooks_only_its_own_parameters():
    def run():
        params = [nn.Parameter(torch.zeros(2)) for _ in range(50)]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params[:1], 1.0))
        with mock.patch.object(
            torch.Tensor, "register_hook", autospec=True, side_effect=torch.Tensor.register_hook
        ) as hooked:
            for param in params[1:]:
                optimizer.add_param_group({"params": param})
        (sum(params).sum() * hvd.rank()).backward()
        return hooked.call_count, torch.cat([param.grad for param in params]).unique().tolist()

    assert on_ranks(2, run) == [(49, [0.5])] * 2
