"""Splitting a head's classes across ranks, and training the resulting mix of tensors."""

from mlkernels.sharding.shard import gather_labels, shard_classes
from mlkernels.sharding.training import (
    apply_ddp,
    clip_grad_norm_,
    get_sharded_parameters,
    split_param_groups,
)

__all__ = [
    "apply_ddp",
    "clip_grad_norm_",
    "gather_labels",
    "get_sharded_parameters",
    "shard_classes",
    "split_param_groups",
]
