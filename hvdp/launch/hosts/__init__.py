"""Which hosts a job may use, and which rank goes where."""
