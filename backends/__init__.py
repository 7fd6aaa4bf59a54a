"""Emit Python for loops: PyTorch scatter code, dense blocks, or fused kernels."""
