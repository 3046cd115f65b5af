"""Checkpoint weights to ONNX graphs, published only through the fidelity gate."""
