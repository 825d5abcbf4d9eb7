"""Each kernel's machine code works on whole vector registers. None of this code is run."""

import platform
import re
from unittest import mock

import numpy as np
import pytest
from llvmlite import binding

import primnorm as pn
from primnorm import dispatch
from primnorm._call import linking
from primnorm._call.linking import assembly
from primnorm._runtime import cpu, jit
from tests.safety.calls import EVERY_KERNEL, KERNELS, make
from tests.safety.isolation import isolated

pytestmark = pytest.mark.slow

# Packed arithmetic, unless a kernel only shuffles or stores. NEON takes a maximum by comparing.
X86 = {
    "arithmetic": r"v?(add|sub|mul|div|max|fn?m(add|sub)\d+)p[sd]",
    "PoolRuns": r"v?pmaxsw",  # of float16, as integers
    "PoolScan": r"v?paddw",  # bytes are summed as integers
    "PoolBlocks": r"v?paddw",
    "CheckArgmax": r"v?pmaxub",
    "CheckFinite": r"v?(p?cmp|pmax|p?and|pternlog)\w*",
    "FindSignedScales": r"v?p(min|cmpgt)\w+",
    "PoolRadix": r"v?(pmax\w+|maxps|padd\w|addps)",
    "Transpose": r"v?(p?unpck|shufp|perm)\w+",
    "Repack": r"v?(pshufb|permb|punpck\w+)",
    "UnpackBits": r"v?(p?and|psrl|pternlog)\w*",
    "PackBits": r"v?(p?or|p?and|psll|pternlog)\w*",
    "StoreExtrema": r"v?p(min|max|cmpgt)\w+",
    "SortWindows": r"v?p(minu|maxu|cmpgt)\w",
    "SearchWindows": r"v?p(min|max)u\w",
    "FillPadding": r"v?mov(up[sd]|dqu\d*)",
    "Zero": r"v?mov(up[sd]|dqu\d*)",
    "PoolCopy": r"v?mov(up[sd]|dqu\d*)",
    "CopySums": r"v?mov(up[sd]|dqu\d*)",
}
ARM = {
    "arithmetic": r"f(add|sub|mul|div|max|maxnm|ml[as]|cmg[te])",
    "PoolRuns": r"smax",
    "PoolScan": r"uaddw",
    "PoolBlocks": r"(uaddlp?|usra)",
    "CheckArgmax": r"umax",
    "CheckFinite": r"(f?cm\w+|fac\w+|[su]max)",
    "FindSignedScales": r"(smin|cmgt)",
    "PoolRadix": r"([su]max|f?add|fcmg[te])",
    "Transpose": r"(zip|uzp|trn)[12]",
    "Repack": r"tbl",
    "UnpackBits": r"(and|ushr)",
    "PackBits": r"(orr|shl|sli|and)",
    "StoreExtrema": r"(smin|smax)",
    "SortWindows": r"umin",
    "SearchWindows": r"umin",
    "FillPadding": r"(ld[rp1]|st[rp1])",
    "Zero": r"(dup|movi)",
    "PoolCopy": r"(ld[rp1]|st[rp1])",
    "CopySums": r"(ld[rp1]|st[rp1])",
}
# Their vectors are as long as one pixel's channels, a row of a table of bytes, narrowed sums,
# or the table of a shuffle.
NARROW = {"Repack", "BlockGradients", "StoreExtrema", "CopySums"}
ANY_VECTOR = r"(%[xyz]mm|v\d+\.|\bq\d+)"
SCALAR_ARITHMETIC = (
    r"^\s*(v?(add|sub|mul|div|max|fn?m(add|sub)\d+)s[sd]\s|f(add|sub|mul|div)\s+[sd]\d)"
)
AVX2 = "+avx,+avx2,+fma,+f16c,+sse4.1"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512vl,+avx512dq,-prefer-256-bit"


def calls_of_every_kernel():
    """The quantizer goes first, as the `Convert` with arithmetic in it."""
    return [make(recipe, 5, n) for n in (257, 9) for recipe in ("quantize", *EVERY_KERNEL)]


def one_spec_of_each_kernel(calls):
    return {spec.name: spec for call in reversed(calls) for spec in call.specs()}


def own_assembly():
    specs = one_spec_of_each_kernel(calls_of_every_kernel())
    listings = {name: assembly(spec) for name, spec in specs.items()}
    return dispatch.target().isa, listings


def aarch64_assembly():
    calls = calls_of_every_kernel()  # some of which run a kernel
    dispatch.target.cache_clear()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple, listings = "aarch64-unknown-linux-gnu", {}
    machine = binding.Target.from_triple(triple).create_target_machine(features="+neon", opt=3)
    with (
        mock.patch.object(cpu, "features", lambda: frozenset({"neon"})),
        # This machine's compiler cannot finish ARM's own instructions.
        mock.patch("numba.core.codegen.JITCodeLibrary._finalize_specific"),
        mock.patch("numba.core.cpu.CPUContext.get_executable", return_value=len),
    ):
        for name, spec in one_spec_of_each_kernel(calls).items():
            compiled = jit._compile("retargeted", spec.kernel.build(spec), {})
            source = compiled.library.get_llvm_str()
            assert "llvm.x86" not in source
            module = binding.parse_assembly(source)
            module.triple, module.data_layout = triple, str(machine.target_data)
            listings[name] = machine.emit_assembly(module)
        return dispatch.target().isa, listings


def inner_loops(listing):
    """The text from each label to a later jump back to it, unless another such lies within.

    Loops without any vector, which copy the lanes of strided operands, do not count.
    """
    labels = {found[1]: found.start() for found in re.finditer(r"^(\.LBB\w+):", listing, re.M)}
    jumps = re.finditer(r"^\s.*\s(\.LBB\w+)$", listing, re.M)
    loops = [(labels[jump[1]], jump.end()) for jump in jumps if labels[jump[1]] < jump.start()]
    loops = [(start, end) for start, end in loops if re.search(ANY_VECTOR, listing[start:end])]
    return [
        listing[start:end]
        for start, end in loops
        if not any(start <= a and b <= end and (a, b) != (start, end) for a, b in loops)
    ]


def has_vector_loop(listing, instruction, operand, may_add_lanes=False):
    """Whether some inner loop has full-width instructions, and more of them than scalar ones."""
    return any(
        len(re.findall(rf"^\s*{instruction}\s.*{operand}", loop, re.M))
        > (0 if may_add_lanes else len(re.findall(SCALAR_ARITHMETIC, loop, re.M)))
        for loop in inner_loops(listing)
    )


def without_vectors(listings, instructions, register):
    assert set(listings) == KERNELS
    return [
        name
        for name, listing in listings.items()
        if not has_vector_loop(
            listing,
            instructions.get(name, instructions["arithmetic"]),
            ANY_VECTOR if name in NARROW else register,
            may_add_lanes=name == "ScatterGradients",  # whose addresses may collide
        )
    ]


def test_vectors_outside_the_inner_loop_do_not_count():
    setup, loop = "\tvaddps %ymm0, %ymm1, %ymm2\n" * 9, ".LBB0_1:\n\t{}\n\tjne .LBB0_1\n"
    for body, expected in ("vaddss %xmm0, %xmm0", False), ("vaddps %ymm0, %ymm0", True):
        assert has_vector_loop(setup + loop.format(body), X86["arithmetic"], "%ymm") == expected


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Numba compiles for its own machine")
@pytest.mark.parametrize(
    ("isa", "processor", "features", "register"),
    [
        ("generic", "generic", "", "%xmm"),
        ("avx2", "haswell", AVX2, "%ymm"),
        ("avx512", "skylake-avx512", AVX512, "%zmm"),
    ],
    ids=["sse2", "avx2", "avx512"],
)
def test_x86(isa, processor, features, register):
    detected, listings = isolated(
        own_assembly, NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES=features, PRIMNORM_ISA=None
    )
    assert detected == isa
    assert without_vectors(listings, X86, register) == []


def test_aarch64():
    detected, listings = isolated(aarch64_assembly, PRIMNORM_ISA=None)
    assert detected == "neon"
    assert without_vectors(listings, ARM, r"(v\d+\.(16b|8h|4s|2d)|\bq\d+)") == []


def average_of_three_registers():
    x = np.zeros((2, 10, 10, 3 * dispatch.target().register // 4), np.float32)
    with mock.patch.object(linking, "compile_kernel", wraps=linking.compile_kernel) as compiles:
        pn.avg_pool(x, 5, layout="nhwc")
    specs = {call.args[0].name: call.args[0] for call in compiles.call_args_list}
    return specs["PoolAcross"].row.unrolled_width, x.shape[-1], assembly(specs["PoolAcross"])


def test_a_coefficient_of_three_registers_is_not_built_lane_by_lane():
    lanes, channels, listing = isolated(average_of_three_registers)
    assert lanes == channels
    assert "insertps" not in listing
