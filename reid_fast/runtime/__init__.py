"""Opening bundles and embedding with them. Only the `cuda` back end imports torch."""
