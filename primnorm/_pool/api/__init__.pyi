# The overloads that type checkers read.

from typing import Literal, Unpack, overload

from numpy.typing import ArrayLike

from primnorm._args.coerce import Array, Axis
from primnorm._family.geometry import Padding, PaddingModes, Sizes
from primnorm._fusion.keywords import LaidOut
from primnorm._pool.api.adaptive import adaptive_avg_pool as adaptive_avg_pool
from primnorm._pool.api.backward import adaptive_avg_pool_backward as adaptive_avg_pool_backward
from primnorm._pool.api.backward import adaptive_max_pool_backward as adaptive_max_pool_backward
from primnorm._pool.api.backward import avg_pool_backward as avg_pool_backward
from primnorm._pool.api.backward import max_pool_backward as max_pool_backward
from primnorm._pool.api.filters import gaussian_filter as gaussian_filter
from primnorm._pool.api.filters import median_pool as median_pool
from primnorm._pool.api.filters import mode_pool as mode_pool
from primnorm._pool.api.filters import separable_filter as separable_filter
from primnorm._pool.api.forward import avg_pool as avg_pool
from primnorm._pool.api.forward import lp_pool as lp_pool

class _Pool(LaidOut, total=False):
    skip_nan: bool
    axes: Axis | None

class _MaxPool(_Pool, total=False):
    dilation: Sizes
    ceil_mode: bool
    padding_mode: PaddingModes
    min_count: int | None

class _VarPool(_MaxPool, total=False):
    ddof: int

@overload
def var_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = ...,
    padding: Padding = ...,
    *,
    return_mean: Literal[False] = ...,
    **options: Unpack[_VarPool],
) -> Array: ...
@overload
def var_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = ...,
    padding: Padding = ...,
    *,
    return_mean: Literal[True],
    **options: Unpack[_VarPool],
) -> tuple[Array, Array]: ...
@overload
def var_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = ...,
    padding: Padding = ...,
    *,
    return_mean: bool,
    **options: Unpack[_VarPool],
) -> Array | tuple[Array, Array]: ...
@overload
def max_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = ...,
    padding: Padding = ...,
    *,
    return_indices: Literal[False] = ...,
    return_taps: Literal[False] = ...,
    **options: Unpack[_MaxPool],
) -> Array: ...
@overload
def max_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = ...,
    padding: Padding = ...,
    *,
    return_indices: Literal[True],
    return_taps: Literal[False] = ...,
    **options: Unpack[_MaxPool],
) -> tuple[Array, Array]: ...
@overload
def max_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = ...,
    padding: Padding = ...,
    *,
    return_indices: Literal[False] = ...,
    return_taps: Literal[True],
    **options: Unpack[_MaxPool],
) -> tuple[Array, Array]: ...
@overload
def max_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = ...,
    padding: Padding = ...,
    *,
    return_indices: bool = ...,
    return_taps: bool = ...,
    **options: Unpack[_MaxPool],
) -> Array | tuple[Array, Array]: ...
@overload
def min_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = ...,
    padding: Padding = ...,
    *,
    return_indices: Literal[False] = ...,
    return_taps: Literal[False] = ...,
    **options: Unpack[_MaxPool],
) -> Array: ...
@overload
def min_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = ...,
    padding: Padding = ...,
    *,
    return_indices: Literal[True],
    return_taps: Literal[False] = ...,
    **options: Unpack[_MaxPool],
) -> tuple[Array, Array]: ...
@overload
def min_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = ...,
    padding: Padding = ...,
    *,
    return_indices: Literal[False] = ...,
    return_taps: Literal[True],
    **options: Unpack[_MaxPool],
) -> tuple[Array, Array]: ...
@overload
def min_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = ...,
    padding: Padding = ...,
    *,
    return_indices: bool = ...,
    return_taps: bool = ...,
    **options: Unpack[_MaxPool],
) -> Array | tuple[Array, Array]: ...
@overload
def adaptive_max_pool(
    x: ArrayLike,
    output_size: Sizes,
    *,
    return_indices: Literal[False] = ...,
    **options: Unpack[_Pool],
) -> Array: ...
@overload
def adaptive_max_pool(
    x: ArrayLike,
    output_size: Sizes,
    *,
    return_indices: Literal[True],
    **options: Unpack[_Pool],
) -> tuple[Array, Array]: ...
@overload
def adaptive_max_pool(
    x: ArrayLike, output_size: Sizes, *, return_indices: bool, **options: Unpack[_Pool]
) -> Array | tuple[Array, Array]: ...
