"""Merging in Triton."""
