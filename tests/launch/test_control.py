"""The coordinator and the wire, with ranks that are clients in this process."""

import contextlib
import json
import os
import queue
import socket
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdp._version import __version__
from hvdp.control.client import CoordinatorClient
from hvdp.control.coordinator.server import CoordinatorServer
from hvdp.control.environment import get_env_rank_and_size, place_ranks
from hvdp.control.messages import (
    Goodbye,
    Heartbeat,
    Join,
    Leave,
    Loss,
    Put,
    RankError,
    RankLeft,
    StackDump,
)
from hvdp.control.net import codec, network, wire
from hvdp.control.process import exits
from hvdp.control.rank.job import JoinedJob, join_job
from hvdp.control.stalls import CommunicatorState, RankSnapshot, WaitState
from hvdp.control.timeouts import Timeouts
from hvdp.errors import PeerError
from hvdp.launch.messages import Reach


@pytest.fixture
def events():
    return queue.SimpleQueue()


@pytest.fixture
def coordinator(events):
    with contextlib.closing(CoordinatorServer(events.put)) as server:
        yield server


def ask_to_join(coordinator, rank, size, version=__version__, warning=30):
    client = CoordinatorClient(coordinator.endpoint())
    join = Join(tuple(range(size)), rank, "here", 1, version, Timeouts(warning=warning))
    return client, client.request(join)


@contextlib.contextmanager
def jobs_of(coordinator, size):
    asked = [ask_to_join(coordinator, rank, size) for rank in range(size)]
    jobs = [
        JoinedJob(rank, welcome.result().hosts, client=client)
        for rank, (client, welcome) in enumerate(asked)
    ]
    yield jobs
    for job in jobs:
        job.close()


def test_without_a_launcher_nothing_starts():
    code = (
        "import sys, threading, psutil; from hvdp.control.rank.job import join_job; j = join_job();"
        "print(j.rank, j.size, threading.active_count(), psutil.Process().net_connections(),"
        "'mpi4py' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0 1 1 [] False\n"


@pytest.mark.parametrize("comm", ["01", 3, [0.5], [0, 0], [1], [-1]])
def test_a_bad_comm_is_a_value_error(comm):
    with pytest.raises(ValueError, match="comm="):
        join_job(comm)


def test_another_launchers_ranks_do_not_run_alone(monkeypatch):
    monkeypatch.setenv("HOROVOD_SIZE", "2")
    with pytest.raises(ValueError, match="hvdp's launcher did not start"):
        join_job()
    with pytest.raises(RuntimeError, match="HOROVOD_RANK"):
        get_env_rank_and_size()
    monkeypatch.setenv("HOROVOD_RANK", "1")
    assert get_env_rank_and_size() == (1, 2)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=12))
def test_local_and_cross_ranks_follow_their_definitions(hosts):
    places = place_ranks(hosts)
    for rank, place in enumerate(places):
        neighbours = [r for r, host in enumerate(hosts) if host == hosts[rank]]
        peers = [other.rank for other in places if other.local_rank == place.local_rank]
        assert (place.local_rank, place.local_size) == (neighbours.index(rank), len(neighbours))
        assert (place.cross_rank, place.cross_size) == (peers.index(rank), len(peers))


def test_a_late_rank_is_only_a_warning(coordinator, events):
    _, early = ask_to_join(coordinator, 0, 2, warning=0.05)
    for _ in range(2):
        event = events.get()
        assert event.kind == "late"
        assert "rank 1 " in event.text
    ask_to_join(coordinator, 1, 2)
    assert early.result().hosts == ["here", "here"]


def test_a_death_reaches_waiters_and_later_subscribers(coordinator):
    with jobs_of(coordinator, 3) as jobs:
        jobs[2]._client.close()
        with pytest.raises(PeerError, match="rank 2 on here died"):
            jobs[0].get("never")
        heard = queue.SimpleQueue()
        jobs[1].on_failure(heard.put)
        assert heard.get() == "rank 2 on here died."


def test_a_goodbye_is_no_failure_and_keys_outlive_it(coordinator):
    with jobs_of(coordinator, 3) as jobs:
        heard = queue.SimpleQueue()
        jobs[0].on_failure(heard.put)
        jobs[0].on_leave(lambda rank, _: heard.put(rank))
        large = os.urandom(3 << 20)
        jobs[2].put("will", large)
        jobs[2].close()
        assert heard.get() == 2
        assert jobs[0].get("will", 2) == large
        with pytest.raises(PeerError, match="rank 2 has left"):
            jobs[0].get("codicil", 2)
        jobs[1].close()
        with pytest.raises(PeerError, match="every other rank"):
            jobs[0].get("codicil")


@pytest.mark.parametrize("size", [16, 64, 256])
def test_a_job_forms_and_ends_in_a_linear_number_of_messages(coordinator, size, monkeypatch):
    network.allow_connections(2 * size)
    sent, real, endpoint = [], wire.Channel.send, coordinator.endpoint()
    monkeypatch.setattr(wire.Channel, "send", lambda *both: sent.append(both[1]) or real(*both))
    ranks = [
        wire.connect(network.LOOPBACK, endpoint.port, endpoint.secret, 60) for _ in range(size)
    ]
    for rank, channel in enumerate(ranks):
        channel.send(Join(tuple(range(size)), rank, "here", 1, __version__))
    for rank, channel in enumerate(ranks):
        assert len(channel.receive().result["hosts"]) == size
        # Only the first goodbye tells anything, and that of the rank that stopped a cycle sooner.
        channel.send(Leave(None, goodbye=Goodbye("left", {"set/1": 7 - (rank == 9)}, {})))
        heard = []
        while isinstance(message := channel.receive(), RankLeft):
            heard.append(message.rank)
        assert heard == [each for each in (0, 9) if each < rank]
        channel.close()
    assert len(sent) < 6 * size


def test_losing_the_coordinator_is_a_failure(coordinator):
    with jobs_of(coordinator, 1) as (job,):
        heard = queue.SimpleQueue()
        job.on_failure(heard.put)
        coordinator.close()
        assert "launcher ended" in heard.get()
        with pytest.raises(PeerError):
            job.get("never")


def test_a_taken_rank_and_another_version_are_refused(coordinator):
    with jobs_of(coordinator, 2):
        with pytest.raises(PeerError, match=r"rank 1 is already taken.*__main__"):
            ask_to_join(coordinator, 1, 2)[1].result()
        with pytest.raises(PeerError, match=r"rank 0 on here runs hvdp 0\.0\.0"):
            ask_to_join(coordinator, 0, 3, version="0.0.0")[1].result()


def test_the_refusal_of_another_version_survives_other_fields(coordinator):
    join = {"op": "join", "id": 1, "ranks": [0], "rank": 0, "host": "here", "pid": 1}
    header = json.dumps({**join, "version": "0.0.0", "limits": {"check": True}}).encode()
    client = CoordinatorClient(coordinator.endpoint())
    with contextlib.closing(client), pytest.raises(PeerError, match=r"hvdp 0\.0\.0") as refusal:
        client.call(codec.decode(header, b""))
    text = str(refusal.value)
    assert codec.decode(json.dumps({"id": 1, "error": text}).encode(), b"").error == text


def test_messages_keep_their_types():
    comm = CommunicatorState(1, [0, 2], 5, True, False, {"é": 1.5})
    snapshot = RankSnapshot([comm], [WaitState(1, "é", 3, "a.py:1")], "a.py:1", True, ["main"])
    for message in (
        Heartbeat("::1", StackDump(3, "dump", 4, 5), snapshot, None, [], id=7),
        Join((1, 0), 0, "here", 1, "1.0", Timeouts(silence=2.0)),
        Put("key", bytes(range(256))),
        Reach("host", network.Endpoint(("a", "b"), 1, b"\xff\0")),
    ):
        assert codec.decode(*codec.encode(message)) == message


def test_a_bug_in_a_handler_is_not_a_death(coordinator, events, monkeypatch):
    with jobs_of(coordinator, 2) as jobs:
        monkeypatch.setattr("hvdp.control.coordinator.server._RankGroup.put", lambda *_: {}["oops"])
        for call in (lambda: jobs[0].put("key", b""), lambda: jobs[1].get("key")):
            with pytest.raises(PeerError, match=r"(?s)a bug in hvdp.*KeyError: 'oops'"):
                call()
    kinds = [events.get().kind for _ in range(events.qsize())]
    assert [kind for kind in kinds if kind != "late"] == ["bug", "left", "left"]


def test_the_leaver_that_an_error_blames_is_the_cause(coordinator, events):
    with jobs_of(coordinator, 3) as jobs:
        jobs[0].close()
        jobs[1].close()
        error = RankError("in any words", "train.py:7", True)
        jobs[2]._client.call(Leave(error, True, Loss(1, "loss")))
    (cause,) = [e for e in (events.get() for _ in range(events.qsize())) if e.kind == "left-early"]
    assert cause.rank == 1 and "rank 2 still needed it for 'loss' at train.py:7" in cause.text


def test_an_error_is_blamed_on_a_peer_by_its_type_and_never_by_its_words():
    def after_peer(error, loss=None):
        return exits.describe(error, loss).after_peer

    wrapped, from_graph = KeyError(), type("OpError", (Exception,), {"__module__": "tensorflow"})
    wrapped.__context__ = PeerError()
    assert after_peer(PeerError("in any words")) and after_peer(wrapped)
    assert after_peer(from_graph(), Loss()) and not after_peer(from_graph("PeerError: rank 1 "))
    assert not after_peer(KeyError("PeerError: rank 1 "), Loss())


def test_only_ranks_that_lost_a_peer_are_victims(coordinator):
    with jobs_of(coordinator, 3) as jobs:
        jobs[0].close()
        with pytest.raises(PeerError):
            jobs[1].get("never", 0)
    assert [coordinator.latest[rank].is_victim for rank in range(3)] == [False, True, False]
    _, refused = ask_to_join(coordinator, 0, 2)
    coordinator.rank_ended(1, "rank 1 exited")
    assert refused.exception() and coordinator.latest[0].is_victim


def test_stray_traffic_is_dropped_and_the_job_goes_on(coordinator):
    address = (network.LOOPBACK, coordinator.endpoint().port)
    with jobs_of(coordinator, 2) as jobs, contextlib.ExitStack() as strangers:
        for junk in (b"GET / HTTP/1.1\r\n\r\n" * 8, b"\xff" * (32 << 20)):
            with socket.create_connection(address) as sock, contextlib.suppress(ConnectionError):
                sock.sendall(junk)
                assert len(sock.makefile("rb").read()) == 40  # only the greeting
        for _ in range(300):
            strangers.enter_context(socket.create_connection(address))
        with pytest.raises(wire.LinkError, match="secret"):
            wire.connect(*address, wire.make_secret(), 30)
        jobs[0].put("key", b"value")
        assert jobs[1].get("key") == b"value"
        with contextlib.closing(CoordinatorClient(coordinator.endpoint())) as newcomer:
            newcomer.call(Put("room", b"yes"))
        assert coordinator.shared.values.get("room") == b"yes"


def test_an_altered_message_is_not_acted_on(coordinator):
    channel = coordinator.endpoint().connect()
    channel._write = lambda data: channel.socket.sendall(data.replace(b"good", b"evil"))
    channel.send(Put("k", b"good"))
    with contextlib.closing(channel), pytest.raises(OSError, match=r"closed|reset"):
        channel.receive()
    assert coordinator.shared.values.get("k") is None


def test_a_dead_and_a_silent_address_are_skipped(coordinator):
    port = coordinator.endpoint().port
    with socket.create_server(("127.0.0.3", port)):
        endpoint = coordinator.endpoint(["127.0.0.2", "127.0.0.3", network.LOOPBACK])
        with contextlib.closing(endpoint.connect(timeout=600)) as channel:
            assert channel.remote_address == network.LOOPBACK
        with pytest.raises(OSError, match=r"127.0.0.2 \(Connection refused.*127.0.0.3 \(timed"):
            coordinator.endpoint(["127.0.0.2", "127.0.0.3"]).connect(timeout=0.2)
