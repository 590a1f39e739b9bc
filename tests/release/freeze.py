"""Records what a release has promised, and has it write one of each kind of file that it stores.

    git worktree add ../release TAG
    PYTHONPATH=../release python tests/release/freeze.py TAG

The result goes to tests/release/TAG, which the tests find by themselves. Never edit it afterwards.
Of earlier releases only the stored files are promised, so delete their names.json, flags.json,
package.json and variables-*.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import surface
import yaml
from promises import Promises

import hvdp
from hvdp.launch.options import settings
from hvdp.runner.launch import parse_args

HERE = Path(__file__).resolve().parent
RELEASE = Path(hvdp.__file__).resolve().parents[1]
PROMISED = Promises(RELEASE)
HOSTS = "# Each spelling of a host.\nlocalhost slots=2\n127.0.0.1:1\n127.0.0.2\n"
JOBS = ("-np 2", "-np 2 --config-file config.yaml", "-np 4 --hostfile hosts", "-np 2 --min-np 1")
PLAN = ("plan", "check.json", "--parameters", "350M", "--step-time", "2s", "--ranks", "2", "64")


def write_json(name, content):
    """One line for each entry of each section, so that the record reads like a listing."""

    def section(entries):
        if not isinstance(entries, dict):
            return json.dumps(entries)
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
        return "{\n" + ",\n".join(lines) + "\n }"

    sections = [f" {json.dumps(key)}: {section(value)}" for key, value in content.items()]
    Path(name).write_text("{\n" + ",\n".join(sections) + "\n}\n")


def promised(content, is_promised):
    return {
        section: {key: value for key, value in entries.items() if is_promised(section, key)}
        for section, entries in content.items()
    }


def run(*words, **variables):
    command = [sys.executable, "-m", "hvdp", *map(str, words)]
    env = {**os.environ, "PYTHONPATH": str(RELEASE), **variables}
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def write_config():
    """Gives every key a value. Whole numbers differ, so that two keys cannot swap unnoticed."""
    config = {"controller": "gloo", "grace_seconds": 99}
    for index, setting in enumerate(settings.SETTINGS, 1):
        examples = {str: f"{setting.name}.out", settings.switch: True, settings.fraction: 0.5}
        value = (examples | {settings.log_level: "ERROR"}).get(setting.parse, index)
        section, key = setting.key.split(".")
        config.setdefault(section, {})[key] = value
    Path("config.yaml").write_text(yaml.safe_dump(config))
    Path("config-old-keys.yaml").write_text("logging:\n  hide_timestamp: true\n")
    Path("hosts").write_text(HOSTS)


def freeze_names():
    names = {module: surface.names(module) for module in surface.MODULES}
    names = promised(names, PROMISED.has_name)
    write_json("names.json", names)
    exceptions = {
        f"{module}:{name}": list(filter(PROMISED.has_base, bases))
        for module in ("hvdp.common.exceptions", "hvdp.torch")
        for name in names[module]
        if (bases := surface.bases(module, name))
    }
    write_json("package.json", {**surface.packaging(), "exceptions": exceptions})


def freeze_launcher():
    write_config()
    names = sorted(path.name for path in Path().glob("*.yaml"))
    write_json("config.json", {name: vars(parse_args(["--config-file", name])) for name in names})
    flags = {command: surface.flags(command) for command in surface.COMMANDS}
    write_json("flags.json", promised(flags, PROMISED.has_flag))
    given = {job: surface.variables_of_rank(run("run", *job.split(), "env")) for job in JOBS}
    write_json("variables-set.json", promised(given, lambda _, name: PROMISED.has_variable(name)))
    suffixes = {setting.variable for setting in settings.SETTINGS}
    read = sorted(filter(PROMISED.has_variable, surface.variables_in_source() - suffixes))
    Path("variables-named.txt").write_text("\n".join(read) + "\n")


def freeze_files():
    train = (sys.executable, HERE / "training.py")
    weights = {}
    for kind in ("torch", "jax", "trainers"):
        output = run("run", "-np", 2, *train, kind, KERAS_BACKEND="jax")
        weights[kind] = json.loads(output.splitlines()[-1].partition(":")[2])
    write_json("weights.json", weights)
    run("run", "-np", 2, "--timeline-filename", "timeline.json", *train, "timeline")
    timeline = Path("timeline.json")
    timeline.write_text(timeline.read_text().replace(f"{HERE}/", ""))
    Path("report.txt").write_text(run("report", "timeline.json", "--html", os.devnull))
    run("run", "-np", 2, sys.executable, "-m", "hvdp", "check", "--json", "check.json")
    Path("plan.txt").write_text(f"hvdp {' '.join(PLAN)}\n{run(*PLAN)}")


def main(tag):
    if HERE.is_relative_to(RELEASE):
        sys.exit("This would freeze the working tree. Put the release's folder in PYTHONPATH.")
    (HERE / tag).mkdir()
    os.chdir(HERE / tag)
    freeze_names()
    freeze_launcher()
    freeze_files()
    for path in filter(Path.is_file, Path().rglob("*")):
        for private in (str(RELEASE), str(HERE), sys.prefix, f'"{socket.gethostname()}"'):
            if private.encode() in path.read_bytes():
                sys.exit(f"{path} mentions {private}, which belongs to this machine.")


if __name__ == "__main__":
    main(*sys.argv[1:])
