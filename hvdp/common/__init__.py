"""Horovod's import paths for what its adapters share."""
