"""The other side of each workload: PyTorch, ONNX Runtime and OpenVINO."""
