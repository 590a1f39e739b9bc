"""The random generators that a script draws from without naming them."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from hvdp.elastic.ranks import Generator, stand_ins
from hvdp.torch import nested

Generator.kinds[torch.Generator] = lambda g: Generator(g.get_state, g.set_state, g.manual_seed)
stand_ins[torch.Tensor] = lambda tensor: nested.digest(tensor, "state", is_tensor=True)


class DefaultGenerators:
    """Those of Python, NumPy, PyTorch and this rank's GPU."""

    def __init__(self) -> None:
        self._all = {
            "python": Generator(random.getstate, random.setstate, random.seed),
            "numpy": Generator(np.random.get_state, np.random.set_state, np.random.seed),
            "torch": Generator.kinds[torch.Generator](torch.default_generator),
        }
        if torch.cuda.is_available():
            cuda = torch.cuda
            self._all["cuda"] = Generator(cuda.get_rng_state, cuda.set_rng_state, cuda.manual_seed)

    def state_dict(self) -> dict[str, object]:
        # Reading the GPU's would start CUDA in a script that has no use for it.
        used = [name for name in self._all if name != "cuda" or torch.cuda.is_initialized()]
        return {name: self._all[name].state_dict() for name in used}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        for name in self._all.keys() & state.keys():
            self._all[name].load_state_dict(state[name])

    def load_state_dicts(self, states: Sequence[Mapping[str, object]]) -> None:
        for name, generator in self._all.items():
            if all(name in state for state in states):
                generator.load_state_dicts([state[name] for state in states])
