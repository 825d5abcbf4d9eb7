"""The row norms and softmax inside users' `@njit` functions. Importing this registers them."""

from primnorm._njit import overloads  # noqa: F401
