"""The `tensorrt` back end, for TensorRT 10.3 to 11. It needs no torch."""
