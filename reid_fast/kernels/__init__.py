"""Triton kernels as torch custom ops, each beside its plain PyTorch reference."""
