"""The kernels that work out a filter's weights, and those that apply them."""
