"""Each framework trains through deaths and new ranks, and ends where one process would."""

import collections
import contextlib
import re
import sys

import numpy as np
import pytest

from hvdp.core import runtime
from tests.elastic.forking import Server
from tests.elastic.support import Job, forgetting_signals
from tests.harness import horovodrun, run_command, run_example


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


@contextlib.contextmanager
def forked_job(folder, modules, *flags, env=(), **settings):
    with (
        Server(*modules, env=env) as server,
        Job(folder, *flags, server=server, env=env, **settings) as job,
    ):
        yield job


def agreed(done):
    results = [{k: v for k, v in event.items() if k not in ("pid", "time")} for event in done]
    assert all(result == results[0] for result in results)
    return results[0]


def test_pytorch_shrinks_by_deaths_in_backward_and_by_discovery(tmp_path, server):
    from tests.elastic import on_torch

    faults = [[0, 2, "backward", "SIGKILL"], [1, 10, "backward", "SIGKILL"]]
    settings = {"worker": "on_torch", "hosts": "localhost:4", "faults": faults, "pauses": [[4, 2]]}
    with Job(tmp_path, "-np", 4, "--min-np", 1, server=server, **settings) as job:
        job.offer_when_paused(4, "localhost:3")
        result = agreed(job.end())
        assert len(job.events("started")) == 4
        resumed = {(event["step"], event["size"]) for event in job.events("resumed")}
        assert resumed == {(0, 4), (2, 3), (4, 2), (10, 1)}
    for epoch in range(on_torch.EPOCHS):
        seen = collections.Counter(i for e, batch in result["batches"] if e == epoch for i in batch)
        assert seen == collections.Counter(range(on_torch.SAMPLES))
    parts = on_torch.build(0)
    for _, batch in result["batches"]:
        on_torch.step(*parts, batch)
    for name, expected in on_torch.outcome(*parts).items():
        np.testing.assert_allclose(result[name], expected, atol=1e-5)


def test_a_prepared_script_gives_its_own_weights_through_resizes_in_mid_epoch(tmp_path, server):
    from tests.elastic import on_prepared

    faults, pauses = [[0, 5, "compute", "SIGKILL"]], [[2, 3], [7, 1]]
    settings = {"worker": "on_prepared", "hosts": "localhost:2", "faults": faults, "pauses": pauses}
    with Job(tmp_path, "-np", 2, "--min-np", 1, server=server, **settings) as job:
        job.offer_when_paused(2, "localhost:3")
        job.offer_when_paused(7, "localhost:2")
        result = agreed(job.end())
        resumed = {(event["step"], event["size"]) for event in job.events("resumed")}
        assert resumed == {(0, 2), (2, 3), (5, 2), (7, 1)}
        assert "lose samples once they change" in job.events("refused")[0]["text"]
    model, optimizer, loader = on_prepared.build(0)
    for _ in range(on_prepared.EPOCHS):
        for (rows,) in loader:
            on_prepared.step(model, optimizer, rows)
    assert result["step"] == 12
    np.testing.assert_allclose(result["weights"], model.weight.tolist(), atol=1e-12)


def test_pytorch_grows_after_changing_its_optimizer_and_keeps_what_its_codec_owes(tmp_path, server):
    settings = {
        "hosts": "localhost:2",
        "pauses": [[3, 3]],
        "faults": [[0, 5, "compute", "SIGKILL"]],
    }
    with Job(tmp_path, "-np", 2, worker="on_torch_in_phases", server=server, **settings) as job:
        job.offer_when_paused(3, "localhost:3")
        result = agreed(job.end())
        resumed = {(event["step"], event["size"]) for event in job.events("resumed")}
        assert resumed == {(0, 2), (3, 3), (5, 2)}
        assert job.output.count("gathers every rank's error feedback") == 1
    assert result["weight"] == -2 * 1.0 - 6 * 0.5
    assert max(result["owed"]) > 1
    applied_or_owed = np.subtract(result["owed"], result["coded"])
    np.testing.assert_allclose(applied_or_owed, 8 * np.linspace(1, 2, 8), rtol=1e-5)


def test_diloco_loses_only_the_round_of_a_rank_that_dies(tmp_path, server):
    from tests.diloco_rule import simulate
    from tests.elastic.on_diloco import SETTINGS, STEPS

    faults = [[0, 9, "compute", "SIGKILL"]]
    settings = {"hosts": "localhost:2", "pauses": [[3, 3]], "faults": faults}
    with Job(tmp_path, "-np", 2, worker="on_diloco", server=server, **settings) as job:
        job.offer_when_paused(3, "localhost:3")
        result = agreed(job.end())
        resumed = {(event["step"], event["size"]) for event in job.events("resumed")}
        assert resumed == {(0, 2), (3, 3), (9, 2)}
        assert sorted(event["rank"] for event in job.events("kept")) == [1, 2]
    # The job has ranks 0-1 for three steps, then 0-2 for six, and then two again.
    ranks = [[np.zeros(2), np.zeros(1)] for _ in range(3)]

    def local_step(rank, t):
        for array in ranks[rank]:
            array += rank + 1

    changes = {0: ([0], 2), 3: ([0, 1], 3), 9: ([1, 2], 2)}
    expected = simulate(
        ranks, local_step, STEPS, [[0], [1]], ends=[STEPS], changes=changes, **SETTINGS
    )
    np.testing.assert_allclose(result["weights"], np.concatenate(expected), rtol=1e-5)


def test_tensorflow_alone_on_one_host(tmp_path):
    faults = [[0, 3, "compute", "SIGKILL"]]
    flags = ["-np", 2, "--min-np", 1, "--gloo"]
    with forked_job(
        tmp_path, ["hvdp.tensorflow"], *flags, worker="on_tensorflow", faults=faults
    ) as job:
        assert agreed(job.end()) == {"kind": "done", "weight": 8.0, "torch": False}
        assert [event["step"] for event in job.events("resumed")] == [0, 0, 2]


def check_keras(job):
    result = agreed(job.end())
    assert (result["epoch"], result["steps"]) == (3, 12)
    np.testing.assert_allclose(result["weights"], result["expected"], atol=1e-5)


def test_keras_runs_each_epoch_and_batch_once_after_growing_twice(tmp_path):
    settings = {"pauses": [[1, 2], [2, 3]], "faults": [[0, 8, "compute", "SIGKILL"]]}
    settings |= {"worker": "on_keras", "hosts": "localhost:1", "env": {"KERAS_BACKEND": "jax"}}
    with forked_job(tmp_path, ["hvdp.keras", "hvdp.jax"], "-np", 1, **settings) as job:
        job.offer_when_paused(1, "localhost:2")
        job.offer_when_paused(2, "localhost:3")
        check_keras(job)
        resumed = {(event["step"], event["size"]) for event in job.events("resumed")}
        assert resumed == {(0, 1), (0, 2), (0, 3), (2, 2)}


@pytest.mark.parametrize("env", [{"KERAS_BACKEND": "tensorflow"}, {"TF_USE_LEGACY_KERAS": "1"}])
def test_keras_on_tensorflow_resumes_in_the_middle_of_an_epoch(tmp_path, env):
    faults = [[0, 7, "compute", "SIGKILL"]]
    settings = {"worker": "on_keras", "faults": faults, "env": env}
    with forked_job(tmp_path, ["hvdp.keras"], "-np", 2, "--min-np", 1, **settings) as job:
        check_keras(job)
        assert [event["step"] for event in job.events("resumed")] == [0, 0, 1]


def test_keras_on_pytorch_commits_only_after_an_update(tmp_path):
    settings = {"faults": [[0, 5, "compute", "SIGKILL"]], "env": {"KERAS_BACKEND": "torch"}}
    settings |= {"worker": "on_keras", "passes": 2}
    with forked_job(tmp_path, ["hvdp.keras"], "-np", 2, "--min-np", 1, **settings) as job:
        check_keras(job)


def test_jax_rolls_back_donated_arrays_keys_and_error_feedback(tmp_path):
    faults = [[0, 5, "compute", "SIGKILL"]]
    settings = {"worker": "on_jax", "faults": faults}
    with forked_job(tmp_path, ["hvdp.jax", "optax"], "-np", 3, "--min-np", 1, **settings) as job:
        (weights, key), (expected, expected_key) = agreed(job.end())["results"]
        assert 4 in [event["step"] for event in job.events("resumed")]
    assert key == expected_key
    assert len({round(a / b, 2) for a, b in zip(weights, np.linspace(1, 2, 4096), strict=True)}) > 9
    np.testing.assert_allclose(weights, expected, rtol=1e-5)


def test_the_example(tmp_path):
    words = [sys.executable, "examples/pytorch_elastic.py", "--epochs", 3, "--commits", tmp_path]
    done = run_command(horovodrun("-np", 2, "--min-np", 1, *words))
    assert done.returncode == 0, done.stderr
    assert float(re.findall(r"accuracy ([\d.]+)", done.stdout)[-1]) > 0.8
    with forgetting_signals(), contextlib.ExitStack() as stack:
        stack.callback(runtime.shutdown)
        again = run_example("pytorch_elastic.py", "--epochs", 4, "--commits", tmp_path)
    assert re.findall(r"epoch (\d)", again) == ["4"]
