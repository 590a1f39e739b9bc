"""Keeps a path that pickles from earlier releases hold: a reduced variable carried a `Tag`."""


class Tag:
    """It had no state worth keeping, and nothing looks for it under its old attribute."""
