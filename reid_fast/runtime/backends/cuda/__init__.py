"""The `cuda` back end: the folded PyTorch network with the Triton kernels, replayed as CUDA graphs."""
