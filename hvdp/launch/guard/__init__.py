"""A folder that goes on the PYTHONPATH of ranks started without MPI; see `sitecustomize`."""
