"""The Triton kernels. None uses atomics, so every result is the same from run to run."""
