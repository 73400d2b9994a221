"""The networks in plain PyTorch. Each is a package with its folded form and objective, listed in `registry`."""
