"""A folder that goes on the PYTHONPATH of the ranks that horovodrun starts; see `sitecustomize`."""
