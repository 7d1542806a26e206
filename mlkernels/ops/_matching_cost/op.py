"""`matching_cost` and `match_queries`: checks and dispatch."""

from typing import Any

import torch
from torch import Tensor

from mlkernels.ops._common.dispatch import OpDispatcher
from mlkernels.ops._detection.validation import TargetTensors, check_inputs, validate_targets
from mlkernels.ops._linear_assignment.op import solve_assignment
from mlkernels.ops._matching_cost import reference
from mlkernels.ops._matching_cost.config import MatchingCostConfig

OP = OpDispatcher("matching_cost", "triton")


def matching_cost(
    logits: Tensor,
    boxes: Tensor,
    targets: TargetTensors,
    *,
    groups: int = 1,
    use_softmax: bool = True,
    class_cost: float = 1.0,
    l1_cost: float = 5.0,
    giou_cost: float = 2.0,
    alpha: float = 0.25,
    gamma: float = 2.0,
) -> Tensor:
    """Compute the cost matrices of all images, decoder layers and query groups.

    Args:
        logits: Class logits [L, B, Q, C].
        boxes: Predicted boxes [L, B, Q, 4], as cxcywh.
        targets: Labels [B, M], boxes [B, M, 4] and counts [B], as in `PaddedTargets`.
        groups: The number of consecutive query groups, each of which has its own matrix.
        use_softmax: Whether the class term is minus the softmax probability of the target's
            class. Otherwise it is the sigmoid focal loss as a positive, minus that as a negative.
        class_cost: The factor on the class term.
        l1_cost: The factor on the L1 distance.
        giou_cost: The factor on 1 - GIoU.
        alpha: The focal term's weight of positives.
        gamma: The focal term's exponent.

    Returns:
        Costs [B, L, groups, Q / groups, M] in at least float32, without a gradient. Columns past
        an image's count are 0.
    """
    check_inputs(OP.name, logits, boxes, targets)
    _, _, query_count, class_count = logits.shape
    if type(groups) is not int or groups < 1 or query_count % groups:
        raise ValueError(f"groups must be a divisor of the {query_count} queries, got {groups!r}")
    factors = float(class_cost), float(l1_cost), float(giou_cost), float(alpha), float(gamma)
    config = MatchingCostConfig(groups, use_softmax, *factors)
    logits, boxes = logits.detach(), boxes.detach()
    labels, target_boxes, counts = targets
    backend = OP.select_backend(logits, sizes=(query_count, class_count))
    if backend != "torch":
        return forward(logits, boxes, labels, target_boxes.detach(), counts, *config, backend).mT
    cost = reference.matching_cost(logits, boxes, *validate_targets(targets, class_count), config)
    return cost.mT[..., : labels.shape[1]]


def match_queries(logits: Tensor, boxes: Tensor, targets: TargetTensors, **options: Any) -> Tensor:
    """Match queries to targets one to one, in each image, decoder layer and query group.

    Args:
        logits: Class logits [L, B, Q, C].
        boxes: Predicted boxes [L, B, Q, 4], as cxcywh.
        targets: Labels [B, M], boxes [B, M, 4] and counts [B], as in `PaddedTargets`.
        **options: The keyword arguments of `matching_cost`.

    Returns:
        int64 [L, B, Q]: the index of each query's target within its image, or -1.
    """
    cost = matching_cost(logits, boxes, targets, **options)
    match = solve_assignment(cost.flatten(0, 2), targets[2])
    layer_count, batch_size, query_count, _ = logits.shape
    return match.view(batch_size, layer_count, query_count).transpose(0, 1)


@OP.custom_op("logits", "boxes")
def forward(
    logits: Tensor,
    boxes: Tensor,
    labels: Tensor,
    target_boxes: Tensor,
    counts: Tensor,
    groups: int,
    use_softmax: bool,
    class_cost: float,
    l1_cost: float,
    giou_cost: float,
    alpha: float,
    gamma: float,
    backend: str,
) -> Tensor:
    """Allocate the transposed costs, which is the layout that the solver reads."""
    L, B, Q, _ = logits.shape
    return logits.new_empty((B, L, groups, labels.shape[1], Q // groups), dtype=torch.float32)
