"""The scoreboard: primnorm beside oneDNN, ONNX Runtime, PyTorch and a streaming copy."""
