"""Tiles of attention heads whose HEAD_DIM need not be a power of two.

A tile is a pair (main, tail) of column blocks, so HEAD_DIM = 96 costs 64 + 32 and not 128.
"""

from typing import Any

import triton
import triton.language as tl

from mlkernels.ops._common.tiling import get_stride_unit
from mlkernels.ops._common.triton_lib import Int, Ptr, Strides, Tile


@triton.constexpr_function
def _get_main_size(head_dim: int) -> int:
    return max(16, 1 << (head_dim - 1).bit_length() >> 1)


@triton.constexpr_function
def _get_tail_size(head_dim: int) -> int:
    return max(16, 1 << max(head_dim - _get_main_size(head_dim) - 1, 0).bit_length())


@triton.jit
def _get_columns(HEAD_DIM: tl.constexpr) -> tl.tuple:
    main = tl.arange(0, _get_main_size(HEAD_DIM))[None, :]
    return main, _get_main_size(HEAD_DIM) + tl.arange(0, _get_tail_size(HEAD_DIM))[None, :]


@triton.jit
def init_head_tile(ROWS: tl.constexpr, HEAD_DIM: tl.constexpr) -> tl.tuple:
    """Return a float32 accumulator of zeros."""
    main = tl.zeros((ROWS, _get_main_size(HEAD_DIM)), tl.float32)
    return main, tl.zeros((ROWS, _get_tail_size(HEAD_DIM)), tl.float32)


@triton.jit
def load_head_tile(row_ptrs: Ptr, row_mask: Tile, HEAD_DIM: tl.constexpr) -> tl.tuple:
    """Load the rows that start at `row_ptrs`; those outside `row_mask` are zeros."""
    main, tail = _get_columns(HEAD_DIM)
    return (
        tl.load(row_ptrs[:, None] + main, mask=row_mask[:, None] & (main < HEAD_DIM), other=0.0),
        tl.load(row_ptrs[:, None] + tail, mask=row_mask[:, None] & (tail < HEAD_DIM), other=0.0),
    )


@triton.jit
def load_head_rows(
    ptr: Ptr,
    strides: Strides,
    batch_idx: Int,
    head_idx: Int,
    first_row: Int,
    row_mask: Tile,
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    """Load consecutive rows of one sample and head. `strides` are from `pack_strides`."""
    ptr += (batch_idx * strides[0] + head_idx * strides[1]) * strides[3]
    rows = first_row + tl.arange(0, row_mask.shape[0])
    return load_head_tile(ptr + rows.to(tl.int64) * strides[2], row_mask, HEAD_DIM)


def pack_strides(batch_stride: int, head_stride: int, row_stride: int) -> tuple[Any, ...]:
    """Return a kernel's `Strides` argument. A constant row stride saves address registers."""
    unit = get_stride_unit(batch_stride, head_stride)
    return batch_stride // unit, head_stride // unit, tl.constexpr(row_stride), tl.constexpr(unit)


@triton.jit
def store_head_tile(row_ptrs: Ptr, x: tl.tuple, row_mask: Tile, HEAD_DIM: tl.constexpr) -> None:
    """Store the rows of `x` in `row_mask` at `row_ptrs`."""
    main, tail = _get_columns(HEAD_DIM)
    tl.store(row_ptrs[:, None] + main, x[0], mask=row_mask[:, None] & (main < HEAD_DIM))
    tl.store(row_ptrs[:, None] + tail, x[1], mask=row_mask[:, None] & (tail < HEAD_DIM))


@triton.jit
def store_column_sums(ptr: Ptr, x: tl.tuple, HEAD_DIM: tl.constexpr) -> None:
    """Store the sum over the rows of `x` at `ptr`."""
    main, tail = _get_columns(HEAD_DIM)
    tl.store(ptr + main, tl.sum(x[0], 0, keep_dims=True), mask=main < HEAD_DIM)
    tl.store(ptr + tail, tl.sum(x[1], 0, keep_dims=True), mask=tail < HEAD_DIM)


@triton.jit
def scale_head_tile(x: tl.tuple, factor: Tile) -> tl.tuple:
    """Return x * factor."""
    return x[0] * factor, x[1] * factor


@triton.jit
def dot_rows(a: tl.tuple, b: tl.tuple) -> Tile:
    """Return the dot product of each row of a with the same row of b."""
    main = tl.sum(a[0].to(tl.float32) * b[0].to(tl.float32), 1)
    return main + tl.sum(a[1].to(tl.float32) * b[1].to(tl.float32), 1)


@triton.jit
def dot_qk(q: tl.tuple, k: tl.tuple, PRECISION: tl.constexpr) -> Tile:
    """Return q @ k.T."""
    acc = tl.dot(q[0], tl.trans(k[0]), input_precision=PRECISION)
    return tl.dot(q[1], tl.trans(k[1]), acc, input_precision=PRECISION)


@triton.jit
def accumulate_pv(acc: tl.tuple, probs: Tile, v: tl.tuple, PRECISION: tl.constexpr) -> tl.tuple:
    """Return acc + probs @ v."""
    probs = probs.to(v[0].dtype)
    return (
        tl.dot(probs, v[0], acc[0], input_precision=PRECISION),
        tl.dot(probs, v[1], acc[1], input_precision=PRECISION),
    )
