"""Which names a release has promised: those that its user docs show, and Horovod's.

Only `freeze.py` asks. All other names may change, so the records leave them out.
"""

import builtins
import re
from pathlib import Path

# The docs promise Horovod's interface as a whole, and do not spell out these parts of it.
_HOROVODS = """
    AsyncDataLoaderMixin BaseDataLoader BaseHorovodWorker BroadcastGlobalVariablesHook Compressor
    Coordinator FP16Compressor FixedHosts HorovodVersionMismatchError HostDiscovery
    HostDiscoveryScript HostInfo LSB_JOBID ModelStateHandler NoneCompressor OMPI_MCA_plm_rsh_agent
    OptimizerStateHandler PMI_RANK SamplerStateHandler SlotInfo Timeout __iter__ __len__ _allreduce
    _iterate _process_batch allgather_async allreduce_async_ alltoall_async broadcast_async
    broadcast_async_ broadcast_object_fn ccl_built check_extension check_time_out_for
    close_async_loader cross_rank cuda_built ddl_built detect_nics env env_vars establish_rendezvous
    executable extension_available finalize_registration find_available_hosts_and_slots
    get_env_rank_and_size get_gpu_ids get_handler_registry get_host_assignments
    get_local_and_global_gradients get_slot get_slot_names global_process_set gloo_built
    gpu_available grouped_allgather grouped_allgather_async grouped_allreduce_
    grouped_allreduce_async grouped_allreduce_async_ grouped_reducescatter
    grouped_reducescatter_async hostname hostnames is_homogeneous is_initialized load_state_dict
    make_secret_key mpi_built mpi_enabled mpi_threads_supported nics_to_env_var node_id
    num_rank_is_power_2 on_reset parse_args parse_hosts reducescatter_async register
    register_local_source remaining rocm_built run_commandline run_fn set_value split_list
    start_executable timed_out update_env_vars
"""
# The docs have these words, but for something else.
_NAMESAKES = re.compile(
    r"StateHandler\.(gather|read|write)$|\.(build|begin|name)$|HorovodStrategy\.|Trainer\."
    r"|functions\.check_replicas"
)
_DESCRIBED = "Group"  # the docs show the methods of a codec's `group`, and not its class
_VARIABLE_FAMILIES = ("HOROVOD_", "OMPI_COMM_WORLD_")  # which the docs abbreviate


class Promises:
    def __init__(self, release):
        pages = [Path(release, "README.md"), *Path(release, "docs").glob("*.md")]
        text = "\n".join(page.read_text() for page in pages if page.name != "architecture.md")
        code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
        self._words = {*re.findall(r"\w+", code), *_HOROVODS.split(), _DESCRIBED}
        self._flags = set(re.findall(r"(?<![\w-])-[\w-]+", code))

    def has_name(self, module, name):
        is_namesake = _NAMESAKES.search(f"{module}.{name}")
        return set(re.findall(r"\w+", name)) <= self._words and not is_namesake

    def has_base(self, name):
        return name in self._words or hasattr(builtins, name)

    def has_flag(self, command, flag):
        """The docs promise all of horovodrun's flags, and an argument by position has no name."""
        return command == "run" or flag in self._flags

    def has_variable(self, name):
        return name in self._words or name.startswith(_VARIABLE_FAMILIES)
