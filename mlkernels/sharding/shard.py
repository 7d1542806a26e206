"""`shard_classes` and `gather_labels`. They import DTensor when called, because that is slow."""

from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor, nn

from mlkernels.utils.collectives import gather_rows, get_shard_slices, validate_on_all_ranks
from mlkernels.utils.validation import check_range

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def shard_classes[Head: nn.Module](head: Head, mesh: "DeviceMesh") -> Head:
    """Split the classes of a head across ranks, which then exchange activations, not weights.

    `weight` and `bias` become DTensors with placement `Shard(0)`. Every rank must take part in
    each call of the head, with its own features. The logits are a DTensor `[global batch, N]`
    with placement `Shard(1)`, whose rows are in rank order. For a loss of the global batch, the
    gradients of `weight` and `bias` are complete, and the others are after DDP or FSDP2 has
    averaged them.

    Args:
        head: A `FusedMLDecoder` or a `LinearHead`. One on the meta device is allocated and
            initialized, each rank's rows alone. Otherwise the rows come from rank 0.
        mesh: A one-dimensional `DeviceMesh` of all ranks.

    Returns:
        `head`, modified in place, on the mesh's device.
    """
    from torch.distributed.tensor import Shard, distribute_tensor

    from mlkernels.sharding.heads import SHARDED_CLASSES
    from mlkernels.utils.dtensor import create_dtensor, get_local_slice

    _check_mesh(mesh)
    module: Any = head

    def validate() -> tuple[tuple[()], dict[str, Any]]:
        if type(head) not in SHARDED_CLASSES:
            raise TypeError(
                f"head must be a FusedMLDecoder or a LinearHead, got {type(head).__name__}"
            )
        class_count, weight = module.out_features, module.weight
        if get_shard_slices(class_count, mesh.size())[-1].start == class_count:
            raise ValueError(
                f"{class_count} classes leave the last of {mesh.size()} ranks without a class"
            )
        return (), module.get_constructor_arguments() | {
            "dtype": weight.dtype,
            "is_meta": weight.is_meta,
        }

    validate_on_all_ranks("shard_classes", mesh, validate)
    is_meta, rows = module.weight.is_meta, get_local_slice(module.out_features, mesh)
    for name in ("weight", "bias"):
        full = getattr(head, name)
        if is_meta:
            sharded: Tensor = create_dtensor(full.detach()[rows], mesh, 0, len(full))
        else:  # The clone lets the full tensor be freed.
            sharded = distribute_tensor(full.detach(), mesh, [Shard(0)]).clone()
        setattr(head, name, nn.Parameter(sharded, full.requires_grad))
    module.__class__ = SHARDED_CLASSES[type(head)]
    if not is_meta:
        return head.to(mesh.device_type)
    module.to_empty(device=mesh.device_type).reset_parameters()
    return head


def gather_labels(labels: Tensor, logits: Tensor, ignore_index: int = -100) -> Tensor:
    """Gather the class indices of the global batch, for cross-entropy under `loss_parallel`.

    Args:
        labels: The class indices [B] of this rank's images.
        logits: The result of a sharded head.
        ignore_index: The one index that may be out of range, as in `nn.CrossEntropyLoss`.

    Returns:
        int64 [global batch] on every rank, in the order of the rows of `logits`.
    """
    from mlkernels.utils.dtensor import check_label_counts, check_logits

    check_logits(logits)
    sharded: Any = logits

    def validate() -> tuple[tuple[int], dict[str, Any]]:
        if labels.ndim != 1 or labels.is_floating_point() or labels.device != logits.device:
            raise ValueError(
                f"labels must be class indices [B] on {logits.device}, "
                f"got {labels.dtype} {list(labels.shape)} on {labels.device}"
            )
        return (len(labels),), {}

    (batch_sizes,) = validate_on_all_ranks("gather_labels", sharded.device_mesh, validate)
    check_label_counts(batch_sizes, sharded)
    gathered = gather_rows(labels.long(), batch_sizes, sharded.device_mesh)
    # `loss_parallel` itself returns a wrong loss for an index that no rank holds.
    check_range("labels", gathered.masked_fill(gathered == ignore_index, 0), 0, logits.shape[1] - 1)
    return gathered


def _check_mesh(mesh: Any) -> None:
    """With fewer ranks, nothing would average the class weights' gradients over the replicas."""
    from torch.distributed.device_mesh import DeviceMesh

    if not (
        isinstance(mesh, DeviceMesh) and mesh.mesh.tolist() == list(range(dist.get_world_size()))
    ):
        raise ValueError(
            "mesh must be a one-dimensional DeviceMesh of all ranks, such as "
            f"init_device_mesh('cuda', (world_size,)); got {mesh!r}"
        )
