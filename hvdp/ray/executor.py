"""Running functions on a fixed group of Ray actors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hvdp.ray.runner import Coordinator
from hvdp.ray.utils import detect_nics, nics_to_env_var
from hvdp.ray.worker import BaseHorovodWorker

# After one rank raised, the others get this long to finish by themselves.
_GRACE_SECONDS = 3.0
_NOT_ELASTIC = (
    "Elastic jobs on Ray are not offered. Use RayExecutor with num_workers or num_hosts, "
    "or horovodrun for an elastic job."
)


@dataclass
class RaySettings:
    timeout_s: float = 30
    placement_group_timeout_s: float = 100
    nics: Iterable[str] | None = None


class RayExecutor:
    """`num_workers` actors packed onto few nodes, or equally many on each of `num_hosts` nodes.

    The actors live until `shutdown()`, so `hvd.init()` and loaded data carry over between calls.
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
    ) -> RaySettings:
        """No ssh is used and a late rank is waited for, so only the last two have an effect."""
        return RaySettings(timeout_s, placement_group_timeout_s, nics)

    def __init__(
        self,
        settings: Any,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[int] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
    ) -> None:
        if max_workers is not None and min_workers is None:
            raise ValueError("max_workers needs min_workers.")
        if sum(count is not None for count in (num_workers, num_hosts, min_workers)) != 1:
            raise ValueError("Give exactly one of num_workers, num_hosts and min_workers.")
        if min_workers is not None:
            raise NotImplementedError(_NOT_ELASTIC)
        if gpus_per_worker is not None and bool(gpus_per_worker) != use_gpu:
            raise ValueError(f"gpus_per_worker={gpus_per_worker} contradicts use_gpu={use_gpu}.")
        self.settings = settings
        self.num_workers = (num_hosts * num_workers_per_host if num_hosts else num_workers) or 0
        if self.num_workers < 1:
            raise ValueError("A job needs at least one worker.")
        self.workers: list[Any] = []
        self._hosts = num_hosts
        self._cpus = cpus_per_worker
        self._gpus = (gpus_per_worker or 1) if use_gpu else 0
        self._use_current_group = use_current_placement_group
        self._own_group: Any = None
        self._coordinator = Coordinator(settings)

    def start(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Creates the actors, with one instance of `executable_cls` in each."""
        if self.workers:
            raise RuntimeError("This executor is already started.")
        try:
            self._create_workers()
            self._introduce_workers(extra_env_vars or {})
            making = (executable_cls, executable_args, executable_kwargs)
            self._gather([worker.start_executable.remote(*making) for worker in self.workers])
        except BaseException:
            self.shutdown()
            raise

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Sequence[Callable[..., Any]] | None = None,
    ) -> list[Any]:
        """`fn(*args, **kwargs)` on every rank; the results by rank. `callbacks` is unused."""
        return self._gather(self.run_remote(fn, args, kwargs))

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Like `run`, but returns Ray's object references at once."""

        def call(_: object) -> Any:
            return fn(*(args or ()), **(kwargs or {}))

        return [worker.execute.remote(call) for worker in self._started_workers()]

    def execute(
        self, fn: Callable[[Any], Any], callbacks: Sequence[Callable[..., Any]] | None = None
    ) -> list[Any]:
        """`fn(instance)` on every rank, with that rank's instance of `executable_cls`."""
        return self._gather([worker.execute.remote(fn) for worker in self._started_workers()])

    def execute_single(self, fn: Callable[[Any], Any]) -> Any:
        """`fn(instance)` on rank 0 only."""
        return ray.get(self._started_workers()[0].execute.remote(fn))

    def shutdown(self) -> None:
        for worker in self.workers:
            ray.kill(worker)
        if self._own_group is not None:
            ray.util.remove_placement_group(self._own_group)
        self._coordinator.server.close()
        self.workers, self._own_group, self._coordinator = [], None, Coordinator(self.settings)

    def _started_workers(self) -> list[Any]:
        if not self.workers:
            raise RuntimeError("Call start() first.")
        return self.workers

    def _reserve(self) -> tuple[Any, list[int]]:
        """A placement group, and the bundle of each worker in it (-1 for any)."""
        current = ray.util.get_current_placement_group() if self._use_current_group else None
        if current is not None and not self._hosts:
            return current, [-1] * self.num_workers
        count = self._hosts or self.num_workers
        each = self.num_workers // count
        needs = {"CPU": self._cpus * each, "GPU": self._gpus * each}
        bundle = {name: amount for name, amount in needs.items() if amount}
        strategy = "STRICT_SPREAD" if self._hosts else "PACK"
        self._own_group = ray.util.placement_group([bundle] * count, strategy=strategy)
        seconds = self.settings.placement_group_timeout_s
        if not self._own_group.wait(seconds):
            raise TimeoutError(
                f"Ray did not find {count} x {bundle} ({strategy}) in {seconds} s. Free are: "
                f"{ray.available_resources()}. Ask for less, or raise placement_group_timeout_s."
            )
        return self._own_group, [rank // each for rank in range(self.num_workers)]

    def _create_workers(self) -> None:
        group, bundles = self._reserve()
        actor = ray.remote(BaseHorovodWorker)
        for bundle in bundles:
            placing = PlacementGroupSchedulingStrategy(group, bundle)
            options = {"num_cpus": self._cpus, "num_gpus": self._gpus}
            self.workers.append(actor.options(scheduling_strategy=placing, **options).remote())

    def _introduce_workers(self, extra: Mapping[str, object]) -> None:
        nodes = ray.get([worker.node_id.remote() for worker in self.workers])
        # The ranks of a node are consecutive, as under horovodrun.
        order = sorted(range(len(nodes)), key=lambda index: nodes.index(nodes[index]))
        self.workers, nodes = [self.workers[i] for i in order], [nodes[i] for i in order]
        names = ray.get([worker.hostname.remote() for worker in self.workers])
        gpus_of_node: dict[str, list[str]] = {}
        for rank, gpus in enumerate(ray.get([w.get_gpu_ids.remote() for w in self.workers])):
            self._coordinator.register(names[rank], nodes[rank], rank)
            gpus_of_node.setdefault(nodes[rank], []).extend(map(str, gpus))
        shared = {
            **self._coordinator.establish_rendezvous(),
            **nics_to_env_var(detect_nics(self.settings, names)),
            **extra,
        }
        updates = []
        for rank, own in self._coordinator.finalize_registration().items():
            # Scripts pick their GPU by local rank, so each must see all of its node's.
            if gpus := gpus_of_node[nodes[rank]]:
                own["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(gpus))
            updates.append(self.workers[rank].update_env_vars.remote({**own, **shared}))
        ray.get(updates)

    def _gather(self, references: list[Any]) -> list[Any]:
        """Raises the first failure, and frees the ranks that still wait for the failed one."""
        results, waiting = {}, references
        while waiting:
            (done,), waiting = ray.wait(waiting)
            try:
                results[done] = ray.get(done)
            except ray.exceptions.RayError as error:
                count = len(waiting)
                if count and ray.wait(waiting, num_returns=count, timeout=_GRACE_SECONDS)[1]:
                    rank, cause = references.index(done), getattr(error, "cause", error)
                    self._coordinator.server.abort(f"rank {rank} raised {cause!r}")
                raise
        return [results[reference] for reference in references]


class ElasticRayExecutor:
    """Importable, so that a script which only mentions it runs; using it says what to do."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError(_NOT_ELASTIC)

    @staticmethod
    def create_settings(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(_NOT_ELASTIC)
