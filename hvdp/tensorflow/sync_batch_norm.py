"""The layer of `hvdp.keras`, under the name that scripts for TensorFlow import."""

from hvdp.keras.sync_batch_norm import SyncBatchNormalization

__all__ = ["SyncBatchNormalization"]
