"""Keeps a rank from taking itself for a world of one, even if its script never imports hvdp.

It refuses `mpi4py.MPI` in ranks that MPI did not start, and a real Horovod; code that treats them
as optional sees an ImportError. And it has `hvdp.lonely` watch the trainers.

Python runs this before the script, so the order of the script's imports does not matter. It may
run in an interpreter that has no hvdp.
"""

import contextlib
import importlib
import importlib.machinery
import os
import sys
import types


class _Refusals:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        size = os.environ.get("HVDP_STARTED_WITHOUT_MPI")
        if name == "mpi4py.MPI" and size and sys.modules["mpi4py"].rc.initialize:
            raise ImportError(
                f"This script uses MPI, but its {size} ranks were started without it, so each "
                "would have a COMM_WORLD of its own. Start it with `horovodrun --mpi`."
            )
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "horovod" else None
        if spec and os.path.basename(spec.origin or "") == "__init__.py":
            raise ModuleNotFoundError(
                f"{spec.origin} is not hvdp's `horovod`, and cannot join this job's ranks. Either "
                "`import hvdp` instead, or `pip uninstall horovod` and then reinstall hvdp."
            )


def _watch_trainers(package: str) -> None:
    """Loads the one file under its own name, so that `hvd.init()` finds the same module."""
    path = os.path.join(package, "lonely.py")
    module = sys.modules["hvdp.lonely"] = types.ModuleType("hvdp.lonely")
    module.__file__ = path
    importlib.machinery.SourceFileLoader(module.__name__, path).exec_module(module)
    module.watch(int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"]))


def _install() -> None:
    sys.meta_path.insert(0, _Refusals)
    here = os.path.dirname(os.path.abspath(__file__))
    is_rank = all(os.environ.get(f"HOROVOD_{name}", "").isdecimal() for name in ("RANK", "SIZE"))
    if is_rank and sys.version_info >= (3, 10):
        _watch_trainers(os.path.dirname(os.path.dirname(here)))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    # Run the sitecustomize that this one hides, if there is one.
    this = sys.modules.pop(__name__)
    try:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _install()
