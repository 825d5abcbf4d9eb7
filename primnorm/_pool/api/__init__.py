"""The signatures and docstrings of the pools."""
