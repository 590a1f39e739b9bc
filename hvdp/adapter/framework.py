"""`Framework`, which an adapter implements, and the `Collective` and `Call` that it is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from hvdp.core import calls, runtime
from hvdp.core.collectives import Arrays
from hvdp.core.communicator import Communicator
from hvdp.core.process_sets import ProcessSet
from hvdp.core.request import Request
from hvdp.gradients.functional import VariableKey
from hvdp.gradients.hook import CommHook

T = TypeVar("T")
"""A framework's tensor."""


class Framework(Protocol[T]):
    """All that the shared code needs of a framework.

    `apply` is the only way in which tensors reach a collective. The three operations after it
    serve the gradient rules, and must be differentiable themselves, for higher derivatives. The
    last three methods have defaults, which a subclass inherits.
    """

    def apply(self, call: Call, collective: Collective, tensors: Sequence[T]) -> Sequence[T]:
        """One result for each tensor, from `call.run`, which happens now or when a graph runs.

        The results' gradients go to `collective.backward`, along with `collective.saved`.
        """

    def scale(self, tensor: T, factor: Any) -> T:
        """`tensor` times a saved number, in the tensor's dtype."""

    def keep_if(self, condition: Any, tensor: T) -> T:
        """`tensor` or zeros, by a saved flag. Either way the result must depend on `tensor`."""

    def pad_rows(self, tensor: T, count: Any) -> T:
        """`tensor`, followed by a saved number of rows of zeros."""

    def hook_for(self, compression: Any) -> CommHook:
        """`make_hook`, with the conversions that a user's own compressor needs."""

    def is_variable(self, value: object) -> bool:
        """Whether `value` is a weight that a user may list, as in `groups`."""
        return False

    def key_of(self, variable: object) -> VariableKey:
        """A hashable object that stands for the variable."""
        return VariableKey.of(variable)

    def apply_compressed(
        self, call: Call, collective: Collective, tensors: Sequence[T], compression: Any
    ) -> list[T]:
        """`apply`, between a compressor's `compress` and `decompress` of each tensor."""
        pairs = [compression.compress(tensor) for tensor in tensors]
        results = self.apply(call, collective, [tensor for tensor, _ in pairs])
        return list(map(compression.decompress, results, [context for _, context in pairs]))


class Collective:
    """One of the five collectives with its arguments. It holds no tensor to send and no name."""

    keeps_shape: ClassVar[bool] = False
    """Whether each result has the shape of its input. Otherwise the first dimension differs."""
    saved_dtypes: ClassVar[tuple[str, ...]] = ()

    def request(self, comm: Communicator, arrays: Arrays, outs: Any, device: str) -> Request:
        """`outs` is None or, if it `keeps_shape`, may be arrays for the results."""
        raise NotImplementedError

    def saved(self, request: Any, inputs: Arrays) -> Sequence[Any]:
        """What `backward` must know of a finished request, as numbers or lists of them.

        A graph carries them as tensors of `saved_dtypes`, so it stays right if the job is resized.
        """
        return ()

    def backward(
        self, framework: Framework[T], call: Call, gradients: Mapping[int, T], *saved: Any
    ) -> Sequence[T]:
        """The inputs' gradients, from those of the results by position. All members call."""
        raise NotImplementedError


class Call(NamedTuple):
    """How ranks recognise one collective. Without a name, it goes by its number within `kind`."""

    kind: str
    name: str | None
    process_set: ProcessSet

    @property
    def comm(self) -> Communicator:
        """Looked up at each use, since the job may be resized after a function was traced."""
        return runtime.communicator(self.process_set)

    def backward(self) -> Call:
        """The call that this one's backward pass makes."""
        return self._replace(kind=self.kind + ".grad")

    def run(self, collective: Collective, arrays: Arrays) -> Request:
        """Send contiguous arrays, and wait. The request's `result` begins with one for each."""
        comm = self.comm
        request = collective.request(comm, arrays, None, "cpu")
        calls.run(comm, request, self.kind, self.name)
        return request
