"""`breakpoint()` in ranks, through a real pseudo-terminal."""

import subprocess
import sys
import time

from tests.harness import horovodrun
from tests.launch.support import RANK, Shell, launch

PYTHON = sys.executable
PROMPT = r"\[(\d)\] \(Pdb\) "


def test_ranks_take_turns_while_another_waits_unreported(tmp_path):
    limits = {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "6", "HVDP_SILENCE_SECONDS": "2"}
    with Shell(limits) as shell:
        command = horovodrun("-np", 3, PYTHON, RANK, "debug", 1, 2)
        shell.run(command, f"> {tmp_path}/log &")
        shell.expect(r"breakpoint\(\) of rank \d at \S+rank.py:\d+ waits for the terminal")
        shell.type("fg\n")
        shell.expect(r"-> secrets = ")
        first = int(shell.expect(PROMPT)[1])
        time.sleep(6.5)  # which outlasts both limits
        shell.type("half a line\x03")
        shell.expect(rf"--KeyboardInterrupt--\s+\[{first}\] \(Pdb\) ")
        shell.type("print(secret)\n")
        shell.expect(rf"10{first}\s+\[{first}\] \(Pdb\) ")
        # This steps over a collective, which the rank that awaits its turn has not reached.
        shell.type("next\n")
        shell.expect(rf"\[{3 - first}\] \(Pdb\) ")
        shell.type("secret = 7\ncontinue\n")
        shell.expect(rf"-> print\(.*\s+\[{first}\] \(Pdb\) ")
        shell.type("continue\n")
        assert shell.exit_code() == 0, shell.screen
    gathered = "gathered 100 101 7" if first == 1 else "gathered 100 7 102"
    assert (tmp_path / "log").read_text().count(gathered) == 3
    assert "hvdp]" not in shell.screen


def test_piped_commands_work_before_init_and_the_rank_goes_on_when_they_run_out():
    script = "import os\nfor step in range(3 * int(os.environ['HOROVOD_RANK'])): breakpoint()"
    command = horovodrun("-np", 2, PYTHON, "-c", script)
    typed = "p step + 40\nc\np step + 40"
    done = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert "[1] (Pdb) p step + 40\n40\n" in done.stdout and "\n41\n" in done.stdout
    (said,) = done.stderr.splitlines()
    assert "breakpoint() of rank 1 at <string>:2 gets no input" in said


def test_the_users_own_choice_stands():
    env = {"PYTHONBREAKPOINT": "builtins.print"}
    done = launch("-np", 1, PYTHON, "-c", "breakpoint('mine')", env=env)
    assert done.stdout == "[0]<stdout>:mine\n"
