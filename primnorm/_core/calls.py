"""The path of every call. If a recipe fits its arrays, that is one native step."""

from __future__ import annotations

import os
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

from primnorm._core import tuning
from primnorm._core.coerce import Array, mark_written
from primnorm._core.operation import Call, Operation
from primnorm._core.plan import Arrays, Output
from primnorm._core.recipe import Recipe, link
from primnorm._core.sizes import value_of
from primnorm._runtime import entry, jit, program, recycling
from primnorm._runtime.native import OBJECT
from primnorm._runtime.threads import launcher

F = TypeVar("F", bound=Callable[..., Any])


def _enter_before_any_recipe(*_: Any) -> Any:
    return False


_enter = _enter_before_any_recipe  # then `entry.enter`, compiled


def load_entry() -> None:
    global _enter
    _enter = jit.jit("enter", lambda: entry.enter, 3, OBJECT, no_rewrites=True).call


public_functions: set[Callable[..., Any]] = set()


def public(function: F) -> F:
    """Marks a norm, pool or reorder. It has to end in `return execute(operation, arrays)`."""
    if function.__module__.startswith("primnorm._"):
        function.__module__ = "primnorm"
    public_functions.add(function)
    return function


def described(function: Any, /, *args: Any, **kwargs: Any) -> Call:
    """The operation and arrays of a call of a public function, which is not executed.

    That is the function's own code, with another `execute`. A wrapper that kept the two apart would
    double the time of a tiny call.
    """
    names = {**function.__globals__, "execute": lambda operation, arrays: (operation, arrays)}
    describe = types.FunctionType(function.__code__, names, argdefs=function.__defaults__)
    describe.__kwdefaults__ = function.__kwdefaults__
    return describe(*args, **kwargs)  # type: ignore[no-any-return]


def execute(operation: Operation, arrays: Arrays) -> Any:
    try:
        outputs = _enter(operation.recipes, arrays, True)
    except MemoryError:  # nothing has been written
        recycling.forget_all()
        outputs = False
    if type(outputs) is ndarray:
        return outputs
    if type(outputs) is not tuple:
        outputs = execute_with_help(operation, arrays)
    return outputs[0] if operation.has_one_result else operation.finish(outputs, arrays)


def execute_with_help(operation: Operation, given: Arrays) -> tuple[Any, ...]:
    """Convert the arguments, and give native code whatever else it asks for."""
    arrays = operation.usable(given)
    try:
        outputs = _outputs(operation, arrays)
    except MemoryError:
        recycling.forget_all()
        outputs = _outputs(operation, arrays)
    for name, array, original in zip(operation.names, arrays, given, strict=False):
        if name in operation.written and array is not original:
            mark_written(original)
            outputs = tuple(original if output is array else output for output in outputs)
    return outputs


def _outputs(operation: Operation, arrays: Arrays) -> tuple[Any, ...]:
    recipes, checks_overlap, is_new = operation.recipes, True, False
    while True:
        outcome = _enter(recipes, arrays, checks_overlap)
        if type(outcome) in (tuple, ndarray):
            return outcome if type(outcome) is tuple else (outcome,)
        if outcome is None:
            operation = operation.careful()
            recipes, is_new = operation.recipes, False
        elif isinstance(outcome, Recipe):
            arrays = _separated(outcome, operation, arrays)
            recipes, checks_overlap, is_new = operation.recipes, False, False
        elif outcome is not False:
            launcher.grow(outcome)
        elif is_new:
            raise ValueError("the arrays are absurdly large: their sizes overflow 64 bits")
        elif (plan := operation.plan(arrays)).phases:
            load_entry()
            recipes, is_new = (link(plan),), True
            recipe_cache.add(operation, recipes[0])
        else:  # an empty call compiles nothing
            return tuple(_without_kernels(output, arrays) for output in plan.outputs)


def _without_kernels(output: Output, arrays: Arrays) -> Any:
    if output.kind == program.NEW_ARRAY:
        return np.zeros([value_of(size) for size in output.shape], output.source)
    if output.kind == program.COMPUTED:
        return output.source(arrays)
    if output.kind == program.GIVEN:
        return None if output.value < 0 else arrays[output.value]
    return value_of(output.value)


def _separated(recipe: Recipe, operation: Operation, arrays: Arrays) -> Arrays:
    """The arrays, with a copy for each input that a write would spoil."""
    separate, names = list(arrays), operation.names_of(arrays)
    for overlap in recipe.overlaps:
        written, other = arrays[overlap.written], separate[overlap.other]
        coincide = written.__array_interface__["data"][0] == other.__array_interface__["data"][0]
        if not (coincide and overlap.may_coincide) and _share_memory(written, other):
            if names[overlap.other] in operation.written:
                raise ValueError("sum_out overlaps out; they must be separate")
            separate[overlap.other] = other.copy(order="K")
    return tuple(separate)


def _share_memory(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=100_000)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


class RecipeCache:
    """Bounds the bytes of all operations' recipes, by dropping those used least recently."""

    def __init__(self) -> None:
        self._operations: weakref.WeakKeyDictionary[Operation, None] = weakref.WeakKeyDictionary()
        self._added_bytes = 0  # at least those of the recipes that there are
        self._renew_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def _live_operations(self) -> list[Operation]:
        """From a snapshot: a finalizer or a signal handler may add one at any moment."""
        return [each for reference in self._operations.keyrefs() if (each := reference())]

    def recipes(self) -> list[Recipe]:
        return [recipe for operation in self._live_operations() for recipe in operation.recipes]

    def add(self, operation: Operation, recipe: Recipe) -> None:
        with self._lock:
            if self._added_bytes + recipe.total_bytes > tuning.RECIPE_CACHE_BYTES:
                self.shrink_to(tuning.RECIPE_CACHE_BYTES * 3 // 4)
            operation.recipes = recipe, *operation.recipes
            self._operations[operation] = None
            self._added_bytes += recipe.total_bytes

    def shrink_to(self, size: int) -> None:
        with self._lock:
            kept, self._added_bytes = set(), 0
            for recipe in sorted(self.recipes(), key=lambda recipe: -recipe.last_used):
                if self._added_bytes + recipe.total_bytes > size:
                    break
                kept.add(id(recipe))
                self._added_bytes += recipe.total_bytes
            for operation in self._live_operations():
                operation.recipes = tuple(each for each in operation.recipes if id(each) in kept)


recipe_cache = RecipeCache()
