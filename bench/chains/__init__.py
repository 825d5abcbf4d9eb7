"""Chains: what programs do between two matmuls, or to a picture, as their authors write it."""
