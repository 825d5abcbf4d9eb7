"""Every threshold that planners use, with its reason. To tune for another CPU, start here.

Sizes are in bytes unless a name or a comment says otherwise. They were measured on two cores of
EPYCs with AVX2 and with AVX-512; those that are functions follow the machine's caches and cores.
"""

from __future__ import annotations

import math

from primnorm._plan.sizes import Size, clamp, is_fixed, maximum, minimum, round_up, where
from primnorm._simd.spec import CACHE_LINE, RowShape
from primnorm.dispatch import Target

# ---- Calls

MOST_OPERATIONS = 4096  # kinds of call whose programs are remembered
MOST_KNOWN_CALLS = 1024  # ways of calling one function that native code remembers
PROGRAM_CACHE_BYTES = 8 << 20  # about a thousand programs
SMALLEST_ALIGNED_RESULT = 32 << 10  # below this, aligning a result costs more than it saves
LARGEST_TEMPORARY = 4 << 20  # in the workspace, which is kept for later calls only if it is small
WORTH_RELEASING_THE_GIL = 32 << 10  # moved; taking it back can cost more than a smaller call
MOST_TRACED_TYPES = 1 << 14  # of arrays, and of operations on them, that are remembered

# ---- Threads and caches


def threads_for(target: Target, moved: Size) -> Size:
    """How many threads have enough to do. Handing over a share costs a fraction of L2."""
    return maximum(1, moved // _least_share(target))


def busy_threads(target: Target, moved: Size) -> Size:
    return 1 if target.cores == 1 else minimum(target.cores, threads_for(target, moved))


def is_tiny(target: Target, moved: Size) -> bool:
    """Such a call gets a plan without tiles, whose sizes are quicker to work out."""
    return bool(moved <= target.l1)


def _least_share(target: Target) -> int:
    return min(target.l2 // 4, 128 << 10)


def is_beyond_cache(target: Target, moved: Size) -> Size:
    """Whether to prefetch and to stream.

    In cache, a prefetch gains on a Xeon what it costs on a Zen 3, and streaming would leave the
    next call to read the result from memory.
    """
    return moved > 3 * target.l3 * max(1, target.cores // target.l3_cores) // 4


def trails_its_stores(target: Target, x_address: Size, y_address: Size) -> Size:
    """Whether each load is at the same place in its page as a store just before it.

    On a Zen 3 it then waits for a streaming store, and so for the whole formula of that store.
    A Zen 5, with its wider registers, does not.
    """
    return target.register < CACHE_LINE and (y_address - x_address + (PAGE - 1)) % PAGE < 512


def cache_per_core(target: Target) -> int:
    """The most that a thread can expect to find again in some cache."""
    return max(target.l2, target.l3 // (2 * target.l3_cores))


def tile_bytes(target: Target, total: Size) -> Size:
    """Long beside a kernel call, yet leaving several tiles for every core."""
    if target.cores == 1:  # there is nothing to share, so tiles only keep data in L2
        return where(total <= target.l2 // 2, total, target.l2 // 4)
    shared = clamp(total // (4 * target.cores), target.l1 // 2, max(target.l1 // 2, target.l2 // 4))
    return where(total < _least_share(target), total, shared)


def scratch_per_core(target: Target, moved: Size) -> Size:
    """All threads together should take no more than the call's own arrays."""
    return maximum(moved, 64 << 20) // target.cores


MANY_TILES = 8  # for each thread, beside which one more matters little
PAGE = 4096
LONG_STREAMED_ROW = 4096  # in a longer row, one line of plain stores at each end does no harm

# ---- Vectors

ROW_MULTIPLE = 64  # elements in a tile of a row, so that only the last has a partial vector
LONGEST_KNOWN_ROW = 512  # pixels; how a longer row ends costs too little to compile a kernel for
LONGEST_ODD_ROW = 32  # pixels; up to here a partial vector is a large part of the work
SHORT_ROW_VECTORS = 4  # unrolled ones, up to which a row of known length needs no loop
MOST_COLOURS = 4  # up to here, each size of an unnamed last axis is a size class
_MOST_CHANNELS_IN_VECTORS = 32


def lanes(target: Target, size: int) -> int:
    return max(2, target.register // size)


def row_shape(target: Target, size: int, channels: int = 1, unroll: int | None = None) -> RowShape:
    """For pixels of so many `channels`, each of `size` bytes."""
    count = lanes(target, size)
    width = math.lcm(count, channels) // channels
    repeats = max(1, (unroll or target.unroll) * count // (width * channels))
    return RowShape(width, width * repeats, channels, tail=0 if width * repeats == 1 else None)


def fits_in_vectors(target: Target, channels: Size, size: int) -> bool:
    """Whether a model fixes this channel count, and up to eight registers hold whole pixels."""
    if not is_fixed(channels) or not 1 < channels <= _MOST_CHANNELS_IN_VECTORS:
        return False
    return math.lcm(lanes(target, size), channels) <= 8 * lanes(target, size)


def unroll_with(target: Target, long_formulas: int) -> int:
    """Post-ops with long formulas need the registers themselves."""
    return 1 if long_formulas > 2 else min(target.unroll, 2) if long_formulas else target.unroll


# ---- Norms and other reductions

MOST_FOLDED_CELLS = 16  # whose lanes are folded together
LONGEST_SUM = 1 << 14  # elements in a partial sum; fixed, so that a row's bits depend only on it
MOST_COLUMNS = 2048  # in a tile of sums; memory is slower at shorter pieces of rows
FEWEST_SHARED_COLUMNS = 512  # to which such a tile narrows, so that every core gets one
FEWEST_SUMMED_ROW_BYTES = 1024  # of a column, before its sums go back to their table
COLUMN_MULTIPLE = 64  # elements in a tile of channels: whole vectors in every variant
GRADIENT_UNROLL = 2  # two sums, their coefficients and any post-ops leave registers for no more
SHORTEST_PIECE = 4096  # of a tile that lies together; memory is slow at less
ROW_LOOKAHEAD = 4096  # how far ahead rows are prefetched
TINY_PLANE = 32  # elements, below which vectors span the channels of a planar input too
LARGE_BATCH = 8  # which repays the larger tables that this takes
ROWS_PER_RESIDUAL_TILE = 8  # that fill the row kernel's pipeline
ROWS_PER_GRADIENT_TILE = 4, 32  # fewest and most; each tile pays one trip to the parameters' sums
STATISTIC_WORK = 32  # merging one partial sum takes as long as moving so many bytes
STATISTICS_UNROLL = 2  # so that one square root need not wait for another
_TILES_PER_CORE = 16  # of rows: long ones, because each has to fill a pipeline


def is_usual_length(length: Size) -> bool:
    """Whether rows of this normalized length get a kernel of their own.

    These are the widths of models and their heads. A kernel for any other would only make
    someone who explores data wait.
    """
    return is_fixed(length) and (length % 64 == 0 or length in (16, 32, 48, 80, 96, 160))


def row_tiles(target: Target, moved: Size) -> Size:
    """How many tiles to cut the rows of a row kernel into."""
    tiles = minimum(_TILES_PER_CORE * target.cores, threads_for(target, moved))
    return where(tiles > target.cores, round_up(tiles, target.cores), tiles)


def keeps_cores_busy(tiles: Size, threads: Size) -> Size:
    """Whether whole tiles share out with at most a fifth of the time idle."""
    return 5 * tiles >= 4 * threads * ((tiles + threads - 1) // threads)


def row_group_bytes(target: Target, has_gradient: bool) -> int:
    """Rows wait in cache for their group's statistics. There is less room beside those of dy."""
    if not has_gradient:
        return 2 * target.l1
    return target.l1 // (8 if target.register == CACHE_LINE else 2)


def most_parameter_sums(elements: Size) -> Size:
    """Elements of all chunks' sums for the parameters together, which must stay small beside x."""
    return maximum(elements // 64, 1 << 16)


# ---- Softmax and post-ops on their own

EXP_WORK = 16  # an exponential takes as long as moving so many bytes
LONG_SOFTMAX_ROW = 256  # elements, which repay setting up a prefetch from L2
# Elements. A longer row is shared by the threads, at the price of taking each exponential twice.
# It is fixed, so that a row's bits depend only on its length.
LONGEST_SOFTMAX_ROW = 1 << 18

# ---- Fused functions

LONGEST_TAPE = 384  # nodes, after which all that is pending is computed
LONGEST_FORMULA = 128  # in the costs of primitives; a longer one takes seconds to compile
CHEAP_FORMULA = 10  # for all its evaluations together: storing and loading it would take as long
MOST_ACCUMULATORS = 3  # of one fold, whose registers they must fit
MOST_RESULTS = 8  # of one kernel
MOST_PIECES = 16  # of a concatenation, each of which is a stage
MOST_PREFETCHED = 3  # operands of one kernel
LARGEST_HANDED_ON = 1 << 20  # between two passes of one native step. Python frees a larger array
MOST_CHUNK_SUMS = 8 << 20  # of all chunks of tiles together, for sums over the rows of a pass
# Elements. Unless it can be replayed, a call with no larger argument runs in NumPy. Recording pays
# only from about 10,000, but two small arrays may broadcast to a large one.
LARGEST_UNRECORDED = 1024
# Elements. Nor does so small an operation start a tape. That keeps the steps of a decoder,
# whose shapes are new each time, from being grouped over and over.
LARGEST_UNFUSED = 8192
MOST_PROGRAMS = 512  # for tapes, that are remembered


def is_worth_copying(captured: int, beside: int) -> bool:
    """An array that may change unseen is copied if that is quicker than ending the pass."""
    return captured <= max(64 << 10, min(beside // 4, 8 << 20))


def fused_tile_bytes(target: Target, total: int, is_far: bool) -> int:
    """Of the largest array of a pass. Far from the cache, the next tile is fetched meanwhile."""
    return min(tile_bytes(target, total), target.l1 // 2 if is_far else target.l2 // 8)  # type: ignore[no-any-return]


def fused_unroll(target: Target, long_formulas: int) -> int:
    """AVX-512 has the registers to keep four long formulas in flight, which hides their latency."""
    has_room = target.register == CACHE_LINE and long_formulas <= 2
    return target.unroll if has_room else unroll_with(target, long_formulas)


# ---- Pools

MOST_UNROLLED_TAPS = 9
MOST_UNROLLED_ROW_TAPS = 4  # along a row
SEPARATE_PASS_COST = 1.25  # beside its loads and stores, for its loops and its scratch
TAP_REGISTERS = 12  # that are left for the taps of a window with an argmax
LONGEST_SLIDING_STRIDE = 8  # beyond it, pooling at every position wastes too much
LONGEST_SLIDING_SPAN = 4096  # pixels of padding that a row of scratch may need
FEWEST_RADIX_TAPS = 12  # along a row, from which sweeps take fewer loads than all taps do
FEWEST_PREFIXED_TAPS = 32  # and from which prefixes and suffixes are quicker than the sweeps
FEWEST_SCANNED_WINDOWS = 7  # that hold each row, from which two loads and the scratch are cheaper
LONGEST_SEGMENT = 16  # outputs of a scan, unless its windows are huge: few streams to prefetch
SEGMENT_COST = 4  # in loads of a row
SCAN_LOOKAHEAD = 512  # how far along its rows a scan prefetches
CHUNK_WINDOWS = 3  # a thread scans so many windows' length in a row, as it has to prime the totals
LARGEST_BLOCK_STRIDE = 4  # whose windows a few shuffles take apart
MOST_SLIDING_CHANNELS = 16  # with more, vectors run over the channels
MOST_GATHERED_CHANNELS = 8  # the same, for a row that grows, whose windows take turns in size
FEWEST_TILE_CHANNELS = 64  # a few cache lines of each pixel
ADAPTIVE_TILE_CHANNELS = 256  # whose windows have no fixed size to go by
SHORTEST_TILE_ROW = 256  # pixels
TILE_OVERLAPS = 4  # a tile is so many times as long as what it shares with its neighbour
TAP_LOOKAHEAD, LONGEST_TAP_ADVANCE = 768, 8192  # how far ahead windows are prefetched
FLOAT32_DEPTH = 64  # additions in a row that keep an average's accuracy
PLANES_IN_LANES = 32  # in a tile, when planes are so small that they are transposed into lanes
LARGEST_PLANE_IN_LANES, FEWEST_PLANES_IN_LANES = 1024, 8  # elements; planes
LONGEST_WINDOW = 1 << 16  # taps along an axis, beyond which a window is always cut into parts
PART_ELEMENTS, PART_PIXELS, PART_ROWS = 8192, 256, 64  # the size of such a part
FEWEST_RUNNING_TAPS = 7  # along a row, from which prefix sums are quicker than all taps
FEWEST_RUNNING_WINDOWS = 4  # that hold each element, on each axis
RUNNING_OVERLAPS = 16  # as `TILE_OVERLAPS`, where the cores still get a tile each
GLOBAL_TILE_BYTES = 256 << 10  # about the least that is worth another thread
NARROWEST_ACROSS = 16  # bytes of a register
FEWEST_BLOCK_CHANNELS = 4  # with fewer, scattering whole vectors of dy is quicker
MOST_BLOCK_TAPS = 64  # of a window, and pixels of a block; with more, the scatter is as quick
SHORTEST_GRADIENT_ROW = 32  # pixels of dx, which repay the start of a row
SPARSEST_GRADIENTS_IN_LANES = 4  # pixels of dx for each window
SCATTER_WORK = 32  # adding a gradient lane by lane takes as long as moving so many bytes
IN_LANES_WORK = 3  # times a plain pool's, with its two transpositions
WEIGHED_ROWS = 4  # of outputs, that share each load of a filter's input
TALLEST_WEIGHED_TILE = 32  # rows, down which the inputs of long windows stay in cache
MOST_RANKED_TAPS = 729  # of a median or a mode, whose time grows with them
FEWEST_RANKED_ROWS = 16  # in a tile of a picture, which repay the copy of its halo
MOST_SORTED_MODE_TAPS = 9  # with more, counting each label that is there is quicker


def weighed_registers(target: Target) -> int:
    """For the sums of a filter: half of all."""
    return 16 if target.register == CACHE_LINE else 8


def sorted_rows(taps: int) -> int:
    """Of results, that share sorted taps. Only small windows leave registers for more than two."""
    return 4 if taps <= 9 else 2


def searched_vectors(target: Target, taps: int) -> int:
    """Of windows, side by side. Their taps should stay in L1, but one alone waits for its count."""
    fitting = max(2, 3 * target.l1 // (4 * taps * target.register))
    return min(target.unroll, 1 << fitting.bit_length() - 1)


def most_sorted_taps(size: int) -> int:
    """Of a median. With more, searching the bits of keys of this size beats a network."""
    return 27 if size <= 2 else 81


def scatter_tile_elements(target: Target, total: Size) -> Size:
    """Of dx. They stay in L2 with the tables of their windows, which only several tiles repay."""
    return clamp(total // (4 * target.cores), 1 << 11, 1 << 14)


def direct_tile_bytes(target: Target, total: Size) -> Size:
    """For a single pass. Long tiles lose least at their edges, and one core shares with nobody."""
    return target.l2 if target.cores == 1 else 2 * tile_bytes(target, total)


def most_argmax_bytes(input_bytes: Size) -> Size:
    """For a backward pass to keep all of a pool's argmax, and not find it anew for each tile."""
    return maximum(input_bytes // 16, 4 << 20)


# ---- Resizing

FEWEST_RESIZED_CHANNELS = 8  # for vectors over them; with fewer, rows are transposed into lanes
MOST_RESIZE_TAPS = 256  # in a table, and in a float32 sum; longer windows are taken in parts
LONG_RESIZE_TILE = 16  # outputs, along an axis with such windows
MOST_SHARED_TAPS = 8  # of a window, that a tile grows for; longer ones are cheap to share
LARGEST_TILE_GROWTH = 8  # so that a tiny picture that grows much still has tiles for all cores
RESIZE_LOOKAHEAD = 16 << 10  # how far ahead the rows of windows are prefetched
MOST_WEIGHT_TOTALS = 1 << 15  # outputs whose sums of weights a thread keeps


def resize_tile_bytes(target: Target) -> int:
    """For the scratch between two passes. Smaller tiles would repeat more of each other's rows."""
    return min(target.l2 // 2, 256 << 10)


def resize_unroll(target: Target) -> int:
    """For photos, whose rows are long: each tap has a cost of its own, which 256 bytes repay."""
    return min(2 * target.unroll, 256 // target.register)


# ---- GGUF

SEARCH_WORK = 128  # searching for a value's scales takes as long as moving so many bytes
SEARCH_UNROLL = 2  # registers of sub-blocks, so that no sum waits for its last addition
SEARCH_TILE_BYTES = (
    128 << 10
)  # of float32: so many groups of sub-blocks that the last matters little

# ---- Reorders


def reorder_streams(target: Target, moved: Size) -> Size:
    """Later than other work, since no arithmetic hides the slower stores."""
    return is_beyond_cache(target, 3 * moved // 4)


def cached_row(pitch: Size) -> Size:
    """What a transposing tile in cache writes in a row. It is short if the kernel goes down it."""
    return where(pitch % ALIASING == 0, 256, 2048)


LONGEST_GROUP = 32  # a run under this that both sides share moves as one element
LONGEST_ZEROS = 1024  # elements in a row of zeros, which stays in L1
WIDEST_COPY = 32  # a cache feeds no wider register, and those slow a Skylake's clock by a quarter
COPY_LOOKAHEAD = 2048
ENOUGH_FOR_A_SIDE = 64  # elements along a side of a transposition, which repay its tables
ALIASING = 1024  # rows a multiple of this apart fight over a few sets of the cache
SHORT_READ_ROW, STREAMED_ROW = 1024, 256  # that a streaming tile reads, and writes, in a row
SHORTEST_TILE_RUN = 16  # elements
SHORT_SCALED_RUN, REPEATED_SCALES = 32, 4096  # elements: fewer scales are repeated to so many
PIECES_PER_PHASE = 24  # whose args stay in L1
CACHE_WAYS = 8  # of L1
CONVERSION_WORK = 8  # a converted element takes at least as long as moving so many bytes
SMALLEST_REORDERED = 1 << 14  # elements, below which a norm or pool reads any order quickly
