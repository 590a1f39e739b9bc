"""Importing an adapter changes nothing in its framework. Each case needs a fresh interpreter."""

import sys

import pytest

from tests.harness import run_command

pytestmark = pytest.mark.xdist_group("imports")

SCRIPT = """
import importlib, sys, types

def members():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in FRAMEWORKS:
            own = dict(getattr(module, "__dict__", {}))
            classes = [each for each in own.values() if issubclass(type(each), type)]
            found[id(module)] = name, own
            found |= {id(each): (f"{name}.{each.__name__}", dict(vars(each))) for each in classes}
    return found

def changed(before):
    after, names = members(), set()
    for key, (owner, old) in before.items():
        new = after[key][1]
        names |= {f"{owner}.{name}" for name in old if new.get(name, old) is not old[name]}
        # A package gains a submodule, or a value that it loads lazily. Those are not hvdp's.
        added = [name for name in new if name not in old]
        names |= {f"{owner}.{name}" for name in added if is_ours(name, new[name])}
    return sorted(names)

def is_ours(name, value):
    is_function = type(value) is types.FunctionType
    origin = value.__globals__["__name__"] if is_function else type(value).__module__
    return "hvdp" in name + str(origin)

adapter, *FRAMEWORKS = sys.argv[1:]
for name in FRAMEWORKS:
    importlib.import_module(name)
before = members()
hvd = importlib.import_module(adapter)
print(len(before) > 100, changed(before))
hvd.init()
print(sorted({name.rpartition(".")[2] for name in changed(before)}))
"""


@pytest.mark.parametrize(
    ("adapter", "frameworks", "env", "after_init"),
    [
        ("torch", "torch", {}, []),
        ("jax", "jax optax", {}, []),
        # This imports hvdp.tensorflow as well, whose init() is the same function.
        ("tensorflow.keras", "tensorflow keras", {}, ["make_train_function"]),
        ("keras", "tensorflow tf_keras", {"TF_USE_LEGACY_KERAS": "1"}, []),
        ("keras", "jax keras", {"KERAS_BACKEND": "jax"}, []),
    ],
    ids=["torch", "jax", "tensorflow and keras", "tf-keras", "keras on jax"],
)
def test_importing_an_adapter_patches_nothing(adapter, frameworks, env, after_init):
    env = {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "0", **env}
    command = [sys.executable, "-c", SCRIPT, f"hvdp.{adapter}", *frameworks.split()]
    done = run_command(command, env=env)
    assert done.stdout.splitlines() == ["True []", str(after_init)], done.stderr
