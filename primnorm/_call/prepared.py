"""`prepare` and `explain`, which check and plan a call without making it."""

from __future__ import annotations

import copy
import functools
import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from primnorm._args.coerce import brief
from primnorm._call.execution import execute
from primnorm._call.explanation import Explanation
from primnorm._call.linking import kernel_address, link
from primnorm._call.migration import from_version_3
from primnorm._call.operation import Call, Operation
from primnorm._call.program_cache import program_cache
from primnorm._call.public import described, public_functions
from primnorm._plan.builder import Arrays
from primnorm._runtime.threads import MAX_THREADS, launcher

Arguments = dict[str, Any]


class Composite:
    """A callable that makes several calls, which only running it can tell."""

    def rehearse(self, args: Any, kwargs: Any) -> tuple[Explanation, list[Call]]:
        """Run it on copies of its arguments."""
        raise NotImplementedError


def _rehearsed(function: Any, args: Any, kwargs: Any) -> tuple[Explanation, list[Call]] | None:
    if isinstance(function, functools.partial):
        return _rehearsed(function.func, function.args + args, function.keywords | kwargs)
    if inspect.ismethod(function):
        return _rehearsed(function.__func__, (function.__self__, *args), kwargs)
    if isinstance(call := inspect.getattr_static(type(function), "__call__", None), Composite):
        return call.rehearse((function, *args), kwargs)
    return function.rehearse(args, kwargs) if isinstance(function, Composite) else None


def _bound(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Arguments]:
    """The public function itself, and all its arguments by name."""
    if isinstance(function, functools.partial):
        return _bound(function.func, function.args + args, function.keywords | kwargs)
    if not inspect.isfunction(function) or function not in public_functions:
        raise TypeError(
            "function must be one of primnorm's norms, pools or reorders, or be fused;"
            f" got {brief(function)}"
        )
    return function, inspect.signature(function).bind(*args, **kwargs).arguments


def _planned(function: Any, arguments: Arguments) -> tuple[Operation, Arrays, Explanation]:
    """The arrays are usable."""
    operation, given = described(function, **arguments)
    arrays = operation.usable(given)
    converted = [
        f"{name}, converted to {array.dtype}"
        for name, value, array in zip(operation.names_of(given), given, arrays, strict=True)
        if array is not None and array is not value and array.ndim and array.flags.owndata
    ]
    return operation, arrays, Explanation(function.__name__, operation.plan(arrays), converted)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The plan of a call, which is checked but neither compiled nor run.

    Parameters
    ----------
    function : callable
        One of the norms, pools or reorders; or a fused function, which is run on copies of its
        arrays.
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
    if rehearsal := _rehearsed(function, args, kwargs):
        return rehearsal[0]
    return _planned(*_bound(function, args, kwargs))[2]


class PreparedCall:
    """What `prepare` returns. It prints as the plan of the call that it was made from."""

    def __init__(self, function: Any, arguments: Arguments, explanation: Explanation) -> None:
        self._function, self._explanation = function, copy.copy(explanation)
        self._arguments = {name: value for name, value in arguments.items() if name != "out"}
        # The arrays as given, so that a tensor or list is read anew in each call.
        self._operation, held = described(function, **self._arguments)
        parameters, names = list(inspect.signature(function).parameters), self._operation.names
        self._leading = parameters[: _common_length(parameters, names)]
        self._others = [held[count:] for count in range(len(self._leading) + 1)]
        self._out_slot = names.index("out") if "out" in parameters else None
        has_sum_out = self._arguments.get("sum_out") is not None
        self._is_direct = not has_sum_out and not _reads_an_array(self._arguments, held)

    def __call__(self, *arrays: Any, out: Any = None, sum_out: Any = None, **others: Any) -> Any:
        if others:
            name, keyword = self._function.__name__, next(iter(others))
            raise TypeError(
                f"this prepared {name} keeps the options that it was made with, and takes no"
                f" {keyword}=. Call primnorm.{name}(..., {keyword}=...) itself, which finds its"
                " kernels ready if a call of that kind has been prepared"
            )
        if len(arrays) >= len(self._others):
            raise TypeError(
                f"this prepared {self._function.__name__} takes at most {len(self._leading)}"
                f" arrays, for {', '.join(self._leading)}; got {len(arrays)}"
            )
        if sum_out is not None or not self._is_direct:
            return self._call_by_names(dict(zip(self._leading, arrays, strict=False)), out, sum_out)
        arrays += self._others[len(arrays)]
        if out is not None:
            if (slot := self._out_slot) is None:
                raise TypeError(f"{self._function.__name__} takes no out")
            arrays = (*arrays[:slot], out, *arrays[slot + 1 :])
        return execute(self._operation, arrays)

    def _call_by_names(self, leading: Arguments, out: Any, sum_out: Any) -> Any:
        held = self._arguments
        arguments = held | leading
        if sum_out is None and (buffer := held.get("sum_out")) is not None:
            # One that is an input stands for the array in that place.
            place = next((name for name in ("x", "residual") if held[name] is buffer), "sum_out")
            if np.shape(arguments[place]) == np.shape(arguments["x"]):
                sum_out = arguments[place]
        arguments.pop("sum_out", None)
        written = {"out": out, "sum_out": sum_out}
        return self._function(**arguments, **{k: v for k, v in written.items() if v is not None})

    def __reduce__(self) -> tuple[Any, ...]:
        """As its description: its programs hold addresses."""
        return PreparedCall, (self._function, self._arguments, self._explanation)

    def __repr__(self) -> str:
        return repr(self._explanation)

    def _repr_html_(self) -> str:
        return self._explanation._repr_html_()


class PreparedComposite:
    """What `prepare` returns for a fused function."""

    def __init__(self, function: Any, args: Any, kwargs: Any, explanation: Explanation) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._explanation = explanation

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, *self._args[len(args) :], **self._kwargs | kwargs)

    def __repr__(self) -> str:
        return repr(self._explanation)

    def _repr_html_(self) -> str:
        return self._explanation._repr_html_()


def Prepared(function: Any, arguments: Arguments, explanation: Explanation) -> PreparedCall:
    """What pickles of format version 3 call by this name."""
    return PreparedCall(function, from_version_3(function.__name__, arguments), explanation)


def _reads_an_array(arguments: Arguments, passed_on: Arrays) -> bool:
    """Whether the values of an array went into the operation, or into a copy."""

    def is_data(name: str, value: Any) -> bool:
        is_array = hasattr(value, "__array__") and not isinstance(value, np.generic)
        return is_array or (isinstance(value, list) and name in ("scale", "zero_point"))

    given = Counter(id(value) for name, value in arguments.items() if is_data(name, value))
    return bool(given - Counter(map(id, passed_on)))


def _common_length(first: list[str], second: tuple[str, ...]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b or a == "out"), min(len(first), len(second)))


def compile_for_any_size(operation: Operation, arrays: Arrays) -> None:
    for plan in operation.plans_for_any_size(arrays):
        for stage in (*plan.companions, *(s for phase in plan.phases for s in phase.stages)):
            kernel_address(stage.spec)


def prepare(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """Check a call, and compile all that it can need at any size of its input.

    Afterwards neither the result nor `function` itself compiles, for these dtypes, this memory
    order, these options, and the sizes that a model fixes: window, channels and normalized length.

    Parameters
    ----------
    function : callable
        One of the norms, pools or reorders; or a fused function, which is run on copies of its
        arrays.
    *args, **kwargs
        Its arguments, with an input that is not empty. Nothing is written: an `out` only shows
        what kind to expect.

    Returns
    -------
    callable
        ``op(*arrays, out=None, sum_out=None)`` makes the same call with its leading arrays
        replaced. It holds the others by reference, is safe from many threads, can be pickled, and
        prints as its plan.

    Examples
    --------
    >>> op = pn.prepare(pn.layer_norm, np.ones((1, 2), np.float32), bias=[0.0, 5.0], eps=0)
    >>> op(np.float32([[1, 3], [10, 30]]))
    array([[-1.,  6.],
           [-1.,  6.]], dtype=float32)
    """
    if rehearsal := _rehearsed(function, args, kwargs):
        for call in rehearsal[1]:
            compile_for_any_size(*call)
        launcher.grow(launcher.shares(MAX_THREADS))
        return PreparedComposite(function, args, kwargs, rehearsal[0])
    function, arguments = _bound(function, args, kwargs)
    operation, arrays, explanation = _planned(function, arguments)
    if not (plan := explanation._plan).phases:
        raise ValueError("prepare needs an input that is not empty, to show what it will be like")
    compile_for_any_size(operation, arrays)
    if plan.retry_flag and operation.retries_ordinary_data:
        compile_for_any_size(operation.careful(), arrays)
    program_cache.add(operation, link(plan))
    launcher.grow(launcher.shares(MAX_THREADS))
    return PreparedCall(function, arguments, explanation)
