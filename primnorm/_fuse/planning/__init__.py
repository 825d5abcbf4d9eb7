"""From passes to stages of kernels, for any sizes."""
