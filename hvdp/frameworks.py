"""The first thing that an adapter does: check that its framework is there."""

from __future__ import annotations

import importlib.util


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"This part of hvdp needs {module}, which is not installed. Install it, or "
            f'install the extra hvdp[{extra}]: `pip install ".[{extra}]"` in a clone.',
            name=module,
        )
