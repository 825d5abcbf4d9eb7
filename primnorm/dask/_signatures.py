"""Keywords that several functions share: their types are here, their defaults in the core."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar, get_args, get_type_hints

from numpy.typing import DTypeLike

import primnorm as pn
from primnorm._fusion.arguments import PostOps
from primnorm.dask._lazy_values import LazyQuant

Function = TypeVar("Function", bound=Callable[..., Any])


class FusionKeywords(TypedDict, total=False):
    post_ops: PostOps
    src_quant: pn.Quant | LazyQuant | None
    dtype: DTypeLike | None


class LayoutKeywords(FusionKeywords, total=False):
    layout: pn.Layout | str | None
    dst_quant: pn.Quant | LazyQuant | None


def with_keywords_of(namesake: Callable[..., Any]) -> Callable[[Function], Function]:
    """For a function that ends in ``**options: Unpack[SomeKeywords]``, which type checkers read.

    `help` and `inspect.signature` then list each keyword, with its default in `namesake`.
    The function gets all of them in `options`, and an unknown one raises `TypeError`.
    """

    def decorate(function: Any) -> Any:
        (keywords,) = get_args(get_type_hints(function)["options"])
        types = {name: hint.__forward_arg__ for name, hint in keywords.__annotations__.items()}
        types |= function.__annotations__
        theirs = inspect.signature(namesake).parameters.values()
        ours = [p.replace(annotation=types[p.name]) for p in theirs if p.name in types]
        signature = inspect.Signature(ours, return_annotation=types["return"])

        @functools.wraps(function)
        def with_defaults(*args: Any, **kwargs: Any) -> Any:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            bound.apply_defaults()
            return function(**bound.arguments)

        with_defaults.__signature__ = signature  # type: ignore[attr-defined]
        return with_defaults

    return decorate
