"""The compressors, under the module name that Horovod scripts import."""

from hvdp.compression import Compression, Compressor, FP16Compressor, NoneCompressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]
