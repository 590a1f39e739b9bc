"""`run()`: a function, instead of a command, on several ranks."""

import contextlib
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from hvdp.environ import parse_list
from hvdp.launch.errors import Interrupted, JobFailed

T = TypeVar("T")
_OLD_SPELLINGS = {
    "np": "num_proc",
    "min_np": "min_num_proc",
    "max_np": "max_num_proc",
    "network_interface": "network_interfaces",
}


def run(
    func: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[T]:
    """Calls `func(*args, **kwargs)` in `num_proc` fresh interpreters; returns results by rank.

    `func` calls `hvd.init()` itself. It travels by cloudpickle, so closures and functions from a
    notebook work. If a rank fails, all end, and a RuntimeError carries that rank's traceback, with
    its exception as `__cause__`. The other arguments are those of `horovodrun`. An elastic job
    returns the results of its last group's first `min_num_proc` ranks.
    """
    given = dict(locals())
    # Imported only now, so that `import horovod` stays quick.
    from hvdp.control.environment import python_command
    from hvdp.launch import call
    from hvdp.launch.elastic.driver import driver_for
    from hvdp.launch.options.flags import parse_args
    from hvdp.launch.options.resolve import make_plan
    from hvdp.launch.output import fill_closed_streams

    if use_gloo and use_mpi:
        raise ValueError("Give only one of use_gloo and use_mpi.")
    if not callable(func):
        raise TypeError(f"run() needs a function to call, not {func!r}.")
    for old, new in _OLD_SPELLINGS.items():
        if given[old] is not None:
            warnings.warn(f"{old} is deprecated; use {new}.", DeprecationWarning, stacklevel=2)
            given[new] = given[old]
    options = parse_args([])
    vars(options).update({name: given[name] for name in vars(options).keys() & given.keys()})
    options.backend = "gloo" if use_gloo else "mpi" if use_mpi else None
    nics = given["network_interfaces"]
    options.nics = parse_list(nics) if isinstance(nics, str) else nics
    fill_closed_streams()
    options.command = python_command(call.__name__, executable)
    # Another interpreter has its own packages; it gets only the caller's folder.
    paths = sys.path if executable in (None, sys.executable) else sys.path[:1]
    payload = call.pack_call((func, args or (), kwargs or {}))
    driver = driver_for(make_plan(options))
    store = driver.pool.coordinator.shared.values
    store[call.CALL_KEY] = pickle.dumps((list(map(str, paths)), payload))
    try:
        ranks = driver.run()
    except Interrupted as error:
        if not error.by_ranks:
            signal.raise_signal(error.number)  # the caller's handler: KeyboardInterrupt, usually
        raise
    except JobFailed as error:
        if error.rank is None:
            raise
        trace, cause = store.get(call.outcome_key("traceback", error.rank)), None
        with contextlib.suppress(Exception):
            cause = pickle.loads(store.get(call.outcome_key("exception", error.rank)) or b"")
        raise RuntimeError(f"{error}\n\n{(trace or b'').decode()}".strip()) from cause
    results = []
    for rank in ranks:
        result = store.get(call.outcome_key("result", rank))
        if result is None:
            raise RuntimeError(f"rank {rank} exited before the function returned")
        results.append(pickle.loads(result))
    return results
