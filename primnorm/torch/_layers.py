"""The classes that pickles of format version 1 name. Each loads as PyTorch's layer, converted."""

from __future__ import annotations

from torch import nn

from primnorm.torch._conversion import new_converted
from primnorm.torch._runners import RUNNERS


def __getattr__(name: str) -> type:
    if not isinstance(kind := getattr(nn, name, None), type) or kind not in RUNNERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return type(name, (), {"__new__": lambda _: new_converted(kind)})  # type: ignore[arg-type]
