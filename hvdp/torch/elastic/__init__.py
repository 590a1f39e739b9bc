"""Elastic training for PyTorch."""

from hvdp.elastic import ObjectState, State, run
from hvdp.torch.elastic.sampler import ElasticSampler
from hvdp.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
