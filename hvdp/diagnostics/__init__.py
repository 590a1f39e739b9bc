"""Tools that say how a job is doing, and why."""
