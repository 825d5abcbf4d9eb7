"""Picks the variant from the CPU's features. No other module reads them. Not public API."""

from __future__ import annotations

import enum
import functools
import os
from typing import NamedTuple

from primnorm._runtime import cpu

__all__: list[str] = []


class Capability(enum.Enum):
    """Something that kernels do differently where it is there, and the features that give it."""

    ROUNDING = "sse4.1", "neon"  # of floats to whole numbers
    HALVES = "f16c", "neon"  # conversion of float16
    FMA = "fma", "neon"  # a multiply-add with one rounding
    AVX = ("avx",)  # 32-byte streaming stores, and conversion of eight floats to integers
    AVX2 = ("avx2",)  # packs, shuffles and multiply-adds of integers in 32-byte registers
    BYTE_MASKS = ("avx512bw",)  # masked loads and stores of elements of any size
    SCALING = ("avx512f",)  # of floats by powers of two
    WIDE_LOOKUP = ("avx512vbmi",)  # a shuffle of 64 bytes by a pattern in a register
    X86_LOOKUP = "ssse3", "sse4.1", "avx2"  # of 16 bytes. The others imply the first
    ARM_LOOKUP = ("neon",)
    BFLOAT16 = ("avx512bf16",)  # rounding to it


class Variant(NamedTuple):
    features: frozenset[str]  # that make it the one to pick
    register: int  # bytes
    unroll: int  # registers that an inner loop works on at once
    capabilities: tuple[Capability, ...]  # that it uses, as far as the CPU has them


class Target(NamedTuple):
    """The machine as a plan sees it."""

    isa: str
    register: int
    unroll: int
    l1: int
    l2: int
    l3: int  # as far as it is `usable`
    l3_cores: int  # that share one last-level cache
    cores: int  # that the process may use


_OF_SSE41 = Capability.ROUNDING, Capability.X86_LOOKUP
_OF_NEON = Capability.ROUNDING, Capability.HALVES, Capability.FMA, Capability.ARM_LOOKUP
_OF_AVX2 = *_OF_NEON, Capability.X86_LOOKUP, Capability.AVX, Capability.AVX2

# The best first. Each runs on any CPU, since LLVM splits vectors that are too wide.
VARIANTS = {
    "avx512": Variant(frozenset({"avx512f", "avx512bw", "avx512vl"}), 64, 4, tuple(Capability)),
    "avx2": Variant(frozenset({"avx2", "fma"}), 32, 4, _OF_AVX2),
    "neon": Variant(frozenset({"neon"}), 16, 4, _OF_NEON),
    "sse41": Variant(frozenset({"sse4.1"}), 16, 4, _OF_SSE41),
    "generic": Variant(frozenset(), 16, 2, ()),
}

_FEATURES_THAT_MATTER = "sse4", "avx", "fma", "f16c", "neon"


@functools.cache
def target() -> Target:
    detected = next(name for name, each in VARIANTS.items() if each.features <= cpu.features())
    isa = os.environ.get("PRIMNORM_ISA", "").strip().lower() or detected
    if isa not in VARIANTS:
        raise ValueError(f"PRIMNORM_ISA is {isa!r}; it must be one of {', '.join(VARIANTS)}")
    variant = VARIANTS[isa]
    return Target(isa, variant.register, variant.unroll, *usable(cpu.caches()), cpu.usable_cores())


def usable(caches: cpu.Caches) -> cpu.Caches:
    """With an L3 that plans can count on.

    A virtual machine reports all of its host's, which others use too. And under a small one,
    streaming a few megabytes would cost the next call more than it saves.
    """
    most = max(32 << 20, caches.l3_cores * (4 << 20))
    return caches._replace(l3=min(max(caches.l3, 16 << 20), most))


def has(capability: Capability) -> bool:
    is_used = capability in VARIANTS[target().isa].capabilities
    return is_used and not cpu.features().isdisjoint(capability.value)


def has_mask_registers() -> bool:
    """Whether LLVM will use AVX-512's, which it does whatever the variant."""
    return "avx512f" in cpu.features()


def notable_features() -> list[str]:
    return sorted(name for name in cpu.features() if name.startswith(_FEATURES_THAT_MATTER))
