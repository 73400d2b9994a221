"""Pictures of what a model attends to and how well it separates people."""
