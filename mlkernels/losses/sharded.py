"""The asymmetric loss of logits that are sharded by class."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from mlkernels.ops import asymmetric_loss
from mlkernels.utils.collectives import (
    gather_rows,
    get_shard_slices,
    scatter_columns,
    validate_on_all_ranks,
)
from mlkernels.utils.dtensor import (
    check_label_counts,
    check_logits,
    create_dtensor,
    get_local_slice,
)
from mlkernels.utils.positives import Positives, pad_positives
from mlkernels.utils.validation import check_range

_INVALID_INDEX = -2  # The GPU kernel returns NaN for it, as for any index out of range.


@torch.compiler.disable
def compute_sharded_loss(
    logits: DTensor,
    targets: Tensor | None,
    positives: Positives | None,
    reduction: str,
    **options: Any,
) -> Tensor:
    """Return the loss of the global batch on every rank, from each rank's own labels.

    `options` are those of `asymmetric_loss`. For "none" the result is sharded like `logits`.
    """
    check_logits(logits)
    mesh, (batch_size, class_count) = logits.device_mesh, logits.shape
    classes, ignore_index = get_local_slice(class_count, mesh), options["ignore_index"]
    labels: Any = None

    def validate() -> tuple[tuple[int, ...], dict[str, Any]]:
        nonlocal labels
        if (targets is None) == (positives is None):
            raise TypeError("AsymmetricLoss takes either targets [B, N] or positives= [B, K]")
        for name in ("weight", "pos_weight"):
            options[name] = _slice_class_weights(name, options[name], classes, class_count)
        if positives is None:
            labels = _validate_targets(targets, logits, ignore_index)
        else:
            labels = _validate_positives(positives, logits)
        name = "targets" if positives is None else "positives"
        return labels.shape, {name: labels.dtype, "reduction": reduction}

    batch_sizes, column_counts = validate_on_all_ranks("AsymmetricLoss", mesh, validate)
    check_label_counts(batch_sizes, logits)
    if positives is None:
        slices = get_shard_slices(class_count, mesh.size())
        options["targets"] = scatter_columns(labels, slices, batch_sizes, mesh)
    else:
        padded = F.pad(labels, (0, max(column_counts) - labels.shape[1]), value=-1)
        indices = gather_rows(padded, batch_sizes, mesh)
        is_local = (indices >= classes.start) & (indices < classes.stop)
        is_invalid = (indices < -1) | (indices >= class_count)
        local_indices = torch.where(is_local, indices - classes.start, -1)
        options["positives"] = local_indices.masked_fill(is_invalid, _INVALID_INDEX)

    if reduction == "none":
        losses = asymmetric_loss(logits.to_local(), reduction="none", **options)
        return create_dtensor(losses, mesh, 1, class_count)
    local_sum = asymmetric_loss(logits.to_local(), reduction="sum", **options)
    # The other ranks' terms do not depend on the local logits, so they are constants.
    loss = _all_reduce(local_sum.detach().clone(), mesh) + (local_sum - local_sum.detach())
    if reduction == "mean" and positives is None and ignore_index is not None:
        labeled_count = (options["targets"].float() != ignore_index).sum()
        return loss / _all_reduce(labeled_count, mesh).clamp(min=1)
    divisor = {"sum": 1, "batchmean": batch_size, "mean": batch_size * class_count}[reduction]
    return loss / max(divisor, 1)


def _all_reduce(tensor: Tensor, mesh: Any) -> Tensor:
    dist.all_reduce(tensor, group=mesh.get_group())
    return tensor


def _slice_class_weights(name: str, weights: Tensor | None, classes: slice, count: int) -> Any:
    if weights is not None and weights.requires_grad:
        raise ValueError(f"{name} must not require gradients when the logits are sharded")
    if weights is None or weights.numel() == 1:
        return weights
    if weights.shape != (count,):
        raise ValueError(f"{name} must have shape [{count}], got {list(weights.shape)}")
    return weights[classes]


def _check_labels(name: str, labels: Any, logits: Tensor) -> None:
    if not isinstance(labels, Tensor) or isinstance(labels, DTensor):
        raise TypeError(f"{name} must be this rank's plain tensor, got {type(labels).__name__}")
    if labels.ndim != 2 or labels.device != logits.device:
        raise ValueError(
            f"{name} must have two dimensions and be on {logits.device}, "
            f"got {list(labels.shape)} on {labels.device}"
        )


def _validate_targets(targets: Any, logits: Tensor, ignore_index: int | None) -> Tensor:
    _check_labels("targets", targets, logits)
    if targets.shape[1] != logits.shape[1]:
        raise ValueError(f"targets must be [B, {logits.shape[1]}], got {list(targets.shape)}")
    if targets.is_cpu and targets.dtype != torch.bool:
        known = targets if ignore_index is None else targets[targets.float() != ignore_index]
        check_range("targets (other than ignore_index)", known, 0, 1)
    return targets.detach()


def _validate_positives(positives: Positives, logits: Tensor) -> Tensor:
    indices = pad_positives(positives, logits.device)
    _check_labels("positives", indices, logits)
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"positives must be int32 or int64 class indices, got {indices.dtype}")
    if indices.is_cpu:
        check_range("positives (class indices, padded with -1)", indices, -1, logits.shape[1] - 1)
    return indices.long()
