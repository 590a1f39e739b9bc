"""A sampler that shares out what is left of an epoch whenever the ranks change."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sized

from torch.utils.data import Sampler

from hvdp.adapter import runtime

__all__ = ["ElasticSampler"]


class ElasticSampler(Sampler[int]):
    """Put it in the `TorchState`, and call `record_batch` after each batch.

    Call `set_epoch` at the end of an epoch, before the commit: at the top of the training function
    it would forget the progress that was just restored.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch = 0
        self.processed_num = 0
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self.processed_num = epoch, 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Every rank has processed `batch_size` more samples."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Share the samples that were not recorded among the present ranks."""
        self.rank, self.num_replicas = runtime.rank(), runtime.size()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.remaining_indices = order[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        padded = itertools.cycle(self.remaining_indices)
        return itertools.islice(padded, self.rank, self.total_size, self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples
