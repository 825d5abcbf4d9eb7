"""The signatures and docstrings of the norms."""
