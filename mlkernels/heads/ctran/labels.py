"""Label states: their validation, their sampling for training, and the loss on unknown labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlkernels.utils.autocast import get_accumulator_dtype
from mlkernels.utils.distributed import all_reduce_mean
from mlkernels.utils.torch_private import assert_async
from mlkernels.utils.tracing import is_eager, is_jit_tracing, requires_aten
from mlkernels.utils.validation import check_range, check_shapes

UNKNOWN = -1
_KNOWN_VALUES = "-1 (unknown), 0 (absent) or 1 (present)"


def convert_known(known: Tensor | None, x: Tensor, num_labels: int) -> Tensor:
    """Check `known` [B, L] against the features `x`; return indices into the state embedding."""
    if known is None:
        return x.new_zeros(x.shape[0], num_labels, dtype=torch.int64)
    _check_label_shape("known", known, x, num_labels)
    if not known.dtype.is_signed:
        raise TypeError(f"known must have a signed dtype, for {_KNOWN_VALUES}; got {known.dtype}")
    if not requires_aten():
        is_valid = known == known.sign()
        if not (known.is_cpu and is_eager()):
            assert_async(is_valid.all(), f"known must hold {_KNOWN_VALUES}")
        elif not is_valid.all():
            raise ValueError(f"known must hold {_KNOWN_VALUES}, got {known[~is_valid][0].item()}")
    return known.long() - UNKNOWN


def convert_labels(labels: Tensor, x: Tensor, num_classes: int, num_labels: int) -> Tensor:
    """Check `labels` [B, num_classes] or [B, num_labels], and return them in float32."""
    _check_label_shape("labels", labels, x, num_classes, num_labels)
    targets = labels.float()
    check_range("labels", targets.masked_fill(targets == UNKNOWN, 0), 0, 1)
    return targets


def sample_states(targets: Tensor, num_classes: int, num_labels: int) -> Tensor:
    """Return states [B, L] that reveal up to 3/4 of the classes and any of the extra labels.

    A soft target, as from mixup, is neither absent nor present, and stays unknown.
    """
    is_revealed = _sample_subset_mask(targets[:, :num_classes], 3 * num_classes // 4)
    if extra_count := targets.shape[1] - num_classes:
        extra_mask = _sample_subset_mask(targets[:, num_classes:], extra_count)
        is_revealed = torch.cat([is_revealed, extra_mask], dim=1)
    hard_targets = targets.long()
    states = (hard_targets - UNKNOWN) * (is_revealed & (targets == hard_targets))
    missing_count = num_labels - targets.shape[1]
    return F.pad(states, (0, missing_count)) if missing_count else states


def compute_masked_loss(
    logits: Tensor, targets: Tensor, states: Tensor, across_ranks: bool
) -> Tensor:
    """Return the mean binary cross-entropy of the unknown classes, or zero if there is none.

    A target of -1 is excluded. With `across_ranks`, the remaining ones are counted over the default
    process group.
    """
    logits = logits.to(get_accumulator_dtype(logits))
    targets = targets[:, : logits.shape[1]].to(logits.dtype)
    loss_mask = ((states[:, : logits.shape[1]] == 0) & (targets != UNKNOWN)).to(logits.dtype)
    total = F.binary_cross_entropy_with_logits(logits, targets, loss_mask, reduction="sum")
    count = all_reduce_mean(loss_mask.sum()) if across_ranks else loss_mask.sum()
    return total / count.masked_fill(count == 0, 1)


def _sample_subset_mask(targets: Tensor, max_size: int) -> Tensor:
    """Return a mask of a random subset of each row, whose size is uniform from 0 to `max_size`."""
    sizes = torch.randint(max_size + 1, (targets.shape[0], 1), device=targets.device)
    return torch.rand_like(targets).argsort(dim=1) < sizes


def _check_label_shape(name: str, tensor: Tensor, x: Tensor, *column_counts: int) -> None:
    check_shapes("CTranHead", features=(x, " ".join("BChw"[: x.ndim])), **{name: (tensor, "B N")})
    if not is_jit_tracing() and tensor.shape[1] not in column_counts:
        expected = " or ".join([f"[B, {count}]" for count in sorted(set(column_counts))])
        raise ValueError(f"CTranHead: {name} must be {expected}, got {list(tensor.shape)}")
