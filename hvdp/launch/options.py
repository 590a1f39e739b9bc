"""From what the user asked for, as flags or as arguments of `run()`, to a plan."""

import argparse
import os
import re
import shlex

from hvdp.control.environment import interface_names, read_backend
from hvdp.launch import hosts
from hvdp.launch.errors import UsageError
from hvdp.launch.output import say
from hvdp.launch.plan import LaunchPlan
from hvdp.launch.settings import SETTINGS, number, setting_variables

_ELASTIC_ONLY = {
    "max_num_proc": "--max-np",
    "slots": "--slots-per-host",
    "elastic_timeout": "--elastic-timeout",
    "reset_limit": "--reset-limit",
    "cooldown_range": "--blacklist-cooldown-range",
}


def make_plan(options: argparse.Namespace) -> LaunchPlan:
    """Raises UsageError. Says in one line each which of the options have no effect."""
    sources = [options.hosts, options.hostfile, options.host_discovery_script]
    if sum(source is not None for source in sources) > 1:
        raise UsageError("give only one of -H, --hostfile and --host-discovery-script")
    if options.host_discovery_script is not None or options.min_num_proc is not None:
        raise UsageError("elastic training (--min-np, --host-discovery-script) is not offered yet")
    taken = _choose_hosts(options)
    assignments, command = _split_assignments(options.command)
    variables = {**setting_variables(vars(options)), **assignments}
    if options.tcp:
        variables["NCCL_IB_DISABLE"] = "1"
    mpi_args = _split(options.mpi_args, "--mpi-args") + _split(
        options.binding_args, "--binding-args"
    )
    plan = LaunchPlan(
        command=command,
        hosts=taken,
        backend=_choose_backend(options.backend, variables, wants_mpirun=bool(mpi_args)),
        variables=variables,
        interfaces=list(options.nics or interface_names()),
        mpi_args=mpi_args,
        ssh_port=_ssh_port(options.ssh_port),
        ssh_identity_file=_identity_file(options.ssh_identity_file),
        start_timeout=_start_timeout(options.start_timeout),
        output_directory=options.output_filename,
        timestamps=options.prefix_output_with_timestamp,
        verbose=bool(options.verbose),
    )
    for notice in _notices(options, plan):
        say(notice)
    return plan


def _choose_hosts(options: argparse.Namespace) -> list[hosts.HostInfo]:
    count = options.num_proc
    if options.hosts is not None:
        offered = hosts.parse_hosts(options.hosts)
    elif options.hostfile is not None:
        offered = hosts.read_hostfile(options.hostfile)
    elif allocation := hosts.lsf_hosts():
        offered = allocation
        count = sum(host.slots for host in offered) if count is None else count
    else:
        offered = [hosts.HostInfo("localhost", count)]
    if count is None:
        raise UsageError("say how many ranks to start with -np N; see --help")
    taken = hosts.fill_hosts(offered, count)
    for host in taken:
        if host.slots > hosts.MAX_RANKS_PER_HOST:
            raise UsageError(
                f"{host.slots} ranks on {host.hostname} are over the limit of "
                f"{hosts.MAX_RANKS_PER_HOST} for one host"
            )
    return taken


def _split_assignments(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Leading NAME=value words set variables, as in a shell."""
    assignments: dict[str, str] = {}
    for index, word in enumerate(words):
        if not re.match(r"[A-Za-z_]\w*=", word, re.ASCII):
            return assignments, words[index:]
        name, _, value = word.partition("=")
        assignments[name] = value
    raise UsageError("no command was given; for example: horovodrun -np 2 python train.py")


def _split(text: str | None, flag: str) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise UsageError(f"{flag}: {str(error).lower()}") from None


def _choose_backend(flag: str | None, variables: dict[str, str], *, wants_mpirun: bool) -> str:
    try:
        backend = flag or read_backend({**os.environ, **variables})
    except ValueError as error:
        raise UsageError(str(error)) from None
    return "mpi" if backend == "jsrun" or (backend == "auto" and wants_mpirun) else backend


def _ssh_port(port: int | None) -> int | None:
    if port is not None and not 0 < port < 2**16:
        raise UsageError(f"--ssh-port: {port} is not from 1 to 65535")
    return port


def _identity_file(path: str | None) -> str | None:
    if path is None:
        return None
    path = os.path.abspath(os.path.expanduser(path))
    if not os.path.isfile(path):
        raise UsageError(f"--ssh-identity-file: {path} does not exist")
    return path


def _start_timeout(given: float | None) -> float:
    try:
        return given or number(os.environ.get("HOROVOD_START_TIMEOUT") or "0") or 30.0
    except ValueError as error:
        raise UsageError(f"HOROVOD_START_TIMEOUT: {error}") from None


def _notices(options: argparse.Namespace, plan: LaunchPlan) -> list[str]:
    notices = []
    for setting in SETTINGS:
        value = getattr(options, setting.name)
        if setting.ignored and value is not None and value is not False:
            notices.append(f"{setting.flag} has no effect: {setting.help}")
    for name, flag in _ELASTIC_ONLY.items():
        if getattr(options, name) is not None:
            notices.append(f"{flag} has no effect without --min-np or --host-discovery-script")
    if options.disable_cache:
        notices.append("--disable-cache has no effect: nothing is cached")
    if options.backend == "jsrun":
        notices.append("--jsrun is taken as --mpi; to use jsrun itself, start the script with it")
    if plan.mpi_args and plan.backend != "mpi":
        notices.append("--mpi-args and --binding-args have no effect with Gloo")
    return notices
