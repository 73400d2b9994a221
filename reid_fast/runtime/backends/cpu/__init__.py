"""The `cpu` back end: ONNX Runtime, or OpenVINO where that is installed and faster. It needs no torch."""
