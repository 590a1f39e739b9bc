"""`--config-file`: Horovod's YAML settings, with the file and line in every complaint."""

import difflib
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from hvdp.launch.errors import UsageError
from hvdp.launch.files import BAD_BYTE, NOT_UNICODE, read_text
from hvdp.launch.options.settings import SETTINGS, number, switch
from hvdp.launch.output import say

MAX_CONFIG_BYTES = 64 << 10
_NULL = "tag:yaml.org,2002:null"


def _controller(text: str) -> str:
    if text.lower() not in ("gloo", "mpi"):
        raise ValueError(f"{text!r} is not gloo or mpi")
    return text.lower()


_KEYS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "controller": ("backend", _controller),
    "grace_seconds": ("grace_seconds", number),
    **{setting.key: (setting.name, setting.parse) for setting in SETTINGS},
}
_SECTIONS = sorted({key.partition(".")[0] for key in _KEYS if "." in key})
_HIDE_TIMESTAMP = "logging.hide_timestamp"  # the opposite of with_timestamp, which outranks it


def read_config(path: str) -> dict[str, Any]:
    """The values that the file sets, by the names that the flags have."""
    values: dict[str, Any] = {}
    in_use: set[yaml.Node] = set()
    for key, node, place in list(_entries(_compose(path), path, "", in_use)):
        if key not in _KEYS and key != _HIDE_TIMESTAMP:
            if node not in in_use:  # or else the key is only there to hold an anchor
                (nearest,) = difflib.get_close_matches(key[:100], [*_KEYS, *_SECTIONS], 1, 0)
                say(f"{place}: the key {key} is unknown and ignored; the nearest is {nearest}")
        elif not isinstance(node, yaml.ScalarNode):
            raise UsageError(f"{place}: {key} takes a single value")
        elif node.tag != _NULL and (text := node.value.strip()):
            try:
                if key == _HIDE_TIMESTAMP:
                    values.setdefault("log_with_timestamp", not switch(text))
                else:
                    values[_KEYS[key][0]] = _KEYS[key][1](text)
            except ValueError as error:
                raise UsageError(f"{place}: {key}: {error}") from None
    return values


class _Loader(yaml.SafeLoader):
    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if BAD_BYTE in node.value:
            raise yaml.MarkedYAMLError(problem=NOT_UNICODE, problem_mark=node.start_mark)
        return node


def _compose(path: str) -> yaml.Node | None:
    """Only the tree of nodes: no object is built, and an alias is never expanded."""
    text = read_text(path, "config file", MAX_CONFIG_BYTES)
    # YAML forbids tabs, and text pasted from a web page has no-break spaces.
    text = re.sub(r"[\xa0\u202f]", " ", text).expandtabs(2)
    try:
        return yaml.compose(text, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise UsageError(f"{path}:{line}: not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}:{line}: not valid YAML: {error.reason}") from None
    except RecursionError:
        raise UsageError(f"{path}: not a config file: it is nested too deeply") from None


def _entries(
    root: yaml.Node | None, path: str, section: str, in_use: set[yaml.Node]
) -> Iterator[tuple[str, yaml.Node, str]]:
    """A section's keys with their values and places. `in_use` gains the mappings that are read.

    A mapping's own keys outrank those that it merges with `<<`, and an earlier merge a later one.
    Each mapping is read once, so merges that multiply or go in a circle take no longer.
    """
    waiting, visited, taken = [root], set(), set()
    while waiting:
        node = waiting.pop()
        if node is None or node.tag == _NULL or node in visited:
            continue
        visited.add(node)
        if node is not root and isinstance(node, yaml.SequenceNode):
            waiting += reversed(node.value)
            continue
        for key, value, place in _pairs(node, path, section):
            if key == f"{section}<<":
                waiting.append(value)
            elif key not in taken:
                taken.add(key)
                if key in _SECTIONS:
                    yield from _entries(value, path, f"{key}.", in_use)
                else:
                    yield key, value, place
    in_use |= visited


def _pairs(node: yaml.Node, path: str, section: str) -> Iterator[tuple[str, yaml.Node, str]]:
    if not isinstance(node, yaml.MappingNode):
        raise UsageError(
            f"{path}:{node.start_mark.line + 1}: {section.rstrip('.') or 'the file'} must hold "
            "lines of the form `key: value`, with a space after the colon"
        )
    seen = set()
    for key_node, value in node.value:
        place = f"{path}:{key_node.start_mark.line + 1}"
        if not isinstance(key_node, yaml.ScalarNode):
            raise UsageError(f"{place}: a key must be a plain word")
        key = section + key_node.value.strip().lower().replace("-", "_")
        if key in seen:
            raise UsageError(f"{place}: {key} is given twice; keep one")
        seen.add(key)
        yield key, value, place
