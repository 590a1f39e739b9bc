"""What `hvdp report` and `hvdp plan` make of files that were edited, or are something else."""

import json
import os
import random
import threading
from pathlib import Path

import pytest

from hvdp.cli import main
from hvdp.diagnostics import json_files
from hvdp.diagnostics.trace import RecordedCollective, Span, Trace, main_group

RELEASE = Path(__file__).parents[1] / "release" / "41a8678"
JUNK = [None, True, -1, 0, 7, 0.5, 1e-320, 1e17, 10**400, float("nan"), float("inf")]
JUNK += ["", "1e9", "\x1b[2J\ud800", [], [0], {}, {"a": {}}]
GOOD_CHECK = json.loads((RELEASE / "check.json").read_text())


def timeline():
    """The release's, with what later versions have added."""
    events = json.loads((RELEASE / "timeline.json").read_text())
    events[0]["args"]["hvdp_format"] = 2
    group = {"ph": "i", "name": "GROUP", "args": {"hosts": ["a", "b"], "transport": "MPI"}}
    args = {"rank": 1, "at": "train.py:3"}
    data = {"ph": "X", "name": "DATA", "pid": 99, "ts": 0, "dur": 10**9, "args": args}
    return [events[0], group, data, *events[1:]]


@pytest.fixture
def run(tmp_path, capsys):
    def run(command, content, *flags):
        """The exit code and the output, which must be fit for a terminal."""
        path = tmp_path / "file.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        code = main([command, str(path), *flags, *(["--ranks", "2"] if command == "plan" else [])])
        out, err = capsys.readouterr()
        assert (out + err).replace("\n", "").isprintable()
        assert len(err.splitlines()) == code
        return code, out + err

    return run


def test_any_value_in_any_field_of_a_timeline_gets_a_report_or_one_line(run):
    rng, events, codes = random.Random(0), timeline(), set()
    kinds = {(e["ph"], e.get("name", "")[:4], len(e.get("args", ()))): e for e in reversed(events)}
    for event in kinds.values():
        for record in (event, event.get("args", {})):
            for key, value in list(record.items()):
                record[key] = rng.choice(JUNK)
                if rng.random() < 0.15:
                    del record[key]
                codes.add(run(rng.choice(["report", "plan"]), events)[0])
                record[key] = value
    assert codes == {0, 1}


def test_a_timeline_with_deleted_or_equal_events_is_read(run):
    header, *events = timeline()
    for seed in range(4):
        rng = random.Random(seed)
        assert run("report", [header, *(e for e in events if rng.random() < 0.8)])[0] == 0
    assert run("report", [header, *({**event, "ts": 5} for event in events)])[0] == 0
    assert run("report", [{"ph": "M", "name": "thread_name"}, header, *events])[0] == 0


def test_a_wrong_event_is_named(run):
    events = timeline()
    events[2]["dur"] = "long"
    assert """in event 3, 'dur' must be a number, not "long\"""" in run("report", events)[1]


@pytest.mark.parametrize("key", ["version", "latency_seconds", "bandwidth_bytes_per_second"])
def test_any_value_in_the_report_of_check_gets_a_plan_or_names_its_key(run, key):
    for value in JUNK:
        code, said = run("plan", GOOD_CHECK | {key: value}, "--parameters=1M", "--step-time=1s")
        assert not code or key in said or "newer hvdp" in said or "Give --bandwidth" in said
        assert code or value is None or (type(value) in (int, float) and value >= 0)
    assert run("plan", GOOD_CHECK | {"bandwidth_bytes_per_second": 0})[0] == 1


@pytest.mark.parametrize("command", ["report", "plan"])
def test_deep_large_and_endless_files_are_refused(run, command, tmp_path, capsys, monkeypatch):
    assert "nested too deeply" in run(command, "[" * 200_000)[1]
    path = tmp_path / "large.json"
    for start, words in ((b"[", "limit of 1 GiB"), (b"PK\3\4", "is not JSON")):
        path.write_bytes(start)
        os.truncate(path, 1 << 40)  # reading it would outlast the test's time limit
        assert main([command, str(path)]) == 1 and words in capsys.readouterr().err
    path.unlink()

    def feed():
        with pytest.raises(BrokenPipeError), path.open("wb", buffering=0) as pipe:
            while True:
                pipe.write(b"[" * 65536)

    os.mkfifo(path)
    monkeypatch.setattr(json_files, "MAX_BYTES", 1 << 20)
    (writer := threading.Thread(target=feed, daemon=True)).start()
    assert main([command, str(path)]) == 1 and "larger than the limit" in capsys.readouterr().err
    writer.join()


def test_control_characters_in_names_are_shown_as_escapes(run):
    text = json.dumps(timeline())
    for name in ('"a"', '"MPI"', '"train.py:3"', '"gradients.weight.bucket0"'):
        text = text.replace(name, name[:-1] + r'\u001b[2J\r\u009b\ud800"')
    text = text.replace('"b"', r'"b\u001b[2J\r\u009b\ud800"')
    code, said = run("report", text)
    assert code == 0
    for name in ("a", "MPI", "train.py:3", "bucket0"):
        assert name + r"\x1b[2J\r\x9b\ud800" in said


def test_a_timeline_of_version_1_whose_job_grew_is_read(run):
    events = json.loads((RELEASE / "timeline.json").read_text())
    del events[0]["args"]["hosts"][1]
    code, said = run("report", events)
    assert code == 0 and "rank 1 (an unknown host)" in said and "includes data loading" in said


def test_the_group_that_is_reported_is_the_last_long_one_of_several_ranks():
    def group(size, seconds):
        only = RecordedCollective(
            "x", {}, Span(0, seconds), "ALLREDUCE", 4, size, "none", "float32"
        )
        return Trace(["a"] * size, "MPI", collectives=[only])

    groups = [group(2, 100), group(3, 20), group(4, 1), group(1, 5000)]
    assert main_group(groups) is groups[1]
