"""What LSF, Slurm, Kubernetes, a site's ssh and a script's own MPI settings mean for a job."""

import os
import shlex
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdp.control.process import cgroups
from hvdp.control.process.cgroups import OomKills
from hvdp.core.settings import has_spare_core
from hvdp.launch.hosts.lists import HostInfo, spread_evenly
from hvdp.launch.options.flags import parse_args
from hvdp.launch.options.resolve import make_plan
from hvdp.launch.workers.host import remote_shell
from tests.harness import ROOT, run_command
from tests.launch.support import RANK, hiding, last_line, reports
from tests.launch.test_other_launchers import mpirun
from tests.launch.test_variables import parse, reports_of, start

PYTHON = sys.executable


def plan_of(flags):
    return make_plan(parse_args([*shlex.split(flags), "true"]))


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("allocation", "jsrun", "flags", "expected"),
    [
        ("launch 1 a 42 b 42", True, "-np 12", {"a": 6, "b": 6}),
        ("launch 1 a 42 b 42", True, "", {"a": 42, "b": 42}),
        ("a 1 b 4", False, "", {"a": 1, "b": 4}),
        ("a 1 b 4 c 4", False, "-np 6", {"a": 1, "b": 3, "c": 2}),
        ("a 2 b 2 a 2", False, "-np 1", {"a": 1}),
        ("a 1 b 1", False, "-np 8", {"a": 4, "b": 4}),
        ("a 1", True, "-np 4", {"a": 4}),
        ("a 4 b 4", False, "-np 2 -H c:2", {"c": 2}),
    ],
)
def test_ranks_under_lsf(monkeypatch, allocation, jsrun, flags, expected):
    monkeypatch.setenv("LSB_JOBID", "1")
    monkeypatch.setenv("LSB_MCPU_HOSTS", allocation)
    if jsrun:
        monkeypatch.setenv("CSM_ALLOCATION_ID", "5")
    assert {host.hostname: host.slots for host in plan_of(flags).hosts} == expected


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(1, 60))
def test_no_host_is_overfilled_or_far_ahead_while_another_has_room(slots, count):
    hosts = [HostInfo(str(at), each) for at, each in enumerate(slots)]
    taken = [host.slots for host in spread_evenly(hosts, count)]
    assert sum(taken) == count
    for has, room in zip(taken, slots, strict=True):
        if has < room:
            assert max(taken) <= has + 1 and all(map(int.__le__, taken, slots))


@pytest.mark.parametrize(
    ("configured", "effective"), [("", "accept-new"), ("yes", "true"), ("no", "false")]
)
def test_a_sites_rule_for_host_keys_stands(monkeypatch, tmp_path, configured, effective):
    write(tmp_path, {"config": configured and f"Host node\n StrictHostKeyChecking {configured}\n"})
    monkeypatch.setenv("HVDP_SSH", f"ssh -F {tmp_path}/config")
    words, _ = remote_shell(plan_of("-np 1 -p 2200"), "node")
    used = subprocess.check_output([*words, "-G", "node"], text=True).splitlines()
    assert {f"stricthostkeychecking {effective}", "batchmode yes", "port 2200"} <= set(used)


def test_an_old_ssh_gets_no_value_that_it_refuses(monkeypatch, tmp_path):
    old = 'case "$*" in *accept-new*) exit 255 ;; esac\nexec ssh -F /dev/null "$@"\n'
    write(tmp_path, {"ssh-7.4": old})
    monkeypatch.setenv("HVDP_SSH", f"sh {tmp_path}/ssh-7.4")
    words, _ = remote_shell(plan_of("-np 1"), "node")
    assert "batchmode yes" in subprocess.check_output([*words, "-G", "node"], text=True)


_STEP = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1"
_OFFERS = {"pmix": "PMIX_RANK={0}", "pmi2": "PMI_RANK={0} PMI_SIZE={1} PMI_JOBID=7.0"}


def task(rank, size, folder, offer=""):
    place = f"SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS={size} {offer.format(rank, size)}"
    return parse(f"{_STEP} {place} HVDP_RENDEZVOUS_DIR={folder}")


@pytest.mark.parametrize("offer", _OFFERS)
@pytest.mark.parametrize(("size", "controller"), [(1, ""), (2, "gloo")])
def test_a_step_need_not_take_the_mpi_that_the_site_offers(tmp_path, offer, size, controller):
    env = hiding(tmp_path, "mpi4py") | {"HOROVOD_CONTROLLER": controller}
    tasks = [task(rank, size, tmp_path, _OFFERS[offer]) | env for rank in range(size)]
    assert [report["size"] for report in reports_of(start("describe", tasks))] == [size] * size


def test_a_single_task_starts_mpi_once_the_script_asks_about_it(tmp_path):
    code = (
        "import sys; from hvdp.core import runtime as hvd; hvd.init()\n"
        "print('mpi4py' in sys.modules, hvd.mpi_threads_supported())"
    )
    done = run_command([PYTHON, "-c", code], env=task(0, 1, tmp_path, _OFFERS["pmix"]))
    assert done.stdout == "False True\n", done.stderr


_WITH_A_WORKER = """
import multiprocessing
from tests.launch.rank import join_job, report
job = join_job()
if __name__ == "__main__":
    worker = multiprocessing.get_context("forkserver").Process(target=print)
    if job.rank == 1:
        worker.start()
        worker.join()
    report(job, code=worker.exitcode)
"""


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_a_child_that_imports_the_script_again_is_told_so(tmp_path, launcher, mpich_python):
    write(tmp_path, {"train.py": _WITH_A_WORKER})
    python = PYTHON if launcher == "srun" else mpich_python
    script, env = [python, tmp_path / "train.py"], {"PYTHONPATH": str(ROOT)}
    if launcher == "srun":
        with subprocess.Popen(script, env=os.environ | env | task(0, 2, tmp_path)):
            done = run_command(script, env=env | task(1, 2, tmp_path), timeout=60)
    else:
        done = run_command([*mpirun(python, 2), *script], env=env, timeout=60)
    assert "Rank 1 is already taken" in done.stderr and "__main__" in done.stderr


def under_mpirun(setup):
    """Two ranks add over MPI, once rank 1 alone has run `setup`."""
    code = (
        "import os, runpy, mpi4py\n"
        f"if os.environ['OMPI_COMM_WORLD_RANK'] == '1': {setup}\n"
        f"runpy.run_path({RANK!r})['reduce']()"
    )
    env = {"HOROVOD_CONTROLLER": "mpi"}
    return run_command([*mpirun(PYTHON, 2), PYTHON, "-c", code], env=env)


@pytest.mark.parametrize("setup", ["mpi4py.rc.initialize = False", "mpi4py.rc.threads = False"])
def test_a_scripts_own_settings_of_mpi4py_end_well(setup):
    done = under_mpirun(setup)
    assert done.returncode == 0, done.stderr
    assert [(r["transport"], r["totals"]) for r in reports(done.stdout)] == [("MPI", [3])] * 2


@pytest.mark.parametrize("level", ["funneled", "serialized"])
def test_an_mpi_for_one_thread_is_refused(level):
    done = under_mpirun(f"mpi4py.rc.thread_level = '{level}'; import mpi4py.MPI")
    assert done.returncode and "MPI on rank 1 allows only one thread" in done.stderr


def test_windows_is_pointed_to_wsl():
    code = "import sys; sys.modules['resource'] = None; import hvdp.core.runtime"
    assert "inside WSL" in last_line(run_command([PYTHON, "-c", code]))


_V1 = "sys/fs/cgroup/cpu/{}cpu.cfs_{}_us".format


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {}, 4),
        ("0::/\n", {"sys/fs/cgroup/cpu.max": "50000 100000\n"}, 1),
        (
            "0::/a/b\n",
            {"sys/fs/cgroup/a/cpu.max": "25 10", "sys/fs/cgroup/a/b/cpu.max": "max 1"},
            2,
        ),
        ("3:cpu,cpuacct:/a\n", {_V1("a/", "quota"): "30\n", _V1("a/", "period"): "10\n"}, 3),
        ("3:cpu:/hidden\n", {_V1("", "quota"): "20\n", _V1("", "period"): "10\n"}, 2),
        ("3:cpu:/\n", {_V1("", "quota"): "-1\n", _V1("", "period"): "10\n"}, 4),
    ],
)
def test_usable_cores_are_physical_and_within_every_quota(
    monkeypatch, tmp_path, groups, files, cores
):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list".format
    write(tmp_path, {siblings(cpu): f"{cpu % 16},{cpu % 16 + 16}" for cpu in range(32)})
    write(tmp_path, {"proc/self/cgroup": groups, **files})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 3, 16, 17, 18, 19})
    assert cgroups.usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("own", "launchers", "quota", "spare"),
    [
        (16, 16, 99, True),
        (16, 16, 12, False),
        (4, 16, 99, True),
        (4, 4, 99, False),
        (3, 64, 99, False),
    ],
)
def test_a_spare_core_for_four_ranks_of_three_threads(monkeypatch, own, launchers, quota, spare):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(launchers if pid else own)))
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: quota)
    assert has_spare_core(4) == spare


@pytest.mark.parametrize(
    ("groups", "ours", "others"),
    [
        ("0::/job/step/task_0", "job/step/memory.events", "job/memory.events"),
        (
            "4:memory:/step/task_0",
            "memory/step/task_1/memory.oom_control",
            "memory/other/task_0/memory.oom_control",
        ),
    ],
)
def test_a_kill_in_another_task_of_the_step_is_seen(tmp_path, groups, ours, others):
    ours, others = (f"sys/fs/cgroup/{name}" for name in (ours, others))
    write(tmp_path, {"proc/self/cgroup": groups, ours: "oom_kill 0\n", others: "oom_kill 0\n"})
    kills = OomKills(tmp_path)
    write(tmp_path, {others: "oom_kill 1\n"})
    assert not kills.explain_a_death()
    write(tmp_path, {ours: "oom_kill 1\n"})
    assert kills.explain_a_death()


def test_the_mpijobs_command_fills_its_workers(tmp_path):
    spec = yaml.safe_load((ROOT / "examples/mpijob.yaml").read_text())["spec"]
    launcher, workers = spec["mpiReplicaSpecs"].values()
    names = [f"hvdp-worker-{at}.hvdp.default.svc" for at in range(workers["replicas"])]
    slots = spec["slotsPerWorker"]
    write(tmp_path, {"hostfile": "".join(f"{name} slots={slots}\n" for name in names)})
    (container,) = launcher["template"]["spec"]["containers"]
    words = [word.replace("/etc/mpi", str(tmp_path)) for word in container["command"][1:]]
    plan = make_plan(parse_args([*words, *container["args"]]))
    assert plan.hosts == [HostInfo(name, slots) for name in names]
    for pod in (launcher, workers):
        assert pod["template"]["spec"]["terminationGracePeriodSeconds"] > plan.grace == 60


def test_the_pytorchjobs_pods_have_a_secret_and_outlast_torchruns_grace(monkeypatch):
    from torch.distributed.launcher.api import LaunchConfig

    spec = yaml.safe_load((ROOT / "examples/pytorchjob.yaml").read_text())["spec"]
    for replica in spec["pytorchReplicaSpecs"].values():
        pod = replica["template"]["spec"]
        env = {each["name"]: each for each in pod["containers"][0]["env"]}
        assert "secretKeyRef" in env.pop("HVDP_SECRET")["valueFrom"]
        for name, each in env.items():
            monkeypatch.setenv(name, each["value"])
        grace = getattr(LaunchConfig(1, 1, 1), "shutdown_timeout", 60)  # an old one has no setting
        assert pod["terminationGracePeriodSeconds"] > grace == 60
