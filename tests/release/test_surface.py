"""What the last release promised to programs is still there. Additions are welcome."""

import importlib
import json
import sys
from pathlib import Path

import pytest

from hvdp.runner.launch import parse_args
from tests.harness import horovodrun, run_command
from tests.release import surface

pytestmark = pytest.mark.xdist_group("adapters")

TRAINERS = ("hvdp.lightning", "hvdp.torch.trainer")  # slow to import, so see test_trainers.py


def releases_with(name):
    found = sorted(path.parent for path in Path(__file__).parent.glob(f"*/{name}"))
    assert found, f"No release has a {name}."
    return found


def every_release_with(name):
    return pytest.mark.parametrize("release", releases_with(name), ids=lambda path: path.name)


def sections(name, chosen=lambda key: True):
    """Runs a test on each section of that record, in every release that has it."""
    cases = [
        pytest.param(release, key, frozen, id=f"{release.name}-{key}")
        for release in releases_with(name)
        for key, frozen in json.loads((release / name).read_text()).items()
        if chosen(key)
    ]
    return pytest.mark.parametrize(("release", "key", "frozen"), cases)


@sections("names.json", lambda module: module not in TRAINERS)
def test_public_names_keep_their_arguments(release, key, frozen):
    assert surface.broken_names(key, frozen) == {}
    if key.startswith("hvdp."):
        alias = importlib.import_module(key.replace("hvdp", "horovod", 1))
        assert alias is sys.modules[key]


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("a b=1 c=2 * k=3", True),
        ("a=0 b=1 k=3", True),
        ("a b=1 * j=0 k=3 **kwargs", True),
        ("a * k=3", False),
        ("a c=1 * k=3", False),
        ("b=1 a=0 * k=3", False),
        ("a c=2 b=1 * k=3", False),
        ("a * b=1 k=3", False),
        ("a b=2 * k=3", False),
        ("a b * k=3", False),
        ("a b=1 **kwargs", False),
        ("a b=1 * k=3 j", False),
    ],
)
def test_only_compatible_changes_pass(new, fits):
    assert (surface.breakage(["a", "b=1", "*", "k=3"], new.split()) is None) == fits


@every_release_with("package.json")
def test_commands_extras_and_exceptions(release):
    frozen = json.loads((release / "package.json").read_text())
    for kind, present in surface.packaging().items():
        assert set(frozen[kind]) <= set(present)
    for name, bases in frozen["exceptions"].items():
        assert set(bases) <= set(surface.bases(*name.split(":"))), name


@sections("flags.json")
def test_flags(release, key, frozen):
    present = surface.flags(key)
    for flag, facts in frozen.items():
        assert set(facts.get("choices", ())) <= set(present[flag].get("choices", ())), flag
        assert present[flag] | {"choices": None} == facts | {"choices": None}, flag


@sections("config.json")
def test_config_files(release, key, frozen, monkeypatch, capfd):
    monkeypatch.chdir(release)
    options = vars(parse_args(["--config-file", key]))
    assert {name: options[name] for name in frozen} == frozen
    assert capfd.readouterr().err == ""  # which would name a key that is unknown


@sections("variables-set.json")
def test_ranks_get_their_variables(release, key, frozen):
    done = run_command(horovodrun(*key.split(), "env"), cwd=release)
    assert done.returncode == 0, done.stderr
    given = surface.variables_of_rank(done.stdout)
    assert {name: given[name] for name in frozen} == frozen


@every_release_with("variables-named.txt")
def test_the_code_still_names_every_variable(release):
    frozen = (release / "variables-named.txt").read_text().split()
    assert set(frozen) - surface.variables_in_source() == set()
