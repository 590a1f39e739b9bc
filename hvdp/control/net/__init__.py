"""Signed, typed messages over sockets, for all of hvdp's processes."""
