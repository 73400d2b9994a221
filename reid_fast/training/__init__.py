"""Recipes, batches, losses and the training loop."""
