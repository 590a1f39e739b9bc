"""Compression of gradients, for every adapter."""

from hvdp.compression.catalogue import Compression
from hvdp.compression.codec import Codec, Gradient
from hvdp.compression.group import Group
from hvdp.compression.pairs import Compressor, FP16Compressor, NoneCompressor

__all__ = [
    "Codec",
    "Compression",
    "Compressor",
    "FP16Compressor",
    "Gradient",
    "Group",
    "NoneCompressor",
]
