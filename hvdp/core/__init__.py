"""The engine that all adapters share. It loads no framework."""
