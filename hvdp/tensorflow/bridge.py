"""The one place where TensorFlow's tensors cross to the core, eagerly or from a graph.

A callback that blocks would hold one of TensorFlow's few inter-op threads, and ranks whose graphs
become ready in different orders would then deadlock. So in a graph, a call that may block runs
as the `map` function of a one-element dataset, whose kernel waits on a thread of its own.
"""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Container, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from hvdp.adapter import Array, contiguous
from hvdp.compression import Compressor
from hvdp.compression.catalogue import make_hook
from hvdp.compression.hooks import PairHook
from hvdp.errors import HorovodInternalError, MismatchError, NotInitializedError
from hvdp.gradients.hook import CommHook
from hvdp.tensorflow import compat

F = TypeVar("F", bound=Callable[..., Any])
HostFunction = Callable[..., Sequence[Any]]

_SMALL_BYTES = 16 << 10  # copying these is quicker than adopting them
_PRECONDITIONS = (MismatchError, NotInitializedError)
_callbacks: weakref.WeakValueDictionary[int, HostFunction] = weakref.WeakValueDictionary()
_keys = itertools.count()


def unconverted(function: F) -> F:
    """Keep AutoGraph out of `function` and all that it calls."""
    return tf.autograph.experimental.do_not_convert(function)


def to_array(tensor: tf.Tensor) -> Array:
    """A read-only view of an eager tensor on the host, or a copy of one elsewhere."""
    return contiguous(tensor if tensor.shape.rank else tensor.numpy())  # scalars may have no view


def to_tensor(array: Array) -> tf.Tensor:
    """Adopts the array's memory where TensorFlow can; it aborts on memory that is not aligned."""
    array = contiguous(array)
    if array.nbytes > _SMALL_BYTES and array.flags.writeable and array.ctypes.data % 64 == 0:
        if array.dtype.kind in "fiu" and array.dtype.isbuiltin == 1:
            return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
        if array.dtype.name == "bfloat16":
            return tf.bitcast(to_tensor(array.view(np.uint16)), tf.bfloat16)
    return tf.constant(array)


class _EagerPair(Compressor):
    """Runs a user's compressor eagerly, although the program may be in graph mode."""

    def __init__(self, pair: Any) -> None:
        self._pair = pair

    def compress(self, tensor: Any) -> tuple[Any, Any]:  # type: ignore[override]
        with compat.eager_mode():
            return self._pair.compress(to_tensor(tensor))

    def decompress(self, tensor: Any, ctx: Any) -> Any:  # type: ignore[override]
        with compat.eager_mode():
            return self._pair.decompress(to_tensor(tensor), ctx)


def hook_for(compression: Any) -> CommHook:
    hook = make_hook(compression, to_tensor, to_array)
    if type(hook) is not PairHook:
        return hook
    eager = PairHook(_EagerPair(compression), contiguous, to_array)
    eager.description = hook.description
    return eager


class GraphState:
    """What hvdp keeps on a graph."""

    def __init__(self) -> None:
        self.names: Counter[str] = Counter()
        """How often each name has been given to a collective."""
        self.callbacks: list[HostFunction] = []
        """Only weak references lead to these from elsewhere, so they live as long as the graph."""
        self.unordered: list[tf.Operation] = []
        """The collectives that are not in program order, which `join` must still follow."""
        self.has_tape = False
        self.local: list[Container[object]] = []
        """In a v1 graph, the keys of the local variables of each pass over the global set."""

    @staticmethod
    def of(graph: tf.Graph) -> GraphState:
        if not hasattr(graph, "_hvdp_state"):
            graph._hvdp_state = GraphState()
        return graph._hvdp_state


def graphs() -> list[tf.Graph]:
    """The graph being built, and then those of the functions that it is being built in."""
    found = [tf.compat.v1.get_default_graph()]
    while found[-1].building_function and compat.outer_graph(found[-1]).building_function:
        found.append(compat.outer_graph(found[-1]))
    return found


def _add_to_graph(callback: HostFunction) -> int:
    if compat.is_under_xla(tf.compat.v1.get_default_graph()):
        raise ValueError(
            "XLA cannot compile a call to hvdp. Pass jit_compile=False, or compile the forward "
            "and backward pass in a tf.function(jit_compile=True) of their own and call that "
            "from a plain tf.function, which then reduces and applies the gradients."
        )
    return _keep(callback)


def _keep(callback: HostFunction) -> int:
    """The key under which `callback` is found for as long as the present graph lives."""
    for graph in graphs():
        GraphState.of(graph).callbacks.append(callback)
    key = next(_keys)
    _callbacks[key] = callback
    return key


def with_gradient(
    outs: Sequence[tf.Tensor], sources: Sequence[tf.Tensor], backward: HostFunction
) -> list[tf.Tensor]:
    """In a graph, `outs` with `backward` as their gradient to as many `sources`.

    `tf.custom_gradient` would put the function into a table that is never emptied, and with it
    the graph and all that it holds.
    """
    key = tf.constant(_keep(backward), tf.int64)
    graph = tf.compat.v1.get_default_graph()
    with compat.stop_recording(), graph.gradient_override_map({"IdentityN": "HvdpGradient"}):
        results = list(tf.identity_n([*outs, *sources, key])[: len(outs)])
    compat.record_operation("hvdp", results, sources, backward)
    return results


@tf.RegisterGradient("HvdpGradient")
def _gradient(op: tf.Operation, *gradients: tf.Tensor | None) -> list[tf.Tensor | None]:
    count, backward = len(gradients) // 2, _callbacks[int(tf.get_static_value(op.inputs[-1]))]
    return [*[None] * count, *backward(*gradients[:count]), None]


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _call_now(function: HostFunction, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [to_tensor(out) for out in translated(function, *map(to_array, inputs))]


def translated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, and raise what a graph would raise in its place."""
    try:
        return function(*arguments)
    except _PRECONDITIONS as error:
        raise tf.errors.FailedPreconditionError(None, None, _describe(error)) from error
    except ValueError as error:
        raise tf.errors.InvalidArgumentError(None, None, _describe(error)) from error
    except HorovodInternalError as error:
        raise tf.errors.UnknownError(None, None, _describe(error)) from error


def _checked(function: Callable[..., Any], inputs: Sequence[Any], dtypes: Sequence[Any]) -> Any:
    """A callback that can fail with FailedPreconditionError, which no Python exception becomes.

    A hash table raises that type when it is given two values for one key, and its message quotes
    the key. So the error's text becomes the key, and the two values differ only after a failure.
    """

    def callback(*arrays: Any) -> list[Any]:
        try:
            return ["", np.int32(0), *function(*arrays)]
        except _PRECONDITIONS as error:
            nothing = [np.empty(0, dtype.as_numpy_dtype) for dtype in dtypes]
            return [f"\n\n{_describe(error)}\n\n", np.int32(1), *nothing]

    text, failed, *outs = tf.numpy_function(callback, inputs, [tf.string, tf.int32, *dtypes])
    table = tf.raw_ops.AnonymousHashTable(key_dtype=tf.string, value_dtype=tf.int32)
    keys, values = tf.stack([text, text]), tf.stack([0, failed])
    check = tf.raw_ops.InitializeTableV2(table_handle=table, keys=keys, values=values)
    with tf.control_dependencies([check]):
        return [tf.identity(out) for out in outs]


@cache
def _dispatcher(takes: tuple[tf.DType, ...], gives: tuple[tf.DType, ...]) -> Any:
    """One traced function serves all calls with these types; its first input says which."""

    def dispatch(key: Any, *arrays: Any) -> Sequence[Any]:
        return _callbacks[int(key)](*map(contiguous, arrays))

    def hvdp_call(*inputs: tf.Tensor) -> Any:
        return _checked(dispatch, inputs, gives)

    specs = [tf.TensorSpec(None, dtype) for dtype in (tf.int64, *takes)]
    with tf.Graph().as_default():  # so that no scope of the first caller's gets into it
        return tf.function(hvdp_call, autograph=False).get_concrete_function(*specs)


def blocking_call(
    function: HostFunction,
    inputs: Sequence[tf.Tensor],
    dtypes: Sequence[tf.DType],
    ordered: bool = False,
) -> list[tf.Tensor]:
    """`function` on the inputs' arrays. It returns arrays of `dtypes`, one or more.

    In a `tf.function` it always runs, and if `ordered`, in program order among stateful ops.
    """
    if tf.executing_eagerly():
        return _call_now(function, inputs)
    key = _add_to_graph(function)
    traced = _dispatcher(tuple(tensor.dtype.base_dtype for tensor in inputs), tuple(dtypes))
    unknown = tf.TensorShape(None)
    gives = {"output_types": list(dtypes), "output_shapes": [unknown] * len(dtypes)}
    with tf.device(None), tf.device("CPU:0"), tf.name_scope("hvdp"):
        components = [tf.constant(key, tf.int64), *inputs]
        source = tf.raw_ops.TensorDataset(
            components=components, output_shapes=[unknown] * len(components)
        )
        mapped = tf.raw_ops.MapDataset(
            input_dataset=source,
            other_arguments=[],
            f=traced,
            use_inter_op_parallelism=False,
            **gives,
        )
        outs = tf.raw_ops.DatasetToSingleElement(dataset=mapped, **gives)
    if not ordered and compat.run_independently([source.op, mapped.op, outs[0].op]):
        GraphState.of(tf.compat.v1.get_default_graph()).unordered.append(outs[0].op)
    return list(outs)


def quick_call(
    function: Callable[..., int], inputs: Sequence[tf.Tensor], stateful: bool = True
) -> tf.Tensor:
    """An int32 scalar from a `function` that does not wait for other ranks.

    One that is not `stateful` runs as soon as its inputs are ready, if its result is used.
    """

    def callback(*arrays: Any) -> list[Any]:
        return [np.int32(function(*map(contiguous, arrays)))]

    if tf.executing_eagerly():
        return _call_now(callback, inputs)[0]
    _add_to_graph(callback)
    with tf.device(None), tf.device("CPU:0"):
        (out,) = tf.numpy_function(callback, inputs, [tf.int32], stateful, name="hvdp")
    out.set_shape([])
    return out
