"""The ways to make the default group, and to end it."""

import os
import re
import socket
import sys
from datetime import timedelta
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import hvdp.torch as hvd
from hvdp.core import runtime
from hvdp.errors import PeerError
from tests.backend.support import gloo_on_loopback, in_group, on_group
from tests.harness import ROOT, on_ranks, run_command

pytestmark = pytest.mark.xdist_group("trainers")

VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR")


def total_of_ranks():
    dist.all_reduce(total := torch.tensor(dist.get_rank()))
    return total.item()


def starting():
    before = dict(os.environ)
    hvd.init()
    assert not dist.is_initialized() and os.environ == before
    hvd.init_process_group()
    world = dist.group.WORLD
    hvd.init_process_group()
    assert dist.group.WORLD is world
    found = [os.environ[name] for name in VARIABLES], total_of_ranks()
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    listening = [each.laddr for each in psutil.Process().net_connections() if not each.raddr]
    assert (("127.0.0.1", store.port) in listening) == (hvd.rank() == 0)

    hvd.shutdown()
    with pytest.raises(PeerError, match=r"shut ?down"):
        dist.barrier()
    hvd.init_process_group()
    assert total_of_ranks() == found[1]
    dist.destroy_process_group()
    assert os.environ == before and hvd.is_initialized()

    dist.init_process_group("hvdp", "hvdp://", timedelta(seconds=90))
    assert total_of_ranks() == found[1]
    dist.destroy_process_group()
    with pytest.raises(ValueError, match=r"as rank \d of 7, but hvdp as"):
        dist.init_process_group("hvdp", "hvdp://", world_size=7)
    return found


def test_under_horovodrun():
    for rank, found in enumerate(on_ranks(3, starting, init=False)):
        assert found == ([str(rank), "3", str(rank), "3", "0", "127.0.0.1"], 3)


def as_under_torchrun():
    """Nothing here knows of hvdp but the name of the second backend."""
    totals = []
    for backend in ("gloo", "hvdp"):
        with gloo_on_loopback():
            dist.init_process_group(backend)
        totals.append(total_of_ranks())
        dist.destroy_process_group()
        hvd.init()
        hvd.barrier()  # so that no rank finds the store of the group before
    return totals


def test_torchs_own_call_finds_the_ranks_of_horovodrun():
    assert on_ranks(3, as_under_torchrun, init=False) == [[3, 3]] * 3


def test_with_no_launcher():
    try:
        assert starting() == (["0", "1", "0", "1", "0", "127.0.0.1"], 0)
    finally:
        hvd.shutdown()


def test_an_old_pytorch_is_refused_rather_than_left_to_hang():
    with (
        mock.patch.object(torch, "__version__", type(torch.__version__)("2.4.1")),
        pytest.raises(RuntimeError, match=r"needs PyTorch 2\.8 or later, and this is 2\.4\.1"),
    ):
        hvd.init_process_group()
    assert not dist.is_initialized()


def with_four_variables(port):
    """As under torchrun or on Kubernetes, where torch's own store takes MASTER_PORT first."""
    rank, launchers = os.environ["HOROVOD_RANK"], ("HOROVOD_", "OMPI_", "TORCHELASTIC_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(launchers)}
    given = {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with mock.patch.dict(os.environ, kept | given, clear=True):
        totals = [in_group(total_of_ranks)()]
        hvd.shutdown()
        dist.init_process_group("hvdp")
        totals += [total_of_ranks(), hvd.allreduce(torch.tensor(hvd.rank()), op=hvd.Sum).item()]
        dist.destroy_process_group()
        hvd.shutdown()
    return totals


def test_both_forms_with_torchs_variables_alone():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert on_ranks(2, with_four_variables, port, init=False) == [[1, 1, 1]] * 2


def beside_gloo(file):
    with gloo_on_loopback():
        dist.init_process_group("gloo", f"file://{file}", rank=hvd.rank(), world_size=2)
    try:
        with pytest.raises(ValueError, match="already has a default group, on gloo"):
            hvd.init_process_group()
        dist.all_reduce(total := torch.ones(1), group=dist.new_group(backend="hvdp"))
        return total.item()
    finally:
        dist.destroy_process_group()


def test_a_subgroup_under_another_default_group(tmp_path):
    assert on_ranks(2, beside_gloo, tmp_path / "store") == [2, 2]


def mixed():
    for backend in ("cpu:hvdp,cuda:gloo", "cpu:gloo,cuda:hvdp"):
        with pytest.raises(ValueError, match="leave the other backend out"):
            dist.new_group(backend=backend)
    dist.all_reduce(total := torch.ones(1), group=dist.new_group(backend="cpu:hvdp"))
    assert total == 2


def test_a_mixed_backend_string_is_refused():
    on_group(2, mixed)


def on_machines_with_gpus():
    """Gloo takes NCCL's place in the call that makes the group."""
    make, asked = dist.init_process_group, []

    def record(backend, *arguments, device_id):
        asked.append((backend, device_id and device_id.index))
        make(backend.replace("nccl", "gloo"), *arguments)

    def start(cards, *arguments, current=0):
        cuda = {"is_available": lambda: cards > 0, "device_count": lambda: cards}
        cuda |= {"is_initialized": lambda: current > 0, "current_device": lambda: current}
        cuda["get_device_properties"] = lambda where: SimpleNamespace(uuid=where.index)
        with (
            mock.patch.multiple(torch.cuda, **cuda),
            mock.patch.multiple(dist, is_nccl_available=lambda: True, init_process_group=record),
        ):
            hvd.init_process_group(*arguments)
        hvd.init_process_group()
        assert total_of_ranks() == 1 and os.environ["LOCAL_RANK"] == str(hvd.rank())
        if "nccl" in asked[-1][0]:
            with pytest.raises(ValueError, match=r"on cpu:gloo.*init_process_group\('hvdp'\)"):
                hvd.init_process_group("hvdp")
            signer = runtime.communicator().transport.signer
            with mock.patch.object(signer, "checked", wraps=signer.checked) as checked:
                dist.all_gather_object([None] * 2, "signed")
            assert checked.call_count == 2
        dist.destroy_process_group()

    start(2)
    start(4, current=2 + hvd.rank())
    start(2, "hvdp")
    start(1)  # the ranks would share it
    start(2 * hvd.rank())
    return asked


def test_ranks_with_a_gpu_each_get_torchs_own_nccl():
    for rank, asked in enumerate(on_ranks(2, on_machines_with_gpus)):
        torchs = [("cpu:gloo,cuda:nccl", rank), ("cpu:gloo,cuda:nccl", 2 + rank)]
        assert asked == [*torchs, *[("hvdp", None)] * 3]


def leaving():
    if hvd.rank() == 1:
        return hvd.shutdown()
    with pytest.raises(PeerError, match="Rank 1 has exited"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(PeerError, match="Rank 1 has exited"):
        dist.new_group()


def test_a_rank_that_leaves_is_named():
    on_group(3, leaving)


def test_the_entry_point_names_a_function_that_may_be_called_again():
    line = re.search(r"backends =\s+hvdp = (\S+)", (ROOT / "setup.cfg").read_text())
    EntryPoint("hvdp", line[1], "torch.distributed.backends").load()()
    assert dist.is_backend_available("hvdp")
    assert "hvdp" not in dist.Backend.default_device_backend_map.values()


@pytest.mark.versioned
def test_spawned_ranks_meet_through_torchs_store_and_a_deadlock_in_ddp_is_reported(tmp_path):
    script = Path(__file__).with_name("spawned.py")
    done = run_command([sys.executable, script, tmp_path / "store"])
    assert sorted(re.findall(r"rank (\d) of 2 has 1.5", done.stdout)) == ["0", "1"], done.stderr
    assert done.returncode == 1 and "deadlock" in done.stderr
    lines = script.read_text().splitlines()
    for rank, mark in enumerate(["# the extra pass", "# the barrier"]):
        line = next(at for at, text in enumerate(lines, 1) if text.endswith(mark))
        waits = rf"rank {rank} on \S+ waits for 'torch.distributed.* at \S*spawned.py:{line}"
        assert re.search(waits, done.stderr), done.stderr
