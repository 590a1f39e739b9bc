"""Describes the public surface of whichever hvdp is imported, and compares two descriptions.

Everything is reached by the path that users write, so moving a definition changes nothing here.
"""

import argparse
import ast
import configparser
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

import hvdp
from hvdp import cli

_PATHS = {
    "horovod": "",
    "hvdp": "compression data lightning",
    "hvdp.common": "elastic exceptions process_sets util",
    "hvdp.jax": "elastic linen nnx",
    "hvdp.keras": "callbacks elastic",
    "hvdp.ray": "runner utils worker",
    "hvdp.runner": "launch elastic.discovery",
    "hvdp.runner.common.util": "env hosts secret timeout",
    "hvdp.tensorflow": "compression elastic functions mpi_ops sync_batch_norm",
    "hvdp.tensorflow.keras": "callbacks elastic",
    "hvdp.torch": "compression elastic elastic.sampler elastic.state functions mpi_ops optimizer "
    "sync_batch_norm trainer",
}
MODULES = [
    f"{package}.{module}".rstrip(".")
    for package, modules in _PATHS.items()
    for module in ("", *modules.split())
]
COMMANDS = ("run", "check", "report", "plan")

# Users call these, or supply them in a subclass, although they begin with an underscore.
_HOOKS = ("__iter__", "__len__", "_iterate", "_process_batch")
# Users never construct the first two, and Flax decides the arguments of the last.
_UNSIGNED = ("hvdp.compression.Group", "hvdp.compression.Gradient", "hvdp.jax.linen.SyncBatchNorm")
_PASSING_ON = ["self", "*args", "**kwargs"]


def _torch_optimizer(wrap):
    import torch

    return wrap(torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1))


def _tape(wrap):
    import tensorflow as tf

    return wrap(tf.GradientTape())


def _v1_optimizer(wrap):
    import tensorflow as tf

    return wrap(tf.compat.v1.train.GradientDescentOptimizer(0.1))


# What these functions return has methods of its own, which are recorded as `function().method`.
_RESULTS = {
    "hvdp.torch.DistributedOptimizer": _torch_optimizer,
    "hvdp.tensorflow.DistributedGradientTape": _tape,
    "hvdp.tensorflow.DistributedOptimizer": _v1_optimizer,
}


def _is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] in ("hvdp", "horovod")


def _show(value):
    if isinstance(value, int) and not isinstance(value, bool):
        return str(int(value))
    if value is None or isinstance(value, bool | float | str | tuple | list):
        return repr(value)
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def _parameters(function):
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words and "*args" not in words:
            words.append("*")
        word = {each.VAR_POSITIONAL: "*args", each.VAR_KEYWORD: "**kwargs"}.get(each.kind)
        default = "" if each.default is each.empty else f"={_show(each.default)}"
        words.append(word or each.name + default)
    return words


def describe(value):
    """A list of parameters for what can be called, and else the value or its kind."""
    if inspect.isclass(value):
        return _parameters(value.__init__)[1:] if value.__init__ is not object.__init__ else []
    if inspect.isroutine(value) or hasattr(value, "__wrapped__"):
        return _parameters(value)
    return _show(value) if isinstance(value, int | float) else "attribute"


def _members(kind):
    own = [name for base in kind.__mro__ if _is_ours(base) for name in vars(base)]
    return sorted({name for name in own if not name.startswith("_") or name in _HOOKS})


def _exported(module):
    defined = [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]
    return sorted(getattr(module, "__all__", defined))


def look_up(module, name):
    """`name` is a key of `names(module)`. Raises AttributeError if it is gone."""
    value = adapter = importlib.import_module(module)
    for part in name.split("."):
        value = getattr(value, part.removesuffix("()"))
        if part.endswith("()"):
            adapter.init()
            try:
                value = type(_RESULTS[f"{module}.{part[:-2]}"](value))
            finally:
                adapter.shutdown()
    return value


def present(module, name, old):
    """`describe` for a frozen name. A method that only passes on has its base's arguments."""
    found = describe(look_up(module, name))
    if found == old or found != _PASSING_ON:
        return found
    owner, _, method = name.rpartition(".")
    kinds = [base for base in look_up(module, owner).__mro__ if method in vars(base)]
    inherited = (describe(getattr(kind, method)) for kind in kinds)
    return next((each for each in inherited if each != _PASSING_ON), found)


def names(module):
    """Each public name of a module, and each public member of its classes, with `describe`."""
    found = {}
    for name in _exported(importlib.import_module(module)):
        value = look_up(module, name)
        found[name] = "attribute" if f"{module}.{name}" in _UNSIGNED else describe(value)
        owner = f"{name}()" if f"{module}.{name}" in _RESULTS else name
        if inspect.isclass(kind := look_up(module, owner)):
            found |= {f"{owner}.{each}": describe(getattr(kind, each)) for each in _members(kind)}
    return found


def bases(module, name):
    """The names by which a script can catch an exception. Anything else has none."""
    kind = look_up(module, name)
    is_exception = inspect.isclass(kind) and issubclass(kind, BaseException)
    return [base.__name__ for base in kind.__mro__[1:-2]] if is_exception else []


def _positional(words):
    stars = [index for index, word in enumerate(words) if word.startswith("*")]
    return [word.partition("=")[0] for word in words[: min(stars, default=len(words))]]


def breakage(old, new):
    """Why a use that fits the description `old` may not fit `new`, or None."""
    if old == "attribute" or old == new:
        return None
    if not (isinstance(old, list) and isinstance(new, list)):
        return f"was {old}, and is {new}"
    if _positional(new)[: len(_positional(old))] != _positional(old):
        return f"its positional arguments were {_positional(old)}, and are {_positional(new)}"
    before, after = ({word.partition("=")[0]: word for word in each} for each in (old, new))
    for name, word in before.items():
        if name != "*" and name not in after:
            return f"{name} is gone"
        if "=" in word and after[name] != word:
            return f"{word} became {after[name]}"
    required = [word for word in new if word not in before and not re.search(r"^\*|=", word)]
    return f"{required[0]} is new and has no default" if required else None


def broken_names(module, frozen):
    """Why each frozen name that no longer fits its record does not."""
    found = {}
    for name, old in frozen.items():
        try:
            found[name] = breakage(old, present(module, name, old))
        except AttributeError as error:
            found[name] = str(error)
    return {name: why for name, why in found.items() if why}


def flags(command):
    """Each flag and positional argument of `hvdp COMMAND`, from the parser behind its --help."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        try:
            cli.main([command, "--help"])
        except SystemExit:
            (parser,) = print_help.call_args.args
    found = {}
    for action in parser._actions:
        facts = {"values": action.nargs, "default": action.default, "sets": action.const}
        if command == "run":
            facts["name"] = action.dest  # scripts read it from horovod.runner.launch.parse_args()
        choices = {"choices": list(action.choices)} if action.choices else {}
        for flag in action.option_strings or [action.dest]:
            found[flag] = facts | choices
    return found


def variables_in_source():
    """The environment variables that the code names, in whichever module."""
    pattern = r"[A-Z][A-Z0-9]*(_[A-Z0-9]+)+|OMPI_MCA_[a-z_]+|RANK|PATH|PYTHON[A-Z]+"
    found = set()
    for path in Path(hvdp.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_text())
        constants = [node for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        found |= {node.value for node in constants if re.fullmatch(pattern, str(node.value))}
    return found


def variables_of_rank(output):
    """From the output of `horovodrun ... env`: rank 1's variables, with None for random values."""
    random = ("HOROVOD_SECRET_KEY", "HOROVOD_GLOO_RENDEZVOUS_PORT")
    pairs = re.findall(r"^\[1\]<stdout>:((?:HOROVOD|HVDP|OMPI_COMM)_\w+)=(.*)$", output, re.M)
    return {name: None if name in random else value for name, value in sorted(pairs)}


def packaging():
    config = configparser.ConfigParser()
    config.read(Path(hvdp.__file__).parents[1] / "setup.cfg")
    scripts = config["options.entry_points"]["console_scripts"]
    return {
        "commands": re.findall(r"(\S+) =", scripts),
        "extras": list(config["options.extras_require"]),
    }
