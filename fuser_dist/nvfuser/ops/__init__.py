"""`fd.ops`. Each op records its result's dtype and axes, and how to trace it."""

# ruff: noqa: F401
import inspect

from fuser_dist.errors import public
from fuser_dist.nvfuser.ops.creation import full, iota, normal, rand_like, randn_like, uniform
from fuser_dist.nvfuser.ops.indexing import (
    embedding_fwd,
    gather,
    index_select,
    scatter,
    select,
    take_along_axis,
)
from fuser_dist.nvfuser.ops.pointwise import (
    ELEMENTWISE,
    cast,
    clamp,
    complex,
    segment_set,
    set,
    threshold,
    where,
)
from fuser_dist.nvfuser.ops.products import (
    cutlass_nvfp4_grouped_mm,
    grouped_mm,
    linear,
    matmul,
    nv_grouped_block_quantize,
    sdpfa_bwd,
    sdpfa_fwd,
)
from fuser_dist.nvfuser.ops.reductions import (
    argsort,
    cummax,
    cummin,
    cumprod,
    cumsum,
    max,
    min,
    prod,
    sum,
    topk,
    var,
    var_mean,
    welford,
)
from fuser_dist.nvfuser.ops.shapes import (
    broadcast,
    broadcast_in_dim,
    cat,
    expand,
    pad,
    permute,
    reshape,
    shape,
    size,
    slice,
    squeeze,
    stride_order,
    triu,
)
from fuser_dist.nvfuser.transcript import recorded

globals().update(ELEMENTWISE)
globals().update(
    {
        name: recorded(public(op), f"fd.ops.{name}")
        for name, op in globals().items()
        if inspect.isfunction(op) and op not in (public, recorded)
    }
)
