"""`prepare` and `explain`, which check and plan a call without making it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from primnorm._core.calls import described, execute, load_entry, public_functions, recipe_cache
from primnorm._core.coerce import brief
from primnorm._core.explanation import Explanation
from primnorm._core.operation import Operation
from primnorm._core.plan import Arrays
from primnorm._core.recipe import kernel_address, link
from primnorm._runtime.threads import MAX_THREADS, launcher


class _Described(NamedTuple):
    function: Callable[..., Any]
    operation: Operation
    arrays: Arrays


def _described(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Described:
    if isinstance(function, functools.partial):
        return _described(function.func, function.args + args, function.keywords | kwargs)
    if not inspect.isfunction(function) or function not in public_functions:
        raise TypeError(
            f"function must be one of primnorm's norms, pools or reorders; got {brief(function)}"
        )
    operation, arrays = described(function, *args, **kwargs)
    return _Described(function, operation, arrays)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The plan of a call, which is checked but neither compiled nor run.

    Parameters
    ----------
    function : callable
        One of the norms, pools or reorders.
    *args, **kwargs
        Its arguments.

    Returns
    -------
    object
        Prints as the kernels, variant, loops, threads and copies of the call.

    Examples
    --------
    >>> "NormalizeRows" in str(pn.explain(pn.layer_norm, np.ones((4, 64), np.float32)))
    True
    """
    function, operation, arrays = _described(function, args, kwargs)
    return Explanation(function.__name__, operation.plan(operation.usable(arrays)))


class Prepared:
    """What `prepare` returns. It prints as the plan of the call that it was made from."""

    def __init__(self, call: _Described, explanation: Explanation) -> None:
        self._function, self._operation = call.function, call.operation
        self._shown = repr(explanation), explanation._repr_html_()
        parameters, names = list(inspect.signature(call.function).parameters), call.operation.names
        self._leading = parameters[: _common_length(parameters, names)]
        self._out_slot = names.index("out") if "out" in parameters else None
        # The arrays as given, so that a tensor or list is read anew in each call.
        self._arrays = tuple(
            None if name in call.operation.written else array
            for name, array in zip(call.operation.names_of(call.arrays), call.arrays, strict=True)
        )
        self._others = [self._arrays[count:] for count in range(len(self._leading) + 1)]

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        if len(arrays) >= len(self._others):
            raise TypeError(
                f"this prepared {self._function.__name__} takes at most {len(self._leading)}"
                f" arrays, for {', '.join(self._leading)}; got {len(arrays)}"
            )
        arrays += self._others[len(arrays)]
        if out is not None:
            if (slot := self._out_slot) is None:
                raise TypeError(f"{self._function.__name__} takes no out")
            arrays = (*arrays[:slot], out, *arrays[slot + 1 :])
        return execute(self._operation, arrays)

    def __repr__(self) -> str:
        return self._shown[0]

    def _repr_html_(self) -> str:
        return self._shown[1]


def _common_length(first: list[str], second: tuple[str, ...]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b or a == "out"), min(len(first), len(second)))


def compile_for_any_size(operation: Operation, arrays: Arrays) -> None:
    for plan in operation.plans_for_any_size(arrays):
        for stage in (*plan.companions, *(s for phase in plan.phases for s in phase.stages)):
            kernel_address(stage.spec)


def prepare(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Prepared:
    """Check a call, and compile all that it can need at any size of its input.

    Afterwards neither the result nor `function` itself compiles, for these dtypes, this memory
    order, these options, and the sizes that a model fixes: window, channels and normalized length.

    Parameters
    ----------
    function : callable
        One of the norms, pools or reorders.
    *args, **kwargs
        Its arguments, with an input that is not empty. Nothing is written: an `out` only shows
        what kind to expect.

    Returns
    -------
    callable
        ``op(*arrays, out=None)`` makes the same call with its leading arrays replaced. It holds
        the others by reference, is safe from many threads, and prints as its plan.

    Examples
    --------
    >>> op = pn.prepare(pn.layer_norm, np.ones((1, 2), np.float32), bias=[0.0, 5.0], eps=0)
    >>> op(np.float32([[1, 3], [10, 30]]))
    array([[-1.,  6.],
           [-1.,  6.]], dtype=float32)
    """
    call = _described(function, args, kwargs)
    operation, arrays = call.operation, call.operation.usable(call.arrays)
    if not (plan := operation.plan(arrays)).phases:
        raise ValueError("prepare needs an input that is not empty, to show what it will be like")
    compile_for_any_size(operation, arrays)
    load_entry()
    recipe_cache.add(operation, link(plan))
    launcher.grow(launcher.shares(MAX_THREADS))
    return Prepared(call, Explanation(call.function.__name__, plan))
