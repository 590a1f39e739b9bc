"""The engine's own book-keeping, and its log."""

import queue
import re

import pytest

from hvdp.log import notice
from tests.harness import on_threads


def test_a_goodbye_survives_a_process_set_that_goes_meanwhile():
    def run(engine):
        class Vanishing(dict):
            """Stands for a thread that removes a set while another one says goodbye."""

            def items(self):
                if comm := engine.communicators.pop(1, None):
                    comm.close("It was removed.")
                return super().items()

        engine.add_set([0])
        if engine.job.rank == 1:
            heard = queue.SimpleQueue()
            engine.job.on_leave(lambda rank, goodbye: heard.put(goodbye))
            return heard.get()
        engine._set_keys = Vanishing(engine._set_keys)
        engine.abandon(KeyboardInterrupt())

    assert "interrupted in a collective" in on_threads(2, run)[1].reason


@pytest.mark.parametrize(
    ("value", "stamped"),
    [("", True), ("0", True), ("false", True), ("OFF", True), ("1", False), ("True", False)],
)
def test_the_log_hides_the_time_only_when_asked(value, stamped, monkeypatch, capsys):
    monkeypatch.setenv("HOROVOD_LOG_HIDE_TIME", value)
    notice("text")
    stamp = r"[\d-]+ [\d:.]+: " if stamped else ""
    assert re.fullmatch(rf"\[{stamp}W hvdp\] text\n", capsys.readouterr().err)
