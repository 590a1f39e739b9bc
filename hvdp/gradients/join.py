"""`join()`: a rank that has run out of data answers the others' rounds with zeros."""

from __future__ import annotations

import gc

from hvdp.core import runtime
from hvdp.core.engine import Engine
from hvdp.core.request import Context, Key, Request, Signature, label
from hvdp.errors import HorovodInternalError
from hvdp.gradients.buffers import ArrayStore
from hvdp.gradients.hook import CommHook
from hvdp.gradients.plan import Plan
from hvdp.gradients.registry import Registry, registry, standing_members
from hvdp.gradients.round import Round


def join(engine: Engine | None = None) -> int:
    """Serve the others' reductions until all ranks have called this. Returns the last to call."""
    engine = engine or runtime.engine()
    known = registry(engine)
    if _refusal(known):
        gc.collect()  # an optimizer that was dropped has no say
        if refusal := _refusal(known):
            raise HorovodInternalError(refusal)
    members = {**(standing_members if engine is runtime.current() else {}), **known.members}
    for member in members.values():
        member.joining.before()
    shadows = _Shadows(engine, known)
    last = engine.join(gradients=shadows.opening, bucket=shadows.later, vote=shadows.later)
    steps = {name: member.steps for name, member in members.items()}
    if known.joined():
        everyone = engine.gather("join.steps", steps)
        for name in sorted(set(steps).intersection(*everyone)):
            counts = [each[name] for each in everyone]
            if min(counts) < max(counts):
                members[name].joining.catch_up(counts.index(max(counts)))
    return last


def _refusal(known: Registry) -> str:
    return max((member.joining.refusal for member in known.members.values()), default="")


class _Shadows:
    def __init__(self, engine: Engine, known: Registry) -> None:
        self._world, self._known = engine.communicators[0], known
        self._waiting: dict[str, Request] = {}
        """What the open rounds would have submitted."""

    def opening(self, comm: Context, key: Key, signature: Signature) -> Request:
        self._known.saw_shadow()
        name, plan, members = key[0], Plan.from_signature(signature), self._known.members
        mine = members.get(name) or members.get(name.rpartition(".parameter")[0])
        hook = CommHook() if mine is None else mine.hook
        if hook.description != plan.compression:
            raise RuntimeError(
                f"It cannot serve {label(key)!r} from join() without the compression that the "
                f"others use ({plan.compression}). Wrap the optimizer on every rank before joining."
            )
        zeros = ArrayStore([None] * len(plan.tensors), comm.gpu.device if plan.on_gpu else None)
        shadow = Round(self._world, name, plan, hook, zeros)
        shadow.submit = lambda request, name: self._waiting.update({name: request})
        return shadow.shadow()

    def later(self, comm: Context, key: Key, signature: Signature) -> Request:
        return self._waiting.pop(key[0])
