"""The kernels that read and write blocks."""
