"""The networks, in plain PyTorch, and their folded forms for inference."""
