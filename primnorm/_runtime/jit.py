"""Compiles functions, or loads them from the cache: kernels by Numba, the runtime by `lowering`.

Numba's own `cache=True` mixes up closures, misses edits to helpers and crashes on a damaged file.
So a function is known by its key from `cache_keys`.

Only `_runtime`, `_simd` and `_njit` use Numba's internals, which `lint-imports` enforces.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import logging
import os
import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FunctionType
from typing import Any

import llvmlite.binding
import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from primnorm._runtime import abi, cache, cache_keys, cpu, lowering
from primnorm._runtime.interrupts import uninterrupted

_OPTIONS = {
    "fastmath": False,  # a kernel declares its own flags
    "error_model": "numpy",
    "boundscheck": False,
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
    "no_rewrites": True,
    "_nrt": False,
}

_SETTINGS = {
    # Kernels have no interpreted form, and bring their own vectors.
    "DISABLE_JIT": 0,
    "LOOP_VECTORIZE": 0,
    "SLP_VECTORIZE": 0,
    # Numba would read the environment again, and raise if NUMBA_NUM_THREADS has changed.
    "reload_config": lambda: None,
}

compiler_lock = global_compiler_lock
if hasattr(os, "register_at_fork"):  # a child that inherited a held lock would hang
    os.register_at_fork(
        before=compiler_lock.acquire,
        after_in_parent=compiler_lock.release,
        after_in_child=compiler_lock.release,
    )


class Compiled:
    """Made under the compiler lock, on our own thread. No later use of it calls LLVM.

    llvmlite has a lock of its own, which an interrupt or a fork would leave held for good.
    """

    def __init__(self, library: Any, key: str, symbols: dict[str, str]) -> None:
        self.library = library  # owns the machine code
        self.key = key  # in the disk cache
        self.symbols = symbols  # by the functions' names
        self._addresses = {name: library.get_pointer_to_function(s) for name, s in symbols.items()}

    def address(self, name: str = "kernel") -> int:
        return int(self._addresses[name])

    def without_gil(self, function: Callable[..., Any]) -> Callable[..., int]:
        """One of the runtime's functions of words, for Python."""
        kind = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + function.__code__.co_argcount))
        return kind(self.address(function.__name__))

    def builtin(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """One that takes objects and returns a new reference, as a built-in function."""
        return abi.builtin(function.__name__, self.address(f"{function.__name__} of objects"))


_compiled: dict[Hashable, Compiled] = {}


def jit(spec: Hashable, build: Callable[[], Any], **options: Any) -> Compiled:
    """Compile or load `build()`, a Numba function of words. Its name becomes "kernel".

    The repr of `spec` must tell it from every other function of this package.
    """

    def compile_(key: str) -> Compiled:
        result = _compile(key, build(), options)
        return Compiled(result.library, key, {"kernel": result.fndesc.llvm_func_name})

    return _cached(spec, options, compile_)


def runtime_code(*of_words: Any, of_objects: Sequence[Any] = ()) -> Compiled:
    """Compile or load some of the runtime's functions, with all that they call."""

    def compile_(key: str) -> Compiled:
        library = cpu_target.target_context.codegen().create_library(key)
        library.enable_object_caching()
        module, exported = library.create_ir_module(key), {}
        for function in (*of_words, *of_objects):
            lowered = lowering.lower(module, function, key)
            if function in of_objects:
                exported[f"{function.__name__} of objects"] = lowering.as_fastcall(lowered)
            else:
                exported[function.__name__], lowered.linkage = lowered, ""
        # `add_ir_module` would first optimize each function on its own, to no avail.
        library._final_module.link_in(llvmlite.binding.parse_assembly(str(module)))
        if llvmlite.binding.llvm_version_info >= (20,):  # before that, llvmlite lacks the passes
            library._optimize_final_module = functools.partial(_optimize_lightly, library)
        library.finalize()
        return Compiled(library, key, {name: each.name for name, each in exported.items()})

    return _cached(tuple(each.__name__ for each in (*of_words, *of_objects)), {}, compile_)


def _optimize_lightly(library: Any) -> None:
    """Numba's two whole pipelines take a tenth of a second more, and make this code no faster."""
    passes = llvmlite.binding.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.run(library._final_module, library.codegen._pass_builder())


def _cached(spec: Hashable, options: Any, compile_: Callable[[str], Compiled]) -> Compiled:
    def load_or_compile() -> None:
        with compiler_lock, _numba_settings():
            if spec not in _compiled:
                key = cache_keys.key_for(spec, options)
                _compiled[spec] = load(key) or _save(compile_(key))

    if spec not in _compiled:
        uninterrupted(load_or_compile)
    return _compiled[spec]


def assembly(function: Any, **options: Any) -> str:
    """The assembly of a function, compiled afresh."""
    with compiler_lock:
        result = _compile("inspected", function, options)
        return str(result.library.get_asm_str())


@contextlib.contextmanager
def _numba_settings() -> Iterator[None]:
    """Under the compiler lock, so that nobody else's compile sees them."""
    cpu.compile_target()  # makes Numba's optimizer, which would keep our settings for good
    saved = {name: getattr(numba.config, name) for name in _SETTINGS}
    was_collecting = gc.isenabled()
    vars(numba.config).update(_SETTINGS)
    logger = logging.getLogger("numba")
    level = logger.level
    # It would follow the root logger down to DEBUG, and write megabytes for each kernel.
    logger.setLevel(level or max(logging.INFO, logger.getEffectiveLevel()))
    gc.disable()  # a compile makes so many objects that collecting would take a fifth of its time
    try:
        yield
    finally:
        vars(numba.config).update(saved)
        logger.setLevel(level)
        if was_collecting:
            gc.enable()


def _compile(key: str, function: Any, options: dict[str, Any]) -> Any:
    named = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    named.__qualname__ = f"{function.__name__}_{key}"
    signature = (numba.intp,) * function.__code__.co_argcount
    with _numba_settings():
        dispatcher = numba.njit(numba.intp(*signature), **_OPTIONS | options)(named)
    return dispatcher.overloads[signature]


def _save(compiled: Compiled) -> Compiled:
    with contextlib.suppress(Exception):  # if the private API changes, run uncached
        code = compiled.library.serialize_using_object_code()
        cache.save(compiled.key, pickle.dumps((compiled.symbols, code)))
    return compiled


def load(key: str) -> Compiled | None:
    if not cache_keys.SOURCE_HASH or (payload := cache.load(key)) is None:
        return None
    try:
        symbols, code = pickle.loads(payload)
        return Compiled(cpu_target.target_context.codegen().unserialize_library(code), key, symbols)
    except Exception:
        return None
