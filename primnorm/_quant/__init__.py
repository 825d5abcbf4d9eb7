"""Quantization with given or computed scales, and the packing of its results."""
