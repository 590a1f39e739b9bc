"""`--config-file`: Horovod's YAML settings, with the file and line in every complaint."""

import difflib
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from hvdp.launch.errors import UsageError
from hvdp.launch.files import read_text
from hvdp.launch.output import say
from hvdp.launch.settings import SETTINGS, number, switch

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
    for key, node, place in _entries(_compose(path), path, ""):
        if key not in _KEYS and key != _HIDE_TIMESTAMP:
            say(f"{place}: the key {key} is unknown and ignored; the nearest is {_nearest(key)}")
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


def _compose(path: str) -> yaml.Node | None:
    """Only the tree of nodes: no object is built, and an alias is never expanded."""
    text = read_text(path, "config file", MAX_CONFIG_BYTES)
    # YAML forbids tabs, and text pasted from a web page has no-break spaces.
    text = re.sub(r"[\xa0\u202f]", " ", text)
    text = "".join(map(_expand_tabs, re.split(r"(?m)^(?=[^\s#])", text)))
    try:
        return yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise UsageError(f"{path}:{line}: not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}:{line}: not valid YAML: {error.reason}") from None
    except RecursionError:
        raise UsageError(f"{path}: not a config file: it is nested too deeply") from None


def _expand_tabs(section: str) -> str:
    """A tab is as wide as the indent of the section's first line that has spaces for one."""
    indent = re.search(r"(?m)^ +(?=[^\s#])", section)
    return section.expandtabs(len(indent[0]) if indent else 8)


def _entries(
    node: yaml.Node | None, path: str, section: str
) -> Iterator[tuple[str, yaml.Node, str]]:
    if node is None or node.tag == _NULL:
        return
    if not isinstance(node, yaml.MappingNode):
        raise UsageError(
            f"{path}:{node.start_mark.line + 1}: {section.rstrip('.') or 'the file'} must hold "
            "lines of the form `key: value`, with a space after the colon"
        )
    seen: dict[str, int] = {}
    for key_node, value in node.value:
        line = key_node.start_mark.line + 1
        if not isinstance(key_node, yaml.ScalarNode):
            raise UsageError(f"{path}:{line}: a key must be a plain word")
        key = section + key_node.value.strip().lower().replace("-", "_")
        if seen.setdefault(key, key_node.start_mark.index) != key_node.start_mark.index:
            raise UsageError(f"{path}:{line}: {key} is given twice; keep one")
        if key in _SECTIONS:
            yield from _entries(value, path, f"{key}.")
        else:
            yield key, value, f"{path}:{line}"


def _nearest(key: str) -> str:
    def likeness(known: str) -> float:
        whole = difflib.SequenceMatcher(None, key, known).ratio()
        last = difflib.SequenceMatcher(None, key.split(".")[-1], known.split(".")[-1]).ratio()
        return 2 * last + whole

    return max([*_KEYS, *_SECTIONS], key=likeness)
