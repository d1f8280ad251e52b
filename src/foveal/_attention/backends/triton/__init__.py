"""Attention in plain Triton. Only `support` may be imported where there is no Triton."""
