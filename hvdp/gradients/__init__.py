"""Reduces gradients a bucket at a time, for every framework. It knows none of them."""
