"""`linear_assignment`: checks and dispatch."""

import torch
from torch import Tensor

from mlkernels.ops._common.dispatch import OpDispatcher
from mlkernels.utils.tracing import requires_aten
from mlkernels.utils.validation import check_floating, check_range, check_shapes

OP = OpDispatcher("linear_assignment", "triton")

MAX_MATCHES = 2**13  # The worst-case time is cubic in the number of matches.
MAX_KERNEL_SIZE = 2**12  # A program holds vectors of max(Q, M) elements in registers.


def linear_assignment(cost: Tensor, counts: Tensor | None = None) -> Tensor:
    """Solve a batch of rectangular linear assignment problems.

    Matrix b gets `min(Q, counts[b])` matches. A cost that is NaN or infinite, of either sign, is
    selected only if no matching avoids it. Backends may break ties differently.

    Args:
        cost: Cost matrices [B, Q, M].
        counts: Integers [B]; matrix b uses its first `counts[b]` columns. By default all.

    Returns:
        int64 [B, Q]: each row's column in a matching of minimum total cost, or -1.
    """
    check_shapes(OP.name, cost=(cost, "B Q M"), counts=(counts, "B"))
    check_floating(OP.name, cost=cost)
    if counts is not None:
        if counts.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"linear_assignment: counts must be int32 or int64, got {counts.dtype}")
        check_range("counts", counts, 0, cost.shape[2])
    return solve_assignment(cost.detach(), counts)


def solve_assignment(cost: Tensor, counts: Tensor | None) -> Tensor:
    """`linear_assignment` of validated inputs. One count may cover several adjacent matrices."""
    _, Q, M = cost.shape
    if Q > MAX_MATCHES and M > MAX_MATCHES:
        raise ValueError(
            f"linear_assignment makes at most {MAX_MATCHES:,} matches in a matrix, "
            f"got cost {list(cost.shape)}"
        )
    unsupported_reason = None
    if Q > MAX_KERNEL_SIZE or M > MAX_KERNEL_SIZE:
        unsupported_reason = f"Q or M exceeds the kernel maximum of {MAX_KERNEL_SIZE:,}"
    # ATen has no solver, so exporters and transforms get this one as an opaque operator.
    solve = forward.custom_op if requires_aten() else forward
    return solve(cost.mT, counts, OP.select_backend(cost, unsupported_reason, sizes=(Q, M)))


@OP.custom_op()
def forward(columns: Tensor, counts: Tensor | None, backend: str) -> Tensor:
    """`columns` is the transposed cost, [B, M, Q]: a search reads one column at a time."""
    return columns.new_empty((columns.shape[0], columns.shape[2]), dtype=torch.int64)
