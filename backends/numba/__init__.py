"""Fused CPU kernels, generated as Numba functions."""
