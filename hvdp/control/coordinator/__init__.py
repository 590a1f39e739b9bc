"""The coordinator, to which every rank of a job is connected."""
