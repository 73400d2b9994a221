"""Triton kernels, a file for each operation. Each has a plain reference, which it has to agree with."""
