"""What NCCL leaves unfinished must reach no commit and no checkpoint."""

import contextlib
import os
import sys
from unittest import mock

import pytest
import torch

import hvdp.torch as hvd
from hvdp.elastic.folder import CommitFolder
from tests.gpu import cards, dying, streams
from tests.gpu.test_torch import late
from tests.harness import horovodrun, run_command

pytestmark = pytest.mark.xdist_group("gpu")


@pytest.fixture
def job(pretending):
    def run(flags, *arguments):
        command = horovodrun(*flags.split(), sys.executable, "-m", "tests.gpu.dying", *arguments)
        return run_command(command, env={cards.STAND_IN: str(pretending.args[0])})

    return run


def survives(done):
    assert not done.returncode and done.stdout.count("as one process on 2 ranks") == 2, done.stderr
    assert "Unfinished collectives on the GPU are aborted" in done.stderr


def test_an_elastic_job_commits_nothing_from_an_aborted_broadcast(job):
    survives(job("-np 3 --min-np 2", "elastic", "commit"))


def test_an_elastic_job_saves_and_syncs_nothing_from_aborted_collectives(job, tmp_path):
    survives(job("-np 4 --min-np 2", "elastic", "sync", tmp_path))
    good = dying.alone(3)
    torch.testing.assert_close(torch.load(tmp_path / "0.pt")["weight"], good)
    torch.testing.assert_close(torch.load(tmp_path / "all.pt")["model"]["weight"], good)
    # Without a state_dict() first, torch.save has opened the file by then, and leaves it empty.
    with contextlib.suppress(RuntimeError):
        torch.testing.assert_close(torch.load(tmp_path / "1.pt")["weight"], good)


def test_a_survivor_writes_its_commit_and_ends_before_it_can_save_unfinished_values(job, tmp_path):
    done = job("-np 2", "checkpoint", tmp_path)
    assert done.returncode and "ends before it can use or save" in done.stderr, done.stderr
    assert os.listdir(tmp_path) == ["commit-000000001.hvdp"]


def test_a_rank_whose_watcher_cannot_get_the_gil_ends_with_its_stacks(job):
    done = job("-np 2", "frozen")
    assert done.stdout.count("idle ranks live") == 2
    assert done.returncode == 1 and "in frozen" in done.stderr.partition("Timeout (0:00:0")[2]


def test_the_writer_copies_finished_values_on_a_stream_of_its_own(pretending, tmp_path):
    def run():
        used, to_host = [], torch.Tensor.cpu

        def cpu(tensor):
            used.append(streams.current_stream())
            return to_host(tensor)

        state = hvd.elastic.TorchState(values=None)
        state.commit_to(tmp_path)
        with mock.patch.object(torch.Tensor, "cpu", cpu), state._training():
            state.values = late(torch.arange(5.0))
            state.commit()
        hvd.barrier()
        assert len(used) == (hvd.rank() == 0) and streams.default not in used
        values = CommitFolder(tmp_path).read()[1]["values"]
        return values.device.type, values.cpu().tolist()

    assert pretending(3, run) == [("pretend", [0, 1, 2, 3, 4])] * 3


def test_a_dropped_handle_delivers_on_the_gpu(gpus):
    def run():
        hvd.allreduce_async_(tensor := late(torch.ones(2)), op=hvd.Sum)
        hvd.barrier()
        return tensor.cpu().tolist()

    assert gpus(3, run) == [[3, 3]] * 3
