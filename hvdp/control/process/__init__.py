"""What can be learnt about a process: its limits, where it is, and why it ended."""
