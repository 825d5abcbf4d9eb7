"""From the CPU to a variant, and from a kernel's spec to machine code. Not public API."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from primnorm._kernels import (
    convert,
    normalize,
    pool_across,
    pool_along,
    pool_scatter,
    rows,
    statistics,
    sums,
    transpose,
)
from primnorm._planning.plan import Plan
from primnorm._planning.target import Target
from primnorm._runtime import cpu, jit
from primnorm._runtime.frame import KernelSpec
from primnorm._runtime.program import Encoder

__all__: list[str] = []


class _Variant(NamedTuple):
    features: frozenset[str]  # that make it the one to pick
    register: int  # bytes
    unroll: int


# The best first. A variant is a vector width and a tuning, so each runs on any CPU.
VARIANTS = {
    "avx512": _Variant(frozenset({"avx512f", "avx512bw", "avx512vl"}), 64, 4),
    "avx2": _Variant(frozenset({"avx2", "fma"}), 32, 4),
    "neon": _Variant(frozenset({"neon"}), 16, 4),
    "sse41": _Variant(frozenset({"sse4.1"}), 16, 4),
    "generic": _Variant(frozenset(), 16, 2),
}

KERNELS = {
    factory.__name__: factory
    for factory in (
        rows.normalize_rows,
        sums.sums_along,
        sums.sums_across,
        statistics.statistics,
        statistics.gradient_totals,
        normalize.normalize,
        normalize.input_gradient,
        normalize.add_residual,
        pool_across.pool_across,
        pool_along.pool_sliding,
        pool_along.pool_blocks,
        pool_along.pool_gathered,
        pool_along.pool_runs,
        pool_scatter.pool_scatter,
        convert.convert,
        convert.fill,
        transpose.transpose,
    )
}


@functools.cache
def target() -> Target:
    detected = next(name for name, each in VARIANTS.items() if each.features <= cpu.features())
    isa = os.environ.get("PRIMNORM_ISA", "").strip().lower() or detected
    if isa not in VARIANTS:
        raise ValueError(f"PRIMNORM_ISA is {isa!r}; it must be one of {', '.join(VARIANTS)}")
    return Target(isa, *VARIANTS[isa][1:], *cpu.caches(), cpu.installed_cores())


def compile_kernel(spec: KernelSpec) -> jit.Compiled:
    return jit.jit(spec, lambda: KERNELS[spec.kernel](spec), 1, **jit.KERNEL)


_redirection: Callable[[KernelSpec], int] | None = None


def redirect_kernels(entry_point: Callable[[KernelSpec], int]) -> None:
    """Before the first call: have the executor call other code for each kernel, as an emulator."""
    global _redirection
    _redirection = entry_point


def kernel(spec: KernelSpec) -> int:
    return _redirection(spec) if _redirection else compile_kernel(spec).address


def assembly(spec: KernelSpec) -> str:
    with jit.compiler_lock:
        return jit.assembly(KERNELS[spec.kernel](spec), 1)


def link(plan: Plan, encoder: Encoder, guarded: bool) -> list[int]:
    """Compile what a plan needs, and return its phases' addresses. The first checks the guards."""
    for spec in plan.companions:
        kernel(spec)
    addresses: list[int] = []
    for phase in plan.phases:
        stages = [
            encoder.stage(
                kernel(s.spec),
                s.first_frame,
                s.limits,
                s.buffers,
                s.run_row,
                s.walks,
                s.details,
                s.grain,
            )
            for s in phase.stages
        ]
        guards = plan.guards if guarded and not addresses else ()
        addresses.append(
            encoder.phase(stages, phase.blocks, phase.runs, phase.scratch, plan.shared, guards)
        )
    return addresses
