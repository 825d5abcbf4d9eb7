"""Runs a function on lazy arrays, and computes them whenever NumPy has to see their values."""
