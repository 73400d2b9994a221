"""What every other package builds on: errors, types, progress and safe files. Nothing here imports torch."""
