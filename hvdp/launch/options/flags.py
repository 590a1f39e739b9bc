"""The command line of `horovodrun`."""

import argparse
import difflib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from hvdp._version import HOROVOD_VERSION
from hvdp.environ import parse_list
from hvdp.launch.errors import UsageError
from hvdp.launch.options.settings import SETTINGS, Setting, number, switch, whole

_DESCRIPTION = """\
Starts a command on several ranks, on this host or over ssh:

  %(prog)s -np 4 python train.py
  %(prog)s -np 8 -H node1:4,node2:4 python train.py --epochs 10

The command begins at the first word that is not a flag."""

_IGNORED = "accepted for Horovod's sake, with no effect"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message.removeprefix("argument "))


def _checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


_COUNT: dict[str, Any] = {"type": _checked(whole), "metavar": "N"}
_SECONDS: dict[str, Any] = {"type": _checked(number), "metavar": "S"}


def build_parser(prog: str = "horovodrun") -> argparse.ArgumentParser:
    parser = _Parser(
        prog=prog,
        usage="%(prog)s -np N [flags] command ...",
        description=_DESCRIPTION,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, 2, 32),
    )
    # fmt: off
    add = parser.add_argument
    add("-np", "--num-proc", **_COUNT, help="number of ranks")
    add("--config-file", metavar="PATH", help="YAML file of settings; flags outrank it")
    add("--grace-seconds", **_SECONDS,
        help="how long ranks may take to end after SIGTERM or Ctrl-C (default: 30)")
    add("-cb", "--check-build", action="store_true", help="list what works on this host")
    add("-v", "--version", action="version", version=HOROVOD_VERSION,
        help="print the Horovod version whose interface this is")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    group = functools.cache(parser.add_argument_group)

    add = group("hosts").add_argument
    add("-H", "--hosts", metavar="LIST", help="name:slots,name:slots (default: this host)")
    add("-hostfile", "--hostfile", metavar="PATH", help="lines of `name slots=N` or `name:N`")
    add("-p", "--ssh-port", **_COUNT, help="ssh's port on the hosts")
    add("-i", "--ssh-identity-file", metavar="PATH", help="ssh's private key")
    add("--network-interface", "--network-interfaces", dest="nics", action="extend",
        type=parse_list, metavar="NAMES",
        help="interfaces for traffic between hosts; each host needs one (default: try all)")
    add("--start-timeout", **_SECONDS, help="limit for each start-up check (default: 30)")

    choose = group("transport").add_mutually_exclusive_group().add_argument
    for name, text in (
        ("gloo", "send data through Gloo, which comes with PyTorch"),
        ("mpi", "start the ranks with mpirun and send data through MPI"),
        ("jsrun", "taken as --mpi"),
    ):
        choose(f"--{name}", dest="backend", action="store_const", const=name, help=text)
    add = group("transport").add_argument
    add("--mpi-args", metavar="ARGS", help='more arguments for mpirun, as --mpi-args="..."')
    add("--binding-args", metavar="ARGS", help="mpirun's binding arguments (default: no binding)")
    add("--tcp", action="store_true", help="keep NCCL off InfiniBand")

    add = group("output").add_argument
    add("--output-filename", metavar="DIR", help="also write DIR/rank.N/stdout and stderr")
    add("-prefix-timestamp", "--prefix-output-with-timestamp", action="store_true",
        help="put the time before each line of output")
    add("--verbose", action="store_true", help="say what the launcher does")
    for flag, value in (("--log-hide-timestamp", False), ("--no-log-hide-timestamp", True)):
        add(flag, dest="log_with_timestamp", action="store_const", const=value,
            help=argparse.SUPPRESS)

    add = group("elastic training").add_argument
    add("--min-np", "--min-num-proc", dest="min_num_proc", **_COUNT,
        help="fewest ranks to go on with")
    add("--max-np", "--max-num-proc", dest="max_num_proc", **_COUNT, help="most ranks to use")
    add("--host-discovery-script", metavar="CMD", help="prints the hosts available now")
    add("--slots-per-host", dest="slots", **_COUNT, help="for hosts that it prints without slots")
    add("--elastic-timeout", **_SECONDS, help="how long to wait for enough slots")
    add("--reset-limit", **_COUNT, help="how often the ranks may be regrouped")
    add("--blacklist-cooldown-range", dest="cooldown_range", type=_checked(whole), nargs=2,
        metavar=("LO", "HI"), help="seconds before a failed slot is tried again")
    # fmt: on

    for setting in SETTINGS:
        title = _IGNORED if setting.ignored else setting.key.partition(".")[0].replace("_", " ")
        _add_setting(group(title), setting)
    group(_IGNORED).add_argument("--disable-cache", action="store_true", help="nothing is cached")
    return parser


def _add_setting(group: argparse._ArgumentGroup, setting: Setting) -> None:
    if setting.parse is not switch:
        kind, metavar = _checked(setting.parse), {str: "PATH", whole: "N"}.get(setting.parse, "X")
        group.add_argument(setting.flag, type=kind, metavar=metavar, help=setting.help)
        return
    off = setting.flag.replace("-with-", "-without-")
    off = off if off != setting.flag else setting.flag.replace("--", "--no-", 1)
    for flag, value, text in ((setting.flag, True, setting.help), (off, False, "the opposite")):
        text = argparse.SUPPRESS if setting.ignored and not value else text
        group.add_argument(flag, dest=setting.name, action="store_const", const=value, help=text)


def parse_args(argv: Sequence[str] | None = None, prog: str = "horovodrun") -> argparse.Namespace:
    """The flags and the command, with the config file's values where no flag was given."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = build_parser(prog)
    end = _end_of_flags(parser, words)
    options, unknown = parser.parse_known_args(words[:end])
    if unknown:
        flag = unknown[0].partition("=")[0]
        nearest = difflib.get_close_matches(flag, parser._option_string_actions, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else "see --help"
        raise UsageError(f"unknown flag {flag}; {hint}")
    options.command = words[end + 1 :] if words[end : end + 1] == ["--"] else words[end:]
    if options.config_file is not None:
        from hvdp.launch.options.config import read_config

        for name, value in read_config(options.config_file).items():
            if getattr(options, name) is None:
                setattr(options, name, value)
    return options


def _end_of_flags(parser: argparse.ArgumentParser, words: list[str]) -> int:
    """Where the command starts. argparse must not see its flags: it would judge them too."""
    for index, word in enumerate(words):
        if word == "--":
            return index
        if not word.startswith("-"):
            try:
                if parser.parse_known_args(words[: index + 1])[0].command:
                    return index
            except UsageError:
                # It may be the first of a flag's two values. Any other mistake raises again.
                if index + 1 == len(words) or words[index + 1].startswith("-"):
                    raise
                parser.parse_known_args(words[: index + 2])
    return len(words)
