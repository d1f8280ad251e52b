"""Attention in PyTorch's own operators, on any device, in memory linear in the length."""
