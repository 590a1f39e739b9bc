"""The `horovodrun` command."""

import argparse
import sys

from hvdp.control.environment import read_backend
from hvdp.launch import hosts, output
from hvdp.launch.errors import LaunchError, UsageError
from hvdp.launch.plan import LaunchPlan
from hvdp.launch.supervisor import Interrupted, Supervisor


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="horovodrun")
    parser.add_argument("-np", "--num-proc", type=int, required=True)
    parser.add_argument("-H", "--hosts")
    parser.add_argument("--mpi", dest="backend", action="store_const", const="mpi")
    parser.add_argument("--gloo", dest="backend", action="store_const", const="gloo")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args(argv)
    try:
        offered = hosts.parse_hosts(args.hosts or f"localhost:{args.num_proc}")
        taken = hosts.fill_hosts(offered, args.num_proc)
        Supervisor(LaunchPlan(args.command, taken, args.backend or read_backend())).run()
    except (UsageError, LaunchError) as error:
        output.say(str(error))
        if isinstance(error, Interrupted):
            return 128 + error.number
        return 2 if isinstance(error, UsageError) else 1
    return 0


def horovodrun() -> None:
    sys.exit(main(sys.argv[1:]))
