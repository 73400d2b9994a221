"""Data sets, image files and the one preprocessing. Nothing here imports torch."""
