"""Refuses `mpi4py.MPI` in ranks that MPI did not start, where each would be a world of one.

Python runs this before the script, so the order of the script's imports does not matter. It may
run in an interpreter that has no hvdp. Code that treats MPI as optional sees an ImportError.
"""

import contextlib
import importlib
import os
import sys


class _RefuseMpi:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        size = os.environ.get("HVDP_STARTED_WITHOUT_MPI")
        if name != "mpi4py.MPI" or size is None:
            return
        if getattr(sys.modules["mpi4py"], "rc").initialize:  # noqa: B009
            raise ImportError(
                f"This script uses MPI, but its {size} ranks were started without it, so each "
                "would have a COMM_WORLD of its own. Start it with `horovodrun --mpi`."
            )


def _install() -> None:
    sys.meta_path.insert(0, _RefuseMpi)
    here = os.path.dirname(os.path.abspath(__file__))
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
