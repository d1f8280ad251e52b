"""The sparse operators in Triton."""
