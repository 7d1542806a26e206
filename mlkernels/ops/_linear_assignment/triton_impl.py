"""`linear_assignment` by shortest augmenting paths (Jonker and Volgenant, 1987).

Each matrix is oriented so that row_count <= col_count, with one column in each lane. Rows are
assigned in turn: Dijkstra's algorithm finds the shortest augmenting path to an unassigned column,
and the dual variables keep the reduced costs non-negative. If all rows prefer the same columns,
each search would visit every assigned one, so the duals then start at the columns' mean costs.

A column and its row are stored as `packed_index = (row + 1) * BLOCK_SIZE + col`, with row = -1 if
it is unassigned. One reduction then returns both, and among columns at equal distance it selects
an unassigned one, which ends the search.
"""

import triton
import triton.language as tl

from mlkernels.ops._common.launch import KernelLaunch, Launches
from mlkernels.ops._common.tensor_spec import TensorSpec
from mlkernels.ops._common.tiling import get_maxnreg_options, next_power_of_2
from mlkernels.ops._common.triton_lib import Float, Int, Ptr, Tile

_INFINITY = tl.constexpr(float("inf"))
_MAX_DUAL_RATIO = tl.constexpr(2.0**27)  # To the smallest cost, which float64 then holds exactly.
_COLS_PER_WARP = 256  # A search is a chain of reductions, which need no barrier within one warp.


@triton.jit
def _load_costs(cost_ptrs: Ptr, col_mask: Tile, penalty: Float) -> Tile:
    """Load one row as float64, with `penalty` in place of non-finite costs."""
    costs = tl.load(cost_ptrs, mask=col_mask, other=0.0).to(tl.float32)
    return tl.where(tl.abs(costs) < _INFINITY, costs.to(tl.float64), penalty)


@triton.jit
def _initialize(
    matrix_ptr: Ptr, cost_ptrs: Ptr, row_stride: Int, col_mask: Tile, row_count: Int
) -> tl.tuple:
    """Return the columns' initial dual variables, and the penalty for a non-finite cost.

    The penalty exceeds the difference between any two matchings of finite costs. The duals cancel
    the differences between the `row_count` cheapest columns, if the rows agree on those.
    """
    max_cost = tl.zeros(col_mask.shape, tl.float32)
    min_cost = tl.full(col_mask.shape, _INFINITY, tl.float32)  # Of those that are not zero.
    mean, mean_square = tl.zeros_like(max_cost), tl.zeros_like(max_cost)
    for row in range(row_count):
        costs = tl.load(cost_ptrs + row * row_stride, mask=col_mask, other=0.0).to(tl.float32)
        magnitude = tl.where(tl.abs(costs) < _INFINITY, tl.abs(costs), 0.0)
        max_cost = tl.maximum(max_cost, magnitude)
        min_cost = tl.minimum(min_cost, tl.where(magnitude > 0, magnitude, _INFINITY))
        costs -= tl.load(matrix_ptr + row * row_stride).to(tl.float32)  # Without the row's offset.
        mean += costs
        mean_square += costs * costs
    mean, mean_square = mean / row_count, mean_square / row_count
    penalty = tl.max(max_cost).to(tl.float64) * (2 * row_count + 1)

    remaining = tl.where(col_mask & (tl.abs(mean) < _INFINITY), mean, _INFINITY)
    for _ in range(row_count - 1):
        remaining = tl.where(remaining == tl.min(remaining), _INFINITY, remaining)
    dual_v = tl.where(col_mask & (mean < tl.min(remaining)), mean - tl.min(remaining), 0.0)
    deviation = tl.sqrt(tl.abs(mean_square - mean * mean))
    rows_agree = tl.sum(tl.where(dual_v < 0, deviation + dual_v, 0.0)) < 0
    is_exact = -tl.min(dual_v) < _MAX_DUAL_RATIO * tl.min(min_cost)
    dual_v = tl.where(rows_agree & is_exact, dual_v, 0.0)
    return dual_v.to(tl.float64), tl.where(penalty > 0, penalty, 1.0)


@triton.jit
def _find_nearest_col(
    distances: Tile, is_unvisited: Tile, packed_indices: Tile, BLOCK_SIZE: tl.constexpr
) -> tl.tuple:
    """Return the minimum distance to an unvisited column, and that column's packed index."""
    distances = tl.where(is_unvisited, distances, _INFINITY)
    min_distance = tl.min(distances)
    candidates = tl.where(distances == min_distance, packed_indices, (BLOCK_SIZE + 1) * BLOCK_SIZE)
    return min_distance, tl.min(candidates)


@triton.jit
def _extract_lane(values: Tile, is_selected: Tile) -> Tile:
    """Return the element of `values` where the one-hot mask `is_selected` is true."""
    return tl.sum(tl.where(is_selected, values, 0))


@triton.jit
def _assign_row(
    row: Int,
    costs: Tile,
    cost_ptrs: Ptr,
    row_stride: Int,
    col_mask: Tile,
    penalty: Float,
    packed_indices: Tile,
    dual_v: Tile,
) -> tl.tuple:
    """Augment along the shortest path from `row`, and return the new packed indices and duals."""
    BLOCK_SIZE: tl.constexpr = col_mask.shape[0]
    cols = tl.arange(0, BLOCK_SIZE)
    distances = costs - dual_v
    predecessors = tl.zeros_like(cols) + (row + 1) * BLOCK_SIZE  # Packed indices.
    is_unvisited = col_mask
    min_distance, packed_index = _find_nearest_col(
        distances, is_unvisited, packed_indices, BLOCK_SIZE
    )
    while packed_index >= BLOCK_SIZE:  # The column is assigned: relax the edges of its row.
        is_current = packed_indices == packed_index
        is_unvisited = is_unvisited & ~is_current
        row_ptrs = cost_ptrs + (packed_index // BLOCK_SIZE - 1) * row_stride
        reduced_costs = _load_costs(row_ptrs, col_mask, penalty) - dual_v
        dual_u = _extract_lane(reduced_costs, is_current)
        new_distances = reduced_costs + (min_distance - dual_u)
        is_shorter = is_unvisited & (new_distances < distances)
        distances = tl.where(is_shorter, new_distances, distances)
        predecessors = tl.where(is_shorter, packed_index, predecessors)
        min_distance, packed_index = _find_nearest_col(
            distances, is_unvisited, packed_indices, BLOCK_SIZE
        )
    dual_v -= tl.where(col_mask & ~is_unvisited, min_distance - distances, 0.0)

    while packed_index // BLOCK_SIZE != row + 1:  # Augment along the path, from its end.
        is_current = cols == packed_index % BLOCK_SIZE
        packed_index = _extract_lane(predecessors, is_current)
        reassigned = packed_index // BLOCK_SIZE * BLOCK_SIZE + cols
        packed_indices = tl.where(is_current, reassigned, packed_indices)
    return packed_indices, dual_v


@triton.jit(do_not_specialize=["Q", "M", "matrices_per_count"])
def linear_assignment_fwd_kernel(
    cost_ptr: Ptr,
    counts_ptr: Ptr,
    match_ptr: Ptr,
    Q: Int,
    M: Int,
    matrices_per_count: Int,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program solves one matrix. cost [B, M, Q], counts [B / matrices_per_count], match [B, Q].

    Sums are in float64, as in scipy. Every cost is made finite and each search step visits an
    assigned column, so both inner loops end within `row + 1` iterations.
    """
    batch_idx = tl.program_id(0).to(tl.int64)
    count = M
    if counts_ptr is not None:
        count = tl.load(counts_ptr + batch_idx // matrices_per_count).to(tl.int64)
        count = tl.minimum(tl.maximum(count, 0), M).to(tl.int32)
    queries_are_cols = count <= Q
    row_count = tl.minimum(count, Q)
    row_stride = tl.where(queries_are_cols, Q, 1)
    cols = tl.arange(0, BLOCK_SIZE)
    col_mask = cols < tl.maximum(count, Q)
    cost_ptr += batch_idx * M * Q
    cost_ptrs = cost_ptr + cols * tl.where(queries_are_cols, 1, Q)
    dual_v, penalty = _initialize(cost_ptr, cost_ptrs, row_stride, col_mask, row_count)

    packed_indices = cols
    for row in range(row_count):
        costs = _load_costs(cost_ptrs + row * row_stride, col_mask, penalty)
        packed_indices, dual_v = _assign_row(
            row, costs, cost_ptrs, row_stride, col_mask, penalty, packed_indices, dual_v
        )
    # Optimality requires a dual of zero on unassigned columns. Rows of zero cost restore that: each
    # takes one column out of the search, and frees it if another row held it.
    is_active = (packed_indices >= BLOCK_SIZE) | (dual_v < 0)
    for _ in range(tl.sum(is_active.to(tl.int32)) - row_count):
        packed_indices, dual_v = _assign_row(
            row_count, 0.0, cost_ptrs, row_stride, is_active, penalty, packed_indices, dual_v
        )
        is_active &= packed_indices // BLOCK_SIZE != row_count + 1

    row_for_col = tl.where(is_active, packed_indices // BLOCK_SIZE - 1, -1)
    queries = tl.where(queries_are_cols, cols, row_for_col)
    targets = tl.where(queries_are_cols, row_for_col, cols).to(tl.int64)
    tl.store(match_ptr + batch_idx * Q + queries, targets, mask=col_mask & (queries >= 0))


def forward(columns: TensorSpec, counts: TensorSpec | None, match: TensorSpec) -> Launches:
    """Plan the launch for the transposed costs `columns` [B, M, Q]."""
    B, M, Q = columns.shape
    block_size = max(32, next_power_of_2(max(Q, M)))
    num_warps = max(1, block_size // _COLS_PER_WARP)
    yield KernelLaunch(
        linear_assignment_fwd_kernel,
        B,
        columns,
        counts,
        match,
        Q=Q,
        M=M,
        matrices_per_count=1 if counts is None or B == 0 else B // len(counts),
        BLOCK_SIZE=block_size,
        num_warps=num_warps,
        **get_maxnreg_options(columns, 168 if num_warps <= 8 else 128),  # 65,536 in one SM.
    )
