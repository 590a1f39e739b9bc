"""Several hosts on one machine: network namespaces on a private switch, each with a real sshd.

    with Cluster(2, rate="1gbit") as cluster:
        done = cluster.horovodrun([2, 2], sys.executable, "train.py")
        print(done.stdout, cluster.hosts[1].bytes_sent())

Each host has its own name, /dev/shm and interface name; files and process ids are shared. No
packet can leave the namespaces. Needs root, iproute2 and openssh-server.
"""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SPARE_PORT = 2222  # sshd listens here too, and takes only `Cluster.spare_key` there
_TOOLS_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

_BOOT = """
set -e
hostname "$1"
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /run
mkdir /run/sshd
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/ssh_config" /etc/ssh/ssh_config
[ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf
exec "$3" -D -e -f "$2/sshd_config"
"""

_SSHD_CONFIG = """
Port 22
Port {spare_port}
HostKey {folder}/host_key
PidFile none
UsePAM no
StrictModes no
PasswordAuthentication no
MaxStartups 100
AuthorizedKeysFile {folder}/key.pub
Match LocalPort {spare_port}
    AuthorizedKeysFile {folder}/spare_key.pub
"""

_SSH_CONFIG = """
IdentityFile {folder}/key
IdentitiesOnly yes
UserKnownHostsFile {folder}/known_hosts
KexAlgorithms curve25519-sha256
"""


def _tool(name):
    path = shutil.which(name, path=_TOOLS_PATH)
    if path is None:
        raise RuntimeError(f"{name} is missing: apt-get install iproute2 openssh-server nftables")
    return path


def _run(name, *words):
    done = subprocess.run([_tool(name), *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} {' '.join(map(str, words))}: {done.stderr}")
    return done.stdout


def _limit_rate(namespace, interface, rate):
    shape = ["tbf", "rate", rate, "burst", "256kb", "latency", "50ms"]
    _run("tc", "-n", namespace, "qdisc", "replace", "dev", interface, "root", *shape)


class Host:
    def __init__(self, index, namespace):
        self.name = f"host{index}"
        self.address = f"10.77.0.{index + 1}"
        self.interface = f"link{index}"
        self.namespace = namespace
        self.sshd = None

    def command(self, *words, cwd=None):
        """A command line that runs `words` on this host, as the same process."""
        enter = [
            "-t",
            str(self.sshd.pid),
            "--net",
            "--uts",
            "--ipc",
            "--mount",
            f"--wd={cwd or os.getcwd()}",
        ]
        return [_tool("nsenter"), *enter, *map(str, words)]

    def run(self, *words, cwd=None, timeout=120, **options):
        command = self.command(*words, cwd=cwd)
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)

    def ip(self, *words):
        return _run("ip", "-n", self.namespace, *words)

    def bytes_sent(self):
        return self._counters()["tx"]["bytes"]

    def bytes_received(self):
        return self._counters()["rx"]["bytes"]

    def _counters(self):
        return json.loads(self.ip("-s", "-j", "link", "show", self.interface))[0]["stats64"]

    def limit_rate(self, rate):
        """Limits what this host sends, in tc's units, such as "1gbit"."""
        _limit_rate(self.namespace, self.interface, rate)

    @contextlib.contextmanager
    def firewall(self, rule):
        """Applies an nftables rule to incoming packets, such as "tcp dport != 22 drop"."""
        nft = ["netns", "exec", self.namespace, _tool("nft")]
        chain = f"chain in {{ type filter hook input priority 0; iifname lo accept; {rule}; }}"
        _run("ip", *nft, f"table inet test {{ {chain}; }}")
        try:
            yield
        finally:
            _run("ip", *nft, "delete table inet test")

    def pids(self):
        """Every process on this host but its sshd's listener."""
        pids = set(map(int, _run("ip", "netns", "pids", self.namespace).split()))
        return pids - {self.sshd.pid} if self.sshd else pids


class Cluster:
    """`rate` limits each host's link. `decoys` gives every host one and the same unconnected
    address, listed first, as Docker's bridge does."""

    def __init__(self, count=2, rate=None, decoys=False):
        tag = f"hvdp-{secrets.token_hex(4)}"
        self.hosts = [Host(index, f"{tag}-{index}") for index in range(count)]
        self._switch = f"{tag}-switch"
        self._rate = rate
        self._decoys = decoys

    def __enter__(self):
        if os.geteuid() != 0:
            raise RuntimeError("Making network namespaces needs root.")
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hosts-")))
            self.spare_key = self.folder / "spare_key"
            self._write_files()
            _run("ip", "netns", "add", self._switch)
            stack.callback(_run, "ip", "netns", "delete", self._switch)
            _run("ip", "-n", self._switch, "link", "add", "switch", "up", "type", "bridge")
            for host in self.hosts:
                _run("ip", "netns", "add", host.namespace)
                stack.callback(self._remove, host)
                self._connect(host)
                self._boot(host)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def host_list(self, slots):
        """The value of -H for these slot counts, one per host."""
        return ",".join(f"{host.name}:{n}" for host, n in zip(self.hosts, slots, strict=True) if n)

    def horovodrun_command(self, slots, *words, cwd=None, python=sys.executable):
        """`horovodrun` on the first host; `words` are further flags, then the command."""
        flags = ["-np", sum(slots), "-H", self.host_list(slots)]
        return self.hosts[0].command(python, "-m", "hvdp", "run", *flags, *words, cwd=cwd)

    def horovodrun(self, slots, *words, cwd=None, python=sys.executable, timeout=120, **options):
        command = self.horovodrun_command(slots, *words, cwd=cwd, python=python)
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)

    def _write_files(self):
        for key in ("key", "spare_key", "host_key"):
            _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key)
        values = {"folder": self.folder, "spare_port": SPARE_PORT}
        (self.folder / "sshd_config").write_text(_SSHD_CONFIG.format(**values))
        (self.folder / "ssh_config").write_text(_SSH_CONFIG.format(**values))
        names = "".join(f"{host.address} {host.name}\n" for host in self.hosts)
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")

    def _connect(self, host):
        host.ip("link", "set", "lo", "up")
        if self._decoys:
            host.ip("link", "add", "docker0", "up", "type", "veth", "peer", "name", "container")
            host.ip("link", "set", "container", "up")
            host.ip("address", "add", "10.88.0.1/24", "dev", "docker0")
        peer = ["peer", "name", host.name, "netns", self._switch]
        host.ip("link", "add", host.interface, "up", "type", "veth", *peer)
        host.ip("address", "add", f"{host.address}/24", "dev", host.interface)
        _run("ip", "-n", self._switch, "link", "set", host.name, "master", "switch", "up")
        if self._rate:
            host.limit_rate(self._rate)
            if len(self.hosts) > 2:  # several hosts may then send to one
                _limit_rate(self._switch, host.name, self._rate)

    def _boot(self, host):
        log = self.folder / f"{host.name}.log"
        enter = [_tool("ip"), "netns", "exec", host.namespace, "unshare", "-uim"]
        with log.open("w") as file:
            host.sshd = subprocess.Popen(
                [*enter, "sh", "-c", _BOOT, "sh", host.name, self.folder, _tool("sshd")],
                env={"PATH": _TOOLS_PATH},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        while not all(f"port {port}." in log.read_text() for port in (22, SPARE_PORT)):
            if host.sshd.poll() is not None:
                raise RuntimeError(f"sshd did not start: {log.read_text()}")
            time.sleep(0.01)

    def _remove(self, host):
        if host.sshd:
            host.sshd.kill()
            host.sshd.wait()
        for pid in host.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        _run("ip", "netns", "delete", host.namespace)
