# The keyword arguments that norms and pools share, for the overloads that type checkers read.

from typing import Any, TypedDict

from numpy.typing import DTypeLike

from primnorm._args.layout import Layout
from primnorm._args.quant import Quant
from primnorm._fusion.arguments import PostOps

class Result(TypedDict, total=False):
    post_ops: PostOps
    dtype: DTypeLike | None
    out: Any

class Forward(Result, total=False):
    src_quant: Quant | None
    dst_quant: Quant | None

class LaidOut(Forward, total=False):
    layout: Layout | str | None
