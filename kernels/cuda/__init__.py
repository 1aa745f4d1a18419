"""Triton kernels for NVIDIA GPUs. docs/kernels.md gives their sum orders and tiles."""
