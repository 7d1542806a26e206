"""`expert_loss`: validation, dispatch and autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mlkernels.ops._common.dispatch import OpDispatcher
from mlkernels.ops._expert_loss import reference
from mlkernels.utils.distributed import all_reduce_mean
from mlkernels.utils.experts import (
    check_target_range,
    get_target_layout,
    get_unsupported_reason,
    validate_starts,
)
from mlkernels.utils.validation import check_floating, check_shapes, check_size

OP = OpDispatcher("expert_loss", "triton")


def expert_loss(
    logits: Tensor, targets: Tensor, starts: Sequence[int], *, across_ranks: bool = False
) -> Tensor:
    """Compute ACE's loss: the sum over experts of the mean loss of each expert's samples.

    Expert e covers the classes from `starts[e]` on, and its samples are those of these classes. A
    sample's loss is the cross-entropy over all N logits, plus the mean square of the logits
    before `starts[e]`. An expert without samples contributes zero.

    Args:
        logits: `[B, E, N]`.
        targets: Class ids `[B]`, or soft targets `[B, N]`. A soft target weights its sample by its
            sum over the expert's classes, and the cross-entropy sums over those classes.
        starts: E Python ints that ascend from 0.
        across_ranks: Whether to count each expert's samples over the default process group, so
            that gradients averaged by DDP or FSDP are those of the global batch. Every rank must
            then make the call.

    Returns:
        A scalar, in float32 or wider.
    """
    check_shapes(OP.name, logits=(logits, "B E N"), targets=(targets, get_target_layout(targets)))
    check_floating(OP.name, logits=logits)
    B, E, N = logits.shape
    check_size("expert_loss: the class count N", N)
    starts = validate_starts(OP.name, starts, E, N)
    backend = OP.select_backend(logits, get_unsupported_reason(starts), sizes=(B, E, N))
    if backend == "torch" or logits.is_cpu:  # On a GPU the kernel returns NaN for a bad target.
        check_target_range("targets", targets, N)
    if targets.requires_grad:
        targets = targets.detach()

    sample_counts = None
    if across_ranks:
        weights = reference.compute_target_weights(logits, targets, starts)
        sample_counts = all_reduce_mean(weights.sum(0))
    if backend == "torch":
        return reference.expert_loss(logits, targets, sample_counts, starts)
    return forward(logits, targets, sample_counts, starts, backend)[0]


@OP.custom_op()
def forward(
    logits: Tensor, targets: Tensor, sample_counts: Tensor | None, starts: list[int], backend: str
) -> tuple[Tensor, Tensor]:
    """Allocate the loss and `stats`, whose layout is described in `triton_impl.py`."""
    B, E, _ = logits.shape
    loss = logits.new_empty((), dtype=torch.float32)
    return loss, logits.new_empty((1 + 3 * B, E), dtype=torch.float32)


@OP.custom_op()
def backward(
    grad_loss: Tensor,
    logits: Tensor,
    targets: Tensor,
    stats: Tensor,
    starts: list[int],
    backend: str,
) -> Tensor:
    """Allocate the gradient of `logits`."""
    return logits.new_empty(logits.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, targets, _, ctx.starts, ctx.backend = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(logits, targets, output[1])


def _backward(ctx: Any, grad_loss: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return backward(grad_loss, *ctx.saved_tensors, ctx.starts, ctx.backend), None, None, None, None


forward.register_autograd(_setup_context, _backward)
