"""`hvdp.keras.elastic`, under the name that scripts for `tf.keras` import."""

from hvdp.keras.elastic import *  # noqa: F403
from hvdp.keras.elastic import __all__ as __all__
