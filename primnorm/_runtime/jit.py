"""Compiles functions, or loads them from the cache: kernels by Numba, the runtime by `lowering`.

Numba's own `cache=True` mixes up closures, misses edits to helpers and crashes on a damaged file.
Here a function is known by a hash of everything that shapes its code. The hash names both its
cache file and its symbol, so that code from different processes never collides.

Only `_runtime`, `_simd` and `_njit` use Numba's internals, which `lint-imports` enforces.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import hashlib
import importlib.resources
import logging
import os
import pickle
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from importlib.resources.abc import Traversable
from types import FunctionType
from typing import Any, TypeVar

import llvmlite.binding
import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from primnorm._runtime import abi, cache, cpu, float_modes, lowering
from primnorm._runtime.interrupts import uninterrupted
from primnorm._version import VERSION

F = TypeVar("F", bound=Callable[..., Any])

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


_LEAST_NORMAL, _HALF_A_STEP = sys.float_info.min, sys.float_info.epsilon / 4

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
        # LLVM folds constants in this thread's modes, and the cache would keep the outcome.
        modes = contextlib.nullcontext() if spec == ("switch_modes",) else DefaultArithmetic()
        with compiler_lock, modes, _numba_settings():
            if spec not in _compiled:
                key = _digest(_environment(), spec, options)
                _compiled[spec] = load(key) or _save(compile_(key))

    if spec not in _compiled:
        uninterrupted(load_or_compile)
    return _compiled[spec]


def has_default_modes() -> bool:
    """Whether this thread rounds floats to the nearest, and keeps subnormals."""
    return 1 + _HALF_A_STEP == 1 - _HALF_A_STEP and _LEAST_NORMAL / 2 > 0


class DefaultArithmetic:
    """A context for our own work on floats in Python and NumPy.

    Within it, neither the host's floating-point modes nor its `np.errstate` have a say.
    """

    def __enter__(self) -> None:
        self._errors, self._hosts_modes = np.errstate(all="ignore"), None
        if not has_default_modes():
            self._hosts_modes = self._switch(False, 0)
        self._errors.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._errors.__exit__(*exception)
        if self._hosts_modes is not None:
            self._switch(True, self._hosts_modes)

    @staticmethod
    def _switch(restores: bool, hosts_modes: int) -> Any:
        switch = float_modes.switch_modes
        return runtime_code(switch).without_gil(switch)(restores, hosts_modes)


def with_own_symbol(function: F, *traits: Any) -> F:
    """For a function that Numba compiles into users' code, and so into their caches.

    Numba makes its symbol from its name, which closures and releases would otherwise share.
    `traits` are whatever else shapes its code.
    """
    function.__qualname__ = f"{function.__name__}_{_digest(_SOURCE_HASH, *traits)}"
    return function


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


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
    if not _SOURCE_HASH or (payload := cache.load(key)) is None:
        return None
    try:
        symbols, code = pickle.loads(payload)
        return Compiled(cpu_target.target_context.codegen().unserialize_library(code), key, symbols)
    except Exception:
        return None


def _sources(folder: Traversable) -> Iterator[bytes]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")):
            yield hashlib.sha256(entry.name.encode() + entry.read_bytes()).digest()
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _sources(entry)


def _source_hash() -> str | None:
    """Of the whole package, in a folder or a zip. Without files, no cache can be trusted."""
    try:
        sources = b"".join(_sources(importlib.resources.files("primnorm")))
    except OSError:
        return None
    return hashlib.sha256(VERSION.encode() + sources).hexdigest() if sources else None


# Read at import: an upgrade under a running process must not file old code under the new hash.
_SOURCE_HASH = _source_hash()


@functools.cache
def _environment() -> tuple[Any, ...]:
    settings = [getattr(numba.config, name) for name in ("OPT", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")]
    versions = sys.version, numba.__version__, llvmlite.__version__
    return _SOURCE_HASH, versions, cpu.compile_target(), settings, abi.offsets()
