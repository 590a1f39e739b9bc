"""Who gets a job's secret under launchers that have no private channel."""

import contextlib
import os
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest

from hvdp.control.net import codec, wire
from hvdp.control.net.network import Endpoint
from hvdp.control.rank import admission, rendezvous
from hvdp.errors import HorovodInternalError
from tests.harness import ROOT
from tests.launch.support import last_line, listening_addresses, reports, wait_until
from tests.launch.test_variables import parse, start, waiting_rank

SECRET = "what only these ranks know"
NOBODY = 65534


@pytest.fixture(autouse=True)
def secret_file(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("HVDP_SECRET", raising=False)
    (tmp_path / ".config/hvdp").mkdir(parents=True)
    return tmp_path / ".config/hvdp/secret"


@pytest.fixture
def inviting(monkeypatch):
    """Leaves out the coordinator's process."""

    def endpoint(size, outside, secret, if_late):
        return Endpoint(("127.0.0.1",), 1, secret)

    monkeypatch.setattr(admission, "start_coordinator", endpoint)
    return lambda: admission.inviting(2, outside=False)


@contextlib.contextmanager
def as_another_user():
    if os.geteuid() != 0 and "CI" not in os.environ:
        pytest.skip("becoming another user needs root")
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.mark.parametrize("shared", ["", SECRET])
def test_each_job_has_a_secret_of_its_own_which_its_invitation_lacks(monkeypatch, inviting, shared):
    monkeypatch.setenv("HVDP_SECRET", shared)
    with inviting() as (endpoint, invitation), inviting() as (other, _):
        assert admission.accept(invitation) == endpoint != other
        said = codec.dumps(invitation).decode()
        assert endpoint.secret.hex() not in said and SECRET.encode().hex() not in said


def test_on_one_host_both_ends_check_the_others_user(inviting):
    with inviting() as (_, invitation), socket.socket(socket.AF_UNIX) as asker:
        with as_another_user(), pytest.raises(HorovodInternalError, match=r"user \(uid 0"):
            admission.accept(invitation)
        # The first rank compares with its own user, so this one comes from a child process.
        if (child := os.fork()) == 0:
            code = 1
            with contextlib.suppress(OSError):
                os.setuid(NOBODY)
                asker.settimeout(30)
                asker.connect(admission._socket_name(invitation.nonce))
                code = len(asker.recv(32))
            os._exit(code)
        assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(HorovodInternalError, match="several hosts need a secret"):
        admission.accept(invitation)


def test_the_file_stands_for_the_variable_if_it_is_private(monkeypatch, inviting, secret_file):
    secret_file.write_text(f"{SECRET}\n")
    secret_file.chmod(0o600)
    with inviting() as (endpoint, invitation):
        assert invitation.proof
        monkeypatch.setenv("HVDP_SECRET", SECRET)
        assert admission.accept(invitation) == endpoint
        monkeypatch.setenv("HVDP_SECRET", "short")
        with pytest.raises(ValueError, match="in HVDP_SECRET has under 16 characters"):
            admission.accept(invitation)
        monkeypatch.delenv("HVDP_SECRET")
        secret_file.chmod(0o640)
        with pytest.raises(ValueError, match=r"secret holds a secret.*chmod 600"):
            admission.accept(invitation)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(ValueError, match="belongs to another user"):
            admission.accept(invitation)


def test_a_job_outlasts_processes_without_its_secret():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def place(rank, secret):
        master = f"MASTER_ADDR=localhost MASTER_PORT={port}"
        return parse(f"RANK={rank} WORLD_SIZE=2 {master}") | {"HVDP_SECRET": secret}

    with waiting_rank(place(0, SECRET)) as first:
        wait_until(lambda: listening_addresses([psutil.Process(first.pid)]))
        none, another = start("describe", [place(1, ""), place(1, SECRET.upper())])
        assert "this process has none" in last_line(none)
        assert "this process has another" in last_line(another)
        (own,) = start("describe", [place(1, SECRET)])
        assert [report["size"] for report in reports(own.stdout)] == [2] and first.wait(60) == 0


def test_the_secret_does_not_show_in_what_mpi_carries(monkeypatch):
    endpoint, size = Endpoint(("127.0.0.1",), 1, wire.make_secret()), 3
    monkeypatch.setattr(rendezvous, "start_coordinator", lambda *_, **__: endpoint)
    sent, turn = [[] for _ in range(size)], threading.Barrier(size, timeout=60)

    def meet(rank):
        def exchange(data):
            sent[rank].append(bytes(data))
            turn.wait()
            return [each[len(sent[rank]) - 1] for each in sent]

        def gather(mine, everyone):
            everyone[:] = b"".join(exchange(mine))

        def broadcast(data):
            data[:] = exchange(data)[0]

        comm = Mock(rank=rank, size=size, Allgather=gather, Bcast=broadcast)
        return rendezvous._through_mpi(comm, f"host{rank}")

    with ThreadPoolExecutor(size) as pool:
        assert list(pool.map(meet, range(size))) == [endpoint] * size
    traffic = b"".join(data for each in sent for data in each)
    assert endpoint.secret.hex().encode() in codec.dumps(endpoint), (
        "this is how the secret would show"
    )
    assert endpoint.secret not in traffic and endpoint.secret.hex().encode() not in traffic


def test_the_exchange_uses_a_safe_prime_of_2048_bits():
    prime = admission._PRIME
    assert prime.bit_length() == 2048
    assert all(pow(3, each - 1, each) == 1 for each in (prime, prime // 2))


def test_nothing_else_unpickles():
    """A peer's bytes go through a transport's `signer`. These files have checked theirs."""
    checked = {
        "transport/signing.py",
        "launch/api.py",  # from the signed connection to the coordinator
        "launch/call.py",
        "torch/nested.py",  # from broadcast_object
        "torch/sources.py",  # likewise
        "torch/checkpoint.py",  # with weights_only, after a digest from broadcast_object
        "elastic/folder.py",  # from files whose owner it checks
    }
    unpickles = re.compile(r"pickle\.(load|Unpickler)|from \w*pickle import|(?<!`)torch\.load\(")
    files = [path for path in (ROOT / "hvdp").rglob("*.py") if unpickles.search(path.read_text())]
    assert {str(path.relative_to(ROOT / "hvdp")) for path in files} == checked
