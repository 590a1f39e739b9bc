"""Typed messages as JSON. Nothing here unpickles: decoding builds only the declared types."""

import dataclasses
import functools
import json
import typing
from types import SimpleNamespace, UnionType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # it only informs type checkers, and Python 3.10 lacks it
    dataclass_transform = lambda **_: lambda cls: cls  # noqa: E731

T = TypeVar("T")
_TYPES: dict[str, type["Message"]] = {}
_field_types = functools.cache(typing.get_type_hints)


@dataclass_transform(field_specifiers=(dataclasses.field,))
class Message(SimpleNamespace):
    """Each subclass is a dataclass, and needs a name that no other has.

    Fields hold JSON's values, bytes, dataclasses, and lists, tuples, dictionaries or optionals of
    those. A field named `body` travels as raw bytes, so it may be large.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Every process pays at its start for each method and docstring that is generated here.
        cls.__doc__ = cls.__doc__ or cls.__name__
        _TYPES[cls.__name__.lower()] = dataclasses.dataclass(eq=False, repr=False)(cls)


class Reply(Message):
    id: int
    result: Any = None
    error: str = ""
    body: bytes = b""


class Query(Message, Generic[T]):
    """A message that is answered with a `T`, or refused."""

    id: int = dataclasses.field(default=0, kw_only=True)

    def reply(self, result: T) -> Reply:
        return Reply(self.id, body=result) if isinstance(result, bytes) else Reply(self.id, result)

    def refuse(self, reason: str) -> Reply:
        return Reply(self.id, error=reason)

    def result_of(self, reply: Reply) -> T:
        (kind,) = typing.get_args(vars(type(self))["__orig_bases__"][0])
        return typing.cast(T, reply.body if kind is bytes else _build(kind, reply.result))


def dumps(value: object) -> bytes:
    return json.dumps(value, default=lambda x: x.hex() if type(x) is bytes else vars(x)).encode()


def loads(kind: type[T], data: bytes) -> T:
    return _build(kind, json.loads(data))


def encode(message: Message) -> tuple[bytes, bytes]:
    """Returns the header and the body."""
    fields = {"op": type(message).__name__.lower(), **vars(message)}
    body = fields.pop("body", b"")
    return dumps(fields), body


def decode(header: bytes, body: bytes) -> Message:
    fields = json.loads(header)
    return _build(_TYPES[fields.get("op", "reply")], {**fields, "body": body})


def _build(kind: Any, value: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if value is None or isinstance(value, bytes):
        return value
    if origin in (UnionType, typing.Union):
        return _build(parts[0], value)
    if origin in (list, tuple) and parts[0] in (int, str):  # these grow with the job
        return origin(value)
    if origin in (list, tuple):
        return origin(_build(parts[0], each) for each in value)
    if origin is dict:
        return {key: _build(parts[1], each) for key, each in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        # Unknown fields are skipped, so that a rank of another version gets a proper refusal.
        types = _field_types(kind)
        return kind(**{name: _build(types[name], value[name]) for name in types if name in value})
    return bytes.fromhex(value) if kind is bytes else value
