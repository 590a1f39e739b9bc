"""Horovod's import path for host discovery."""
