"""The fused softmax in Triton."""
