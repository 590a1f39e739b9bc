"""The `hvdp` command."""

import importlib
import sys

from hvdp._version import __version__
from hvdp.errors import HorovodInternalError
from hvdp.log import printable

# Each module has `main(argv) -> int`, and is imported only when its command is given.
_COMMANDS = {
    "run": ("hvdp.launch.cli", "start a script on several ranks; the same as horovodrun"),
    "check": ("hvdp.diagnostics.check", "verify and time the collectives, under any launcher"),
    "report": ("hvdp.diagnostics.report", "say where the time in a timeline went"),
    "plan": ("hvdp.diagnostics.plan", "predict step time and scaling for each compressor"),
}
_ROWS = "".join(f"  {name:8}{summary}\n" for name, (_, summary) in _COMMANDS.items())
_USAGE = f"usage: hvdp COMMAND ...\n\n{_ROWS}\n`hvdp COMMAND --help` says more."


def main(argv: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "-v", "--version"):
        print(_USAGE if name in ("-h", "--help") else __version__)
        return 0
    if name not in _COMMANDS:
        print(f"hvdp: unknown command {name!r}; there are: {', '.join(_COMMANDS)}", file=sys.stderr)
        return 2
    try:
        return int(importlib.import_module(_COMMANDS[name][0]).main(rest))
    except (ValueError, OSError, HorovodInternalError) as error:
        print(printable(f"hvdp {name}: {error}", lines=True), file=sys.stderr)
        return 1
