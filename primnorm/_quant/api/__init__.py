"""The public functions of quantization: with given scales, and with computed ones."""
