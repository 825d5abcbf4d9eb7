"""What callers pass and get back: arrays, layouts, quantization, post-ops, statistics."""
