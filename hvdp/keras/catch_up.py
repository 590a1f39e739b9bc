"""After an uneven `join()`, gives every rank the variables of one that took the most steps.

A rank that has taken no step has no store, so variables go by any name that all ranks have for
them: that of their store, or that of a model which was broadcast or compiled.
"""

from __future__ import annotations

import gc
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from hvdp.adapter import allgather_object, broadcast_object, global_process_set, name_ranks, runtime
from hvdp.errors import MismatchError
from hvdp.gradients.hook import CommHook
from hvdp.gradients.registry import JoinPart, registry, standing_members
from hvdp.keras import compat, layer_state, replica, variables
from hvdp.keras.backend import keras, package_of
from hvdp.keras.replica import Named, VariableReplica


class _Wanted(NamedTuple):
    """What the root has trained, by the names that all ranks know."""

    shared: list[str]
    optimizers: list[tuple[str, list[str]]]
    """The class of each, and the variables that it updates."""
    unknown: list[int]
    """The ranks that have no name for some trained variable."""


def _compiled_models() -> list[compat.Layer]:
    wrapped = [
        id(optimizer())
        for options, optimizer in list(replica.wrapped.items())
        if options.process_set is global_process_set and optimizer() is not None
    ]
    pairs = (
        (id(compat.innermost(getattr(model, "optimizer", None))), model)
        for model in compat.instances(keras.Model)
    )
    found = {key: model for key, model in pairs if key in wrapped and model.built}
    return [found[key] for key in wrapped if key in found]


def _named(replicas: list[VariableReplica]) -> Iterator[tuple[str, Any]]:
    for each in replicas:
        yield from ((f"{each.name}: {name}", v) for name, v in each.given.items())
        yield from ((f"{each.name}: statistic {at}", v) for at, v in enumerate(each.statistics()))
    for model in replica.shown[global_process_set]:
        yield from model.weights.items()
        found = [each() for each in model.statistics]
        found += layer_state.running_statistics(compat.owners(model.weights.values()))
        yield from ((f"{model.label}: statistic {at}", v) for at, v in enumerate(found))


def _wanted(behind: list[VariableReplica], mine: Named, everyone: list[set[str]]) -> _Wanted:
    common = {id(mine[name]): name for name in sorted(set.intersection(*everyone))}
    trained = [v for each in behind for v in each.given.values() if each.shares(v)]
    lacking = [v for v in trained if id(v) not in common][:1]
    aliases = {name for name, v in mine.items() if any(v is each for each in lacking)}
    unknown = [rank for rank, names in enumerate(everyone) if lacking and not names & aliases]
    rest = (v for each in behind for v in (*each.others(True).values(), *each.statistics()))
    shared = [common[id(v)] for v in (*trained, *rest) if id(v) in common]
    given = {common[id(v)]: v for r in behind for v in r.given.values() if id(v) in common}
    pairs = ((type(each).__name__, compat.updated_by(each, given)) for each in compat.optimizers())
    return _Wanted(shared, [(kind, names) for kind, names in pairs if names], unknown)


def _optimizer(kind: str, named: Named, models: list[compat.Layer]) -> compat.Optimizer | None:
    """This rank's optimizer of these variables. One that has never stepped is built for them."""
    found = [each for each in compat.optimizers() if type(each).__name__ == kind]
    if built := [each for each in found if compat.updated_by(each, named)]:
        return built[0]
    ids = set(map(id, named.values()))
    own = [model.optimizer for model in models if not ids.isdisjoint(map(id, model.weights))]
    unbuilt = [each for each in found if compat.updated_by(each, named) is None]
    unbuilt = [each for each in unbuilt if each in own] or unbuilt
    if len(unbuilt) != 1:
        return None
    compat.build(unbuilt[0], list(named.values()))
    return unbuilt[0]


def _is_state_of(state: Any, variable: Any) -> bool:
    """An optimizer names its state after the variable that it is for."""
    stem, name = (
        re.sub(r"\W", "_", getattr(each, "path", each.name).partition(":")[0])
        for each in (variable, state)
    )
    return stem in name and tuple(state.shape) == tuple(variable.shape)


class _CatchUp(JoinPart):
    hook, root = CommHook(), -1
    """The root of the last catching up, for a v1 graph, whose variables only it can reach."""

    def __init__(self) -> None:
        self.joining: JoinPart = self

    @property
    def steps(self) -> int:
        return replica.steps_since_join.get(registry(), Counter()).total()

    def catch_up(self, root_rank: int) -> None:
        self.root = root_rank
        gc.collect()  # so that a model or an optimizer which the script has dropped does not count
        for model in (models := _compiled_models()):
            replica.show([model], global_process_set)
        taken = replica.steps_since_join.pop(registry(), Counter())
        replicas = [each for each in replica.replicas if each.is_served_by(registry())]
        mine = {name: variable for name, variable in _named(replicas) if variable is not None}
        counts, names = zip(*allgather_object((taken, set(mine)), "catch_up.names"), strict=True)
        behind = [r for r in replicas if len({each[r.name] for each in counts}) > 1]
        wanted = _wanted(behind, mine, list(names)) if runtime.rank() == root_rank else None
        shared, optimizers, unknown = broadcast_object(wanted, root_rank, "catch_up.wanted")
        sent, is_lost = {name: mine[name] for name in shared}, False
        local = [v for each in replicas for v in each.given.values() if not each.shares(v)]
        for number, (kind, updated) in enumerate(optimizers):
            optimizer = _optimizer(kind, {name: mine[name] for name in updated}, models)
            is_lost |= optimizer is None
            for at, state in enumerate(variables.of_optimizer(optimizer)):
                if not any(_is_state_of(state, variable) for variable in local):
                    sent[f"optimizer {number}: {at} {tuple(state.shape)}"] = state
        lost, known = zip(*allgather_object((is_lost, set(sent)), "catch_up.states"), strict=True)
        idle = (rank for rank, each in enumerate(counts) if not each.total())
        if ranks := [rank for rank in idle if rank in unknown or lost[rank]]:
            raise MismatchError(
                f"join() cannot give the trained model to {name_ranks(ranks)}, which took no step, "
                "since it does not know the variables there. Before the loop, build the model, "
                "and call optimizer.build(model.trainable_variables) and "
                "hvd.broadcast_variables(model, 0) on every rank."
            )
        if common := [sent[name] for name in sorted(set.intersection(*known))]:
            variables.broadcast_variables(common, root_rank, package_of(common[0]) or keras)


CATCH_UP = standing_members["variables"] = _CatchUp()
