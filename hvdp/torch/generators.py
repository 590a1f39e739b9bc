"""The random generators that a script draws from without naming them."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from hvdp.elastic.ranks import Generator, of_python


def _of_torch(
    read: Callable[[], Tensor], write: Callable[[Tensor], object], seed: Callable[[int], object]
) -> Generator:
    """Every commit unpickles all ranks' states, which is far faster for an array."""
    return Generator(lambda: read().numpy(), lambda state: write(torch.tensor(state)), seed)


Generator.kinds[torch.Generator] = lambda g: _of_torch(g.get_state, g.set_state, g.manual_seed)


class DefaultGenerators:
    """Those of Python, NumPy and PyTorch, and unless left out that of this rank's GPU."""

    def __init__(self, with_gpu: bool = True) -> None:
        self._all = {
            "python": of_python(random),
            "numpy": Generator(np.random.get_state, np.random.set_state, np.random.seed),
            "torch": Generator.kinds[torch.Generator](torch.default_generator),
        }
        if with_gpu and torch.cuda.is_available():
            cuda = torch.cuda
            self._all["cuda"] = _of_torch(cuda.get_rng_state, cuda.set_rng_state, cuda.manual_seed)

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

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """What the block draws or seeds leaves no trace."""
        before = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(before)


on_host = DefaultGenerators(with_gpu=False)
"""Those with which data is shuffled and augmented."""
