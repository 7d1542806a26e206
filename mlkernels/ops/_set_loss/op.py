"""`set_loss`: checks, dispatch and autograd."""

from typing import Any

import torch
from torch import Tensor

from mlkernels.ops._common.dispatch import OpDispatcher
from mlkernels.ops._detection.validation import (
    MAX_COORDINATE,
    MIN_CENTER,
    TargetTensors,
    check_inputs,
    validate_targets,
)
from mlkernels.ops._set_loss import cpu_impl, reference
from mlkernels.ops._set_loss.config import build_set_loss_config
from mlkernels.utils.autocast import get_accumulator_dtype
from mlkernels.utils.distributed import average_normalizer
from mlkernels.utils.torch_private import assert_async
from mlkernels.utils.tracing import is_eager
from mlkernels.utils.validation import check_range

OP = OpDispatcher("set_loss", "triton")

_INVALID_TARGETS_MESSAGE = (
    "set_loss: target labels, counts or matches are out of range, or target boxes are not "
    f"cxcywh in fractions of the image: centers from {MIN_CENTER} to {MAX_COORDINATE}, and sizes "
    f"from 0 to {MAX_COORDINATE}"
)


def set_loss(
    logits: Tensor,
    boxes: Tensor,
    targets: TargetTensors,
    match: Tensor,
    box_match: Tensor | None = None,
    *,
    groups: int | None = None,
    classification: str = "softmax",
    class_weight: float = 1.0,
    l1_weight: float = 5.0,
    giou_weight: float = 2.0,
    no_object_weight: float = 0.1,
    alpha: float | None = None,
    gamma: float | None = None,
    across_ranks: bool = False,
) -> Tensor:
    """Compute each decoder layer's set loss for given matches.

    Args:
        logits: Class logits [L, B, Q, C].
        boxes: Predicted boxes [L, B, Q, 4], as cxcywh.
        targets: Labels [B, M], boxes [B, M, 4] and counts [B], as in `PaddedTargets`.
        match: Each query's target within its image or -1, as [L, B, Q], or [B, Q] for all layers.
        box_match: Another match for the L1 and GIoU terms, which are then divided by the number
            of its pairs.
        groups: Divide by `groups` times the number of targets. By default the terms are divided
            by the number of pairs in `match`. The softmax term is a weighted mean in both cases.
        classification: See `SetLoss`, also for the next six arguments.
        class_weight: The factor on the classification term.
        l1_weight: The factor on the L1 term.
        giou_weight: The factor on the GIoU term.
        no_object_weight: The weight of an unmatched query in the softmax term.
        alpha: The balance of positives and negatives in a sigmoid term.
        gamma: The focusing exponent of a sigmoid term.
        across_ranks: Average the normalizers over the default process group.

    Returns:
        [L, 4] in at least float32: the weighted sum, then the unweighted classification, L1 and
        GIoU terms.
    """
    config = build_set_loss_config(
        classification, class_weight, l1_weight, giou_weight, no_object_weight, alpha, gamma
    )
    check_inputs(OP.name, logits, boxes, targets)
    if groups is not None and groups < 1:
        raise ValueError(f"groups must be at least 1, got {groups}")
    match = _expand_match("match", match, logits)
    box_match = None if box_match is None else _expand_match("box_match", box_match, logits)
    use_softmax = classification == "softmax"
    class_count = logits.shape[3] - use_softmax
    softmax_weight = config.no_object_weight if use_softmax else None
    backend = OP.select_backend(logits, sizes=(logits.shape[2], logits.shape[3]))
    is_eager_cpu = logits.is_cpu and is_eager()

    if backend == "torch" or is_eager_cpu:
        targets = validate_targets(targets, class_count)
        _check_match_range("match", match, targets)
        _check_match_range("box_match", box_match, targets)
    labels, target_boxes, counts = targets
    inputs = labels, target_boxes.detach(), match, box_match
    if backend == "torch":
        normalizers = reference.compute_normalizers(
            counts, match, box_match, groups, softmax_weight, get_accumulator_dtype(logits)
        )
    else:
        normalizers, is_valid = compute_normalizers(
            *inputs, counts, groups, softmax_weight, class_count, backend
        )
        assert_async(is_valid, _INVALID_TARGETS_MESSAGE)
    if across_ranks:
        normalizers = average_normalizer(normalizers)

    if backend != "torch":
        return forward(logits, boxes, *inputs, normalizers, *config, backend)
    compute_sums = cpu_impl.compute_sums if is_eager_cpu else reference.compute_sums
    sums = compute_sums(logits, boxes, *inputs, config)
    return reference.normalize_sums(sums, normalizers, config)


def _expand_match(name: str, match: Tensor, logits: Tensor) -> Tensor:
    """Check a match's metadata, and return it as [L, B, Q]."""
    if not isinstance(match, Tensor) or match.dtype != torch.int64:
        raise TypeError(f"{name} must be an int64 tensor, got {getattr(match, 'dtype', match)}")
    if match.device != logits.device:
        raise ValueError(f"{name} is on {match.device} but logits is on {logits.device}")
    shape = logits.shape[:3]
    if match.shape != (shape if match.ndim == 3 else shape[1:]):
        raise ValueError(
            f"{name} must be [L, B, Q] = {list(shape)} or [B, Q], got {list(match.shape)}"
        )
    return match if match.ndim == 3 else match.expand(shape)


def _check_match_range(name: str, match: Tensor | None, targets: TargetTensors) -> None:
    if match is not None:
        labels, _, counts = targets
        slot_count = labels.shape[1]
        check_range(name, match, -1, slot_count - 1)
        excess = match - counts[:, None]
        check_range(f"{name} minus its image's target count", excess, -1 - slot_count, -1)


@OP.custom_op("match", "box_match")
def compute_normalizers(
    labels: Tensor,
    target_boxes: Tensor,
    match: Tensor,
    box_match: Tensor | None,
    counts: Tensor,
    groups: int | None,
    no_object_weight: float | None,
    class_count: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Allocate the class and box normalizers [L, 2], and a flag that all inputs are in range."""
    normalizers = match.new_empty((match.shape[0], 2), dtype=torch.float32)
    return normalizers, match.new_empty((), dtype=torch.int32)


@OP.custom_op("logits", "boxes", "match", "box_match")
def forward(
    logits: Tensor,
    boxes: Tensor,
    labels: Tensor,
    target_boxes: Tensor,
    match: Tensor,
    box_match: Tensor | None,
    normalizers: Tensor,
    classification: str,
    class_weight: float,
    l1_weight: float,
    giou_weight: float,
    no_object_weight: float,
    alpha: float,
    gamma: float,
    backend: str,
) -> Tensor:
    """Allocate the terms [L, 4]."""
    return logits.new_empty((logits.shape[0], 4), dtype=torch.float32)


@OP.custom_op("grad_terms", "logits", "boxes", "match", "box_match")
def backward(
    grad_terms: Tensor,
    logits: Tensor,
    boxes: Tensor,
    labels: Tensor,
    target_boxes: Tensor,
    match: Tensor,
    box_match: Tensor | None,
    normalizers: Tensor,
    classification: str,
    class_weight: float,
    l1_weight: float,
    giou_weight: float,
    no_object_weight: float,
    alpha: float,
    gamma: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Allocate the gradients of `logits` and `boxes`."""
    return logits.new_empty(logits.shape), boxes.new_empty(boxes.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.options = inputs[7:]


def _backward(ctx: Any, grad_terms: Tensor) -> tuple[Tensor | None, ...]:
    gradients = backward(grad_terms, *ctx.saved_tensors, *ctx.options)
    return *gradients, *[None] * (5 + len(ctx.options))


forward.register_autograd(_setup_context, _backward)
