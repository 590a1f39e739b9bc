"""Keeps a path that pickles from earlier releases hold: that of the results of `hvd.shard`."""

import importlib


def __getattr__(name: str) -> object:
    return getattr(importlib.import_module("hvdp.adapter.evaluation"), name)
