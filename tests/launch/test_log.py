"""Messages go through the logger "hvdp"."""

import contextlib
import io
import sys

from hvdp.log import announce, log, logger, notice
from tests.harness import run_command


def test_the_level_chooses_the_messages_and_their_stream(monkeypatch, capsys):
    monkeypatch.setenv("HOROVOD_LOG_HIDE_TIME", "1")
    monkeypatch.setenv("HOROVOD_LOG_LEVEL", "debug")
    for level in ("TRACE", "DEBUG", "INFO", "WARNING", "FATAL"):
        log(level, "5%s")
    assert capsys.readouterr() == ("[D hvdp] 5%s\n[I hvdp] 5%s\n", "[W hvdp] 5%s\n[F hvdp] 5%s\n")
    monkeypatch.setenv("HOROVOD_LOG_LEVEL", "FATAL")
    with contextlib.redirect_stderr(io.StringIO()) as stream:
        notice("hidden")
        announce("the job failed")
    assert stream.getvalue() == "hvdp: the job failed\n"


def test_a_user_can_filter_and_set_the_level(monkeypatch, capsys):
    monkeypatch.setattr(logger, "filters", [lambda record: "dull" not in record.getMessage()])
    monkeypatch.setattr(logger, "level", 20)
    log("INFO", "dull")
    log("INFO", "news")
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["news"]


def test_a_message_appears_once_however_logging_is_configured():
    code = """if True:
        import logging.config
        from hvdp.log import notice
        logging.basicConfig(level="DEBUG")
        logging.config.dictConfig({"version": 1})
        notice("first")
        logging.getLogger("hvdp").handlers.clear()
        logging.getLogger("hvdp").propagate = True
        notice("second")"""
    done = run_command([sys.executable, "-c", code], env={"HOROVOD_LOG_HIDE_TIME": "1"})
    assert done.stderr.splitlines() == ["[W hvdp] first", "WARNING:hvdp:second"]
