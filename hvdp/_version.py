__version__ = "0.1.0"

# The Horovod release whose interface hvdp offers; libraries compare against it.
HOROVOD_VERSION = "0.28.1"
