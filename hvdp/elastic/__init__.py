"""Elastic training without a framework: the state, its commits, and the loop that recovers."""

from hvdp.elastic.loop import run, run_fn
from hvdp.elastic.state import State
from hvdp.elastic.values import ObjectState

__all__ = ["ObjectState", "State", "run", "run_fn"]
