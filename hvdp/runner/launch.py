"""`python -m horovod.runner.launch` is `horovodrun`."""

from hvdp.launch.cli import horovodrun as run_commandline
from hvdp.launch.options.flags import parse_args

__all__ = ["parse_args", "run_commandline"]

if __name__ == "__main__":
    run_commandline()
