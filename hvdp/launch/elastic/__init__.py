"""The launcher of a job whose workers come and go."""
