"""Checks that a framework is installed, and that it has the private names that hvdp uses."""

import importlib.util
import pkgutil
from typing import Any, NamedTuple


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"This part of hvdp needs {module}, which is not installed. Install it, or "
            f'install the extra hvdp[{extra}]: `pip install ".[{extra}]"` in a clone.',
            name=module,
        )


class PrivateNames(NamedTuple):
    """Looks up what a framework does not promise to keep, for an adapter's `compat.py`."""

    framework: str
    installed: str
    tested: str

    def missing(self, name: str, feature: str) -> ImportError:
        return ImportError(
            f"hvdp does not work with {self.framework} {self.installed}, which lacks {name}. hvdp "
            f"needs that for {feature}. Upgrade hvdp, or install {self.framework} {self.tested}."
        )

    def get(self, name: str, feature: str) -> Any:
        """`name` has the form "package.module:attribute"."""
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise self.missing(name.replace(":", "."), feature) from error

    def attribute(self, owner: object, name: str, feature: str) -> Any:
        try:
            return getattr(owner, name)
        except AttributeError as error:
            raise self.missing(f"{type(owner).__name__}.{name}", feature) from error
