"""From what the user asked for, as flags or as arguments of `run()`, to a plan."""

import argparse
import os
import re
import shlex

from hvdp import environ
from hvdp.control.environment import read_backend
from hvdp.control.net.network import interface_names
from hvdp.launch.errors import UsageError
from hvdp.launch.hosts import lists
from hvdp.launch.hosts.discovery import HostDiscoveryScript
from hvdp.launch.options.settings import SETTINGS, setting_variables
from hvdp.launch.output import say
from hvdp.launch.plan import ElasticPlan, LaunchPlan

_ELASTIC_ONLY = {
    "max_num_proc": "--max-np",
    "slots": "--slots-per-host",
    "elastic_timeout": "--elastic-timeout",
    "reset_limit": "--reset-limit",
    "cooldown_range": "--blacklist-cooldown-range",
}


def make_plan(options: argparse.Namespace) -> LaunchPlan:
    """Raises UsageError. Says in one line each which of the options have no effect."""
    try:
        plan = _resolve(options)
    except ValueError as error:  # also from the readers of variables, which the ranks share
        raise UsageError(str(error)) from None
    _warn_of_unused_options(options, plan)
    return plan


def _resolve(options: argparse.Namespace) -> LaunchPlan:
    sources = [options.hosts, options.hostfile, options.host_discovery_script]
    if sum(source is not None for source in sources) > 1:
        raise UsageError("give only one of -H, --hostfile and --host-discovery-script")
    is_elastic = options.host_discovery_script is not None or options.min_num_proc is not None
    elastic = _elastic_plan(options) if is_elastic else None
    taken = [] if elastic else _choose_hosts(options)
    assignments, command = _split_assignments(options.command)
    variables = {**setting_variables(vars(options)), **assignments}
    if options.tcp:
        variables["NCCL_IB_DISABLE"] = "1"
    mpi_args = _split(options.mpi_args, "--mpi-args")
    mpi_args += _split(options.binding_args, "--binding-args")
    port, key = options.ssh_port, options.ssh_identity_file
    if port is not None and not 0 < port < 2**16:
        raise UsageError(f"--ssh-port: {port} is not from 1 to 65535")
    if key is not None and not os.path.isfile(key := os.path.abspath(os.path.expanduser(key))):
        raise UsageError(f"--ssh-identity-file: {key} does not exist")
    backend = options.backend or read_backend({**os.environ, **variables})
    grace = options.grace_seconds  # which may be 0, unlike a timeout
    if backend == "jsrun" or (backend == "auto" and mpi_args):
        backend = "mpi"
    if elastic and backend == "mpi":
        raise UsageError("an elastic job cannot use MPI, which does not survive a rank's death")
    return LaunchPlan(
        command=command,
        hosts=taken,
        # In an elastic job --gloo says only "not MPI", and one host needs no Gloo.
        backend="auto" if elastic else backend,
        variables=variables,
        interfaces=list(options.nics or interface_names()),
        mpi_args=mpi_args,
        ssh_port=port,
        ssh_identity_file=key,
        start_timeout=options.start_timeout or environ.number("HOROVOD_START_TIMEOUT", 0) or 30.0,
        grace=environ.number("HVDP_GRACE_SECONDS", 30.0) if grace is None else grace,
        output_directory=options.output_filename,
        timestamps=options.prefix_output_with_timestamp,
        verbose=bool(options.verbose),
        elastic=elastic,
    )


def _listed_hosts(options: argparse.Namespace) -> list[lists.HostInfo] | None:
    if options.hosts is not None:
        return lists.parse_hosts(options.hosts)
    return None if options.hostfile is None else lists.read_hostfile(options.hostfile)


def _choose_hosts(options: argparse.Namespace) -> list[lists.HostInfo]:
    count, offered = options.num_proc, _listed_hosts(options)
    if offered is None and (offered := lists.lsf_hosts()):
        if count is None:
            count = sum(host.slots for host in offered)
            say(f"starting a rank for each of LSF's {count} slots; for one per GPU, give -np")
        offered = lists.spread_evenly(offered, count)
    if count is None:
        raise UsageError("say how many ranks to start with -np N; see --help")
    return lists.fill_hosts(offered or [lists.HostInfo("localhost", count)], count)


def _elastic_plan(options: argparse.Namespace) -> ElasticPlan:
    counts = {"-np": options.num_proc, "--min-np": options.min_num_proc}
    if set(counts.values()) == {None}:
        raise UsageError("say how many ranks to start with -np N; see --help")
    counts |= {"--max-np": options.max_num_proc, "--slots-per-host": options.slots}
    for flag, count in counts.items():
        if count is not None and not 1 <= count <= lists.MAX_RANKS:
            raise UsageError(f"{flag} must be from 1 to {lists.MAX_RANKS}, not {count}")
    least = options.min_num_proc or options.num_proc
    start, most = max(options.num_proc or 0, least), options.max_num_proc or lists.MAX_RANKS
    if most < start:
        raise UsageError(f"--max-np {most} is below the {start} ranks of -np or --min-np")
    script, every = options.host_discovery_script, []
    if script is None:
        here = lists.HostInfo("localhost", options.max_num_proc or start)
        offered = _listed_hosts(options) or lists.lsf_hosts() or [here]
        every = lists.fill_hosts(offered, max(sum(host.slots for host in offered), start))
    else:
        script = HostDiscoveryScript(script, options.slots)
    timeout = options.elastic_timeout or environ.number("HOROVOD_ELASTIC_TIMEOUT", 0) or 600.0
    cooldown = options.cooldown_range
    if cooldown is not None and not (
        len(cooldown) == 2 and 1 <= cooldown[0] <= cooldown[1] <= 3600
    ):
        raise UsageError(
            "--blacklist-cooldown-range takes LO and HI, with 1 <= LO <= HI <= 3600, "
            f"not {' '.join(map(str, cooldown))}"
        )
    hosts = {host.hostname: host.slots for host in every}
    return ElasticPlan(script, hosts, start, least, most, timeout, options.reset_limit, cooldown)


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


def _warn_of_unused_options(options: argparse.Namespace, plan: LaunchPlan) -> None:
    for setting in SETTINGS:
        value = getattr(options, setting.name)
        if setting.ignored and value is not None and value is not False:
            say(f"{setting.flag} has no effect: {setting.help}")
    for name, flag in _ELASTIC_ONLY.items():
        if getattr(options, name) is not None and not plan.elastic:
            say(f"{flag} has no effect without --min-np or --host-discovery-script")
    if options.disable_cache:
        say("--disable-cache has no effect: nothing is cached")
    if options.backend == "jsrun":
        say("--jsrun is taken as --mpi; to use jsrun itself, start the script with it")
    if plan.mpi_args and plan.backend != "mpi":
        say("--mpi-args and --binding-args have no effect with Gloo")
