"""The quick paths lean on PyTorch's private API. If a release changes that, users are told."""

from __future__ import annotations

import warnings

import torch

# What a changed signature or a missing name raises. A call that does not suit raises `ValueError`.
UNEXPECTED = TypeError, AttributeError

_reported: set[str] = set()


def warn_of_failure(consequence: str, error: Exception) -> None:
    """Once for each consequence."""
    if consequence not in _reported:
        _reported.add(consequence)
        warnings.warn(
            f"primnorm.torch {consequence}, since its quick way failed with PyTorch"
            f" {torch.__version__}: {error!r}",
            RuntimeWarning,
            stacklevel=3,
        )
