"""Under `shard_gradients=True`, no use of a weight sees a stale value."""

import contextlib
import copy
import gc
import io
import os
import pickle
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import hvdp.torch as hvd
from hvdp.gradients.transfer import Transfer
from hvdp.torch.elastic.state import ModelStateHandler
from hvdp.torch.sharding.gather import WeightFlat
from tests.sharding.support import HOSTS, X, quietly, scattered, train_briefly
from tests.torch.loops import check, mlp, replicas, sgd

pytestmark = pytest.mark.xdist_group("torch")


def saved(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return list(torch.load(io.BytesIO(file.getvalue())).values())


def in_a_child(model):
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        os.write(write, pickle.dumps(model[4].bias.tolist()))
        os._exit(0)
    os.waitpid(child, 0)
    with open(read, "rb") as file, open(write, "wb"):
        return torch.tensor(pickle.load(file))


def in_a_thread(model):
    found = []
    thread = threading.Thread(target=lambda: found.append(model[4].weight.sum()))
    thread.start()
    thread.join()
    return found


def scripted(model):
    return quietly(torch.jit.script, model)


USES = {
    "evaluation": lambda model: torch.no_grad()(model)(X),
    "inference": lambda model: torch.inference_mode()(model)(X).clone(),
    "state_dict": saved,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "deepcopy": copy.deepcopy,
    "average": lambda model: torch.optim.swa_utils.AveragedModel(model).module,
    "foreach": lambda model: torch._foreach_mul(list(model.parameters()), 2),
    "keyword": lambda model: torch.add(X[0, :2], other=model[4].bias),
    "numpy": lambda model: model[4].weight.data.numpy().copy(),
    "tensor": lambda model: quietly(torch.tensor, model[4].weight),
    "as_tensor": lambda model: torch.as_tensor(model[4].weight, dtype=torch.float32),
    "new_tensor": lambda model: quietly(X.new_tensor, model[4].weight),
    "set data": lambda model: (setattr(x := X.clone(), "data", model[4].weight), x.clone())[1],
    "child": in_a_child,
    "thread": in_a_thread,
    "script": lambda model: scripted(model)(X),
    "compile": lambda model: torch.compile(model, backend="eager")(X),
    "commit": lambda model: ModelStateHandler(model).read()["4.weight"],
}


def late(model):
    return [name for name, param in model.named_parameters() if type(param) is not nn.Parameter]


def as_it_lies(param):
    """Reads a parameter behind hvdp's back, as a C++ extension would."""
    with torch._C.DisableTorchFunction():
        return param.detach().clone()


@pytest.mark.parametrize("use", [*USES, "shutdown"])
def test_no_use_sees_a_stale_weight(use):
    def train(world):
        model = mlp()
        train_briefly(world, model)
        if world.distributed:
            assert len(late(model)) == 6
        if use == "shutdown":
            hvd.shutdown()
            return list(map(as_it_lies, model.parameters()))
        return USES[use](model)

    check(scattered(train, 0.1), 3, flags=HOSTS)


def test_step_returns_before_the_weights_have_arrived():
    def train(world):
        model = mlp()
        optimizer = train_briefly(world, model)
        before = torch.cat([as_it_lies(param).flatten() for param in model.parameters()])
        optimizer.wait_for_weights()
        assert not late(model)
        assert not before.equal(nn.utils.parameters_to_vector(model.parameters()))
        return model

    replicas(scattered(train, 0.3), 3, flags=HOSTS)


@pytest.mark.parametrize("way", ["view", "script", "extension", "hook"])
def test_weights_that_are_read_unseen_are_awaited_in_step(way):
    class Extension(torch.autograd.Function):
        @staticmethod
        def forward(context, weight):
            return as_it_lies(weight)

        @staticmethod
        def backward(context, grad):
            return grad

    def train(world):
        model, seen = mlp(), []
        optimizer = world.wrap(sgd(model), model)
        if way == "hook":
            optimizer.register_step_post_hook(lambda *_: seen.append(model[4].weight.clone()))
        for step in range(6):
            if step == 3:  # when the weights are already known to be caught
                views = model.state_dict() if way == "view" else {}
                twin = scripted(model) if way == "script" else None
            optimizer.zero_grad()
            x, y = world.batch(step)
            weight = Extension.apply(model[4].weight) if way == "extension" else model[4].weight
            (model[:4](x) @ weight.T + model[4].bias - y).square().mean().backward()
            optimizer.step()
            if step >= 3:
                seen += [view.clone() for view in views.values()] + ([twin(X)] if twin else [])
        return seen, model

    check(scattered(train, 0.05), 3, flags=HOSTS)


def test_a_pass_that_begins_to_read_a_weight_unseen_is_an_error():
    def train(world):
        model = mlp()
        train_briefly(world, model)
        with torch._C.DisableTorchFunction():
            loss = model[4].bias.square().sum()
        with pytest.raises(RuntimeError, match=r"'4.bias'.*wait_for_weights"):
            loss.backward()
        return model

    replicas(scattered(train), 3, flags=HOSTS)


@pytest.mark.parametrize("where", ["backward", "weights"])
def test_a_rank_that_leaves_in_the_middle_is_an_error_on_the_others(where):
    def train(world):
        model = mlp()
        optimizer = train_briefly(world, model)
        optimizer.wait_for_weights()
        run = {"backward": (Transfer, "send"), "weights": (WeightFlat, "gather")}[where]
        failure = mock.patch.object(*run, side_effect=OSError("unplugged"))
        with (
            failure if world.ranks == [2] else contextlib.nullcontext(),
            pytest.raises(hvd.HorovodInternalError, match="unplugged"),
        ):
            optimizer.zero_grad()
            world.loss(model, 3).backward()
            optimizer.step()
            model(X)
        assert not late(model)  # so that a handler can load a checkpoint
        return []

    replicas(scattered(train), 3, flags=HOSTS)


def test_a_finished_model_is_freed():
    def train(world):
        first = mlp()
        train_briefly(world, first).wait_for_weights()
        storage = weakref.ref(first[4].weight)
        del first
        gc.collect()
        return storage() is None

    assert replicas(scattered(train))[0]
