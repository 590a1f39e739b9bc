"""Follows the gradients of an optimizer through autograd and the script, and has them reduced."""
