"""The former name of `hvdp.keras.backends.torch`."""

from hvdp.keras.backends.torch import reduce_gradients as reduce_gradients
