"""What all adapters share, and their only way to the core. It knows no framework."""
