"""Reorders: a change of layout, dtype and quantization in one pass."""
