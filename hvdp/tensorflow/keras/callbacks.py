"""`hvdp.keras.callbacks`, under the name that scripts for `tf.keras` import."""

from hvdp.keras.callbacks import *  # noqa: F403
from hvdp.keras.callbacks import __all__ as __all__
