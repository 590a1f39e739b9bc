"""The former name of `hvdp.keras.backend`."""

from hvdp.keras.backend import keras as keras
