"""A detector as one ONNX or TorchScript file."""
