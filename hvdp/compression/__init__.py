"""Compression of gradients, for every adapter."""

from hvdp.compression.catalogue import Compression
from hvdp.compression.pairs import Compressor, FP16Compressor, NoneCompressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]
