"""The `horovodrun` command, which is also `hvdp run`."""

import sys
from typing import NoReturn

from hvdp.launch.build import describe_build, shadowing_problem
from hvdp.launch.elastic.driver import driver_for
from hvdp.launch.errors import Interrupted, LaunchError, UsageError
from hvdp.launch.options.flags import parse_args
from hvdp.launch.options.resolve import make_plan
from hvdp.launch.output import fill_closed_streams, lost, say


def main(argv: list[str], prog: str = "hvdp run") -> int:
    """Returns 0, 1 for a failed job, 2 for a wrong request, or 128 + the signal that ended it."""
    fill_closed_streams()
    try:
        options = parse_args(argv, prog)
        if problem := shadowing_problem():
            say(f"warning: {problem}")
        if options.check_build:
            print(describe_build(options.verbose))
        else:
            driver_for(make_plan(options)).run()
    except (UsageError, LaunchError) as error:
        say(str(error))
        if isinstance(error, Interrupted):
            return 128 + error.number
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:  # before any rank was started
        return 130
    for stream, reason in lost.items():
        say(f"every rank succeeded, but some of their {stream} was lost: {reason}")
    return 1 if lost else 0


def horovodrun() -> NoReturn:
    sys.exit(main(sys.argv[1:], "horovodrun"))
