"""`horovod.run`."""

import inspect
import os
import sys
import threading

import pytest

import horovod
from hvdp.control.rank.job import join_job
from tests.harness import run_command


def test_the_signature_is_horovods():
    assert " ".join(inspect.signature(horovod.run).parameters) == (
        "func args kwargs num_proc min_num_proc max_num_proc slots reset_limit cooldown_range "
        "hosts hostfile host_discovery_script start_timeout ssh_port ssh_identity_file "
        "disable_cache output_filename verbose use_gloo use_mpi mpi_args network_interface "
        "network_interfaces executable np min_np max_np"
    )


@pytest.mark.quick
def test_closures_travel_and_results_come_in_rank_order(capsys):
    large = os.urandom(4 << 20)

    def work(factor, *, offset):
        print("hello")
        return join_job().rank * factor + offset, large

    results = horovod.run(work, (10,), {"offset": 1}, num_proc=3)
    assert results == [(1, large), (11, large), (21, large)]
    assert "[2]<stdout>:hello\n" in capsys.readouterr().out


def test_a_script_may_call_it_with_functions_from_its_own_folder(tmp_path):
    (tmp_path / "helper.py").write_text("import os\ndef rank(): return os.getenv('HOROVOD_RANK')")
    (tmp_path / "main.py").write_text(
        "import horovod, helper\nprint(horovod.run(lambda: helper.rank(), num_proc=2))"
    )
    assert run_command([sys.executable, tmp_path / "main.py"]).stdout == "['0', '1']\n"


def test_an_exception_arrives_with_its_traceback():
    def work():
        job = join_job()
        if job.rank == 1:
            raise KeyError("no such sample")
        job.get("never")

    with pytest.raises(RuntimeError, match="rank 1 on localhost raised KeyError") as caught:
        horovod.run(work, num_proc=2)
    assert 'raise KeyError("no such sample")' in str(caught.value)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize(
    ("work", "message"),
    [(lambda: threading.Lock(), "cannot pickle"), (lambda: sys.exit(0), "exited before")],
)
def test_a_missing_result_is_an_error(work, message):
    with pytest.raises(RuntimeError, match=message):
        horovod.run(work)


def test_old_spellings_warn_and_clashes_are_refused():
    with pytest.warns(DeprecationWarning, match="num_proc"):
        assert horovod.run(lambda: 1, np=2) == [1, 1]
    for clash in ({"hosts": "localhost:1", "hostfile": "f"}, {"use_gloo": True, "use_mpi": True}):
        with pytest.raises(ValueError, match="only one"):
            horovod.run(print, **clash)
