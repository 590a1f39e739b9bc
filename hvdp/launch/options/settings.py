"""The flags that tune the ranks: each one's config key, type and environment variable."""

from collections.abc import Callable, Mapping
from operator import not_
from typing import Any, NamedTuple

from hvdp.environ import parse_number as number
from hvdp.environ import parse_switch as switch
from hvdp.log import LEVELS


def whole(text: str) -> int:
    value = number(text)
    if not value.is_integer():
        raise ValueError(f"{text!r} is not a whole number")
    return int(value)


def fraction(text: str) -> float:
    if number(text) > 1:
        raise ValueError(f"{text} is not from 0 to 1")
    return float(text)


def log_level(text: str) -> str:
    if text.upper() not in LEVELS:
        raise ValueError(f"{text!r} is not one of {', '.join(LEVELS)}")
    return text.upper()


def _plain(value: object) -> str:
    return str(int(value) if isinstance(value, bool | float) and value % 1 == 0 else value)


class Setting(NamedTuple):
    flag: str  # a switch also has a --no- form
    key: str  # section.name in a config file
    parse: Callable[[str], Any]
    variable: str  # after HOROVOD_
    help: str
    encode: Callable[[Any], object] = lambda value: value
    needs: str | None = None  # the setting without which this one does not count
    ignored: bool = False  # then `help` says why

    @property
    def name(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")


def _ignored(flag: str, key: str, parse: Callable[[str], Any], why: str) -> Setting:
    variable = flag.removeprefix("--").replace("-", "_").upper().removesuffix("_MS")
    needs = "autotune" if key.startswith("autotune.") else None
    return Setting(flag, key, parse, variable, why, needs=needs, ignored=True)


_TWO_LEVEL = "ranks always reduce inside a host first"
_NO_BAYES = "tuning does not use Bayesian optimisation"

# fmt: off
SETTINGS = (
    Setting("--fusion-threshold-mb", "params.fusion_threshold_mb", number, "FUSION_THRESHOLD",
            "largest bucket of fused tensors in MiB; 0 turns fusion off",
            lambda mb: round(mb * 2**20)),
    Setting("--cache-capacity", "params.cache_capacity", whole, "CACHE_CAPACITY",
            "how many negotiated requests are remembered; 0 turns that off"),
    Setting("--autotune", "autotune.enabled", switch, "AUTOTUNE",
            "choose the bucket size while training (PyTorch)"),
    Setting("--autotune-log-file", "autotune.log_file", str, "AUTOTUNE_LOG",
            "CSV file for the sizes tried", needs="autotune"),
    Setting("--autotune-warmup-samples", "autotune.warmup_samples", whole,
            "AUTOTUNE_WARMUP_SAMPLES", "samples to discard first", needs="autotune"),
    Setting("--autotune-steps-per-sample", "autotune.steps_per_sample", whole,
            "AUTOTUNE_STEPS_PER_SAMPLE", "steps in one sample", needs="autotune"),
    Setting("--timeline-filename", "timeline.filename", str, "TIMELINE",
            "write a timeline in Chrome's trace format"),
    Setting("--timeline-mark-cycles", "timeline.mark_cycles", switch, "TIMELINE_MARK_CYCLES",
            "mark each cycle of negotiation in it", needs="timeline_filename"),
    Setting("--stall-check", "stall_check.enabled", switch, "STALL_CHECK_DISABLE",
            "report ranks that keep the others waiting (the default)", not_),
    Setting("--stall-check-warning-time-seconds", "stall_check.warning_time_seconds", number,
            "STALL_CHECK_TIME_SECONDS", "warn after this long"),
    Setting("--stall-check-shutdown-time-seconds", "stall_check.shutdown_time_seconds", number,
            "STALL_SHUTDOWN_TIME_SECONDS", "end the job after this long; 0 is never"),
    Setting("--check-finite", "logging.check_finite", switch, "CHECK_FINITE",
            "name the rank and the tensor where gradients first turn NaN or infinite"),
    Setting("--log-level", "logging.level", log_level, "LOG_LEVEL", ", ".join(LEVELS)),
    Setting("--log-with-timestamp", "logging.with_timestamp", switch, "LOG_HIDE_TIME",
            "put the time in hvdp's log lines (the default)", not_),
    _ignored("--cycle-time-ms", "params.cycle_time_ms", number, "there is no cycle timer"),
    _ignored("--hierarchical-allreduce", "params.hierarchical_allreduce", switch, _TWO_LEVEL),
    _ignored("--hierarchical-allgather", "params.hierarchical_allgather", switch, _TWO_LEVEL),
    _ignored("--torus-allreduce", "params.torus_allreduce", switch, _TWO_LEVEL),
    _ignored("--autotune-bayes-opt-max-samples", "autotune.bayes_opt_max_samples", whole,
             _NO_BAYES),
    _ignored("--autotune-gaussian-process-noise", "autotune.gaussian_process_noise", fraction,
             _NO_BAYES),
    _ignored("--mpi-threads-disable", "library_options.mpi_threads_disable", switch,
             "MPI starts with thread support"),
    _ignored("--num-nccl-streams", "library_options.num_nccl_streams", whole,
             "NCCL runs on one side stream"),
    _ignored("--thread-affinity", "library_options.thread_affinity", whole,
             "no thread is pinned to a core"),
    _ignored("--gloo-timeout-seconds", "library_options.gloo_timeout_seconds", whole,
             "a slow rank is waited for, and a dead one is noticed at once"),
)
# fmt: on


def setting_variables(values: Mapping[str, Any]) -> dict[str, str]:
    """The variables for the settings that have a value, by `Setting.name`."""
    return {
        f"HOROVOD_{setting.variable}": _plain(setting.encode(values[setting.name]))
        for setting in SETTINGS
        if values.get(setting.name) is not None
        and (setting.needs is None or values.get(setting.needs))
    }
