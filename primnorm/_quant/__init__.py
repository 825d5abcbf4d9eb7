"""Quantization, and weights packed for integer convolutions. Both are reorders underneath."""
