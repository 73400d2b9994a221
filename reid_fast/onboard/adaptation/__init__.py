"""Adapting a bundle to a camera from unlabelled crops, with no training."""
