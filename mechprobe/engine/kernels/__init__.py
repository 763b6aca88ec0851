"""Tensor arithmetic: matmuls, attention and numerical precision."""
