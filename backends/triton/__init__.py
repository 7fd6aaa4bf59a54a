"""Fused kernels for CUDA, in Triton."""
