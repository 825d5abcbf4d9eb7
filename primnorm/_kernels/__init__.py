"""The kernels. Each factory takes a `KernelSpec` and returns a Numba function of one frame.

A kernel covers one box on one thread. It neither checks nor allocates, and what it does follows
from which operands its spec has. It returns a tally, usually 0, that the launcher adds up.
"""
