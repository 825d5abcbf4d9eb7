"""The kernels of softmax."""
