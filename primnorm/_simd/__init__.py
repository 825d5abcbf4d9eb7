"""The vector language that kernels are written in: the only layer that writes vector IR."""
