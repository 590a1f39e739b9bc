"""Commands for contributors. It is a package so that they can run each other, and be tested."""
