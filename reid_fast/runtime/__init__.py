"""Running a bundle, or somebody else's ONNX network, on a back end. Only the `cuda` back end imports torch."""
