"""`asymmetric_loss`: checks, dispatch and autograd."""

from typing import Any

import torch
from torch import Tensor

from mlkernels.ops._asymmetric_loss import cpu_impl, reference
from mlkernels.ops._asymmetric_loss.config import (
    AsymmetricLossConfig,
    build_asymmetric_loss_config,
    get_divisor,
)
from mlkernels.ops._common.dispatch import OpDispatcher
from mlkernels.utils.positives import Positives, pad_positives
from mlkernels.utils.tracing import is_eager
from mlkernels.utils.validation import MAX_SIZE, check_floating, check_range, check_shapes

OP = OpDispatcher("asymmetric_loss", "triton")


def asymmetric_loss(
    logits: Tensor,
    targets: Tensor | None = None,
    *,
    positives: Positives | None = None,
    gamma_neg: float = 4,
    gamma_pos: float = 1,
    clip: float | None = 0.05,
    eps: float = 1e-8,
    disable_torch_grad_focal_loss: bool = False,
    smoothing: float = 0.0,
    reduction: str = "batchmean",
    weight: Tensor | None = None,
    pos_weight: Tensor | float | None = None,
    ignore_index: int | None = None,
) -> Tensor:
    """Compute the asymmetric loss. `AsymmetricLoss` describes the options.

    Args:
        logits: [..., N].
        targets: Float, integer or bool targets of the same shape.
        positives: In place of `targets`: class indices [..., K], padded with -1, or a list of
            indices for each sample.
        gamma_neg: The focusing exponent of negatives.
        gamma_pos: The focusing exponent of positives.
        clip: The probability margin of negatives.
        eps: The minimum probability in a logarithm.
        disable_torch_grad_focal_loss: Treat the focal weight as a constant in the backward pass.
        smoothing: Label smoothing towards 0.5.
        reduction: "batchmean", "sum", "mean" or "none".
        weight: A factor on each class's loss, [N].
        pos_weight: A factor on the positive term: a number, or [N].
        ignore_index: A target value that marks an element as unlabeled.

    Returns:
        The loss in at least float32: a scalar, or the shape of `logits` for "none".
    """
    config = build_asymmetric_loss_config(
        gamma_neg,
        gamma_pos,
        clip,
        eps,
        smoothing,
        disable_torch_grad_focal_loss,
        ignore_index,
        reduction,
    )
    if (targets is None) == (positives is None):
        raise TypeError("asymmetric_loss takes either targets [B, N] or positives= [B, K]")
    if positives is not None:
        positives = pad_positives(positives, getattr(logits, "device", "cpu"))
    if not isinstance(logits, Tensor) or logits.ndim == 2:
        return _compute_matrix_loss(logits, targets, positives, weight, pos_weight, config)

    targets = _flatten_labels("targets", targets, logits, logits.shape)
    positives = _flatten_labels("positives", positives, logits, logits.shape[:-1])
    if reduction == "batchmean":  # As in timm, the divisor is the size of the first dimension.
        config = AsymmetricLossConfig(*config[:-1], "sum")
    loss = _compute_matrix_loss(_to_matrix(logits), targets, positives, weight, pos_weight, config)
    if reduction == "none":
        return loss.reshape(logits.shape)
    return loss / get_divisor(reduction, logits) if reduction == "batchmean" else loss


def _compute_matrix_loss(
    logits: Tensor,
    targets: Tensor | None,
    positives: Tensor | None,
    weight: Tensor | float | None,
    pos_weight: Tensor | float | None,
    config: AsymmetricLossConfig,
) -> Tensor:
    """Return the loss of logits [B, N]."""
    _check_inputs(logits, targets, positives)
    weight = None if weight is None else _convert_weight("weight", weight, logits)
    pos_weight = None if pos_weight is None else _convert_weight("pos_weight", pos_weight, logits)
    has_learned_weights = (weight is not None and weight.requires_grad) or (
        pos_weight is not None and pos_weight.requires_grad
    )
    unsupported_reason = "the class weights require gradients" if has_learned_weights else None
    backend = OP.select_backend(logits, unsupported_reason, logits.shape)
    gathered = None
    if (
        backend == "torch"
        and not has_learned_weights
        and cpu_impl.should_use_chunks(logits, config)
    ):
        gathered = cpu_impl.find_nonzero_targets(targets, positives, logits.shape[1])
    if backend == "torch" or logits.is_cpu:  # On a GPU the kernel returns NaN for invalid labels.
        labels = targets if gathered is None else gathered[1]
        _check_labels(labels, positives, logits.shape[1], config.ignore_index)

    labeled_count = None
    if config.reduction == "mean" and targets is not None and config.ignore_index is not None:
        labeled_count = (targets.float() != config.ignore_index).sum().clamp(min=1)
        config = AsymmetricLossConfig(*config[:-1], "sum")
    if backend != "torch":
        loss = forward(logits, targets, positives, weight, pos_weight, *config, backend)
    elif gathered is not None:
        loss = cpu_impl.sum_losses(logits, *gathered, weight, pos_weight, config)
        loss = loss / get_divisor(config.reduction, logits)
    else:
        if positives is not None:
            targets = reference.convert_to_multi_hot(positives, logits.shape[1])
        assert targets is not None
        loss = reference.compute_losses(logits, targets, weight, pos_weight, config)
        if config.reduction != "none":
            loss = loss.sum() / get_divisor(config.reduction, logits)
    return loss if labeled_count is None else loss / labeled_count


def _to_matrix(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.reshape(1, tensor.numel())


def _flatten_labels(
    name: str, labels: Tensor | None, logits: Tensor, leading_shape: tuple[int, ...]
) -> Tensor | None:
    if not isinstance(labels, Tensor):
        return labels
    if labels.ndim != logits.ndim or labels.shape[: len(leading_shape)] != leading_shape:
        raise ValueError(
            f"asymmetric_loss: {name} {list(labels.shape)} does not match logits "
            f"{list(logits.shape)}; expected targets [..., N] or positives [..., K]"
        )
    return _to_matrix(labels)


def _convert_weight(name: str, weight: Tensor | float, logits: Tensor) -> Tensor:
    """Return [1] or [N] on the logits' device, without a blocking copy."""
    if not isinstance(weight, Tensor):
        return logits.new_full((1,), weight, dtype=torch.float32)
    if weight.numel() != 1:
        check_shapes(OP.name, logits=(logits, "B N"), **{name: (weight, "N")})
        return weight
    if weight.is_cpu and not logits.is_cpu and not weight.requires_grad and is_eager():
        # The module was not moved to the GPU. Unlike a copy, a fill can be in a CUDA graph.
        return logits.new_full((1,), weight.item(), dtype=torch.float32)
    return weight.to(logits.device, non_blocking=weight.is_cpu).reshape(1)


def _check_inputs(logits: Tensor, targets: Tensor | None, positives: Tensor | None) -> None:
    is_valid = (  # The usual call, which skips the slower checks that build messages.
        isinstance(logits, Tensor)
        and isinstance(targets, Tensor)
        and targets.shape == logits.shape
        and targets.device == logits.device
        and logits.is_floating_point()
    )
    if not is_valid:
        check_shapes(
            OP.name, logits=(logits, "B N"), targets=(targets, "B N"), positives=(positives, "B K")
        )
        check_floating(OP.name, logits=logits)
    if positives is not None and positives.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"positives must be int32 or int64 class indices, got {positives.dtype}")
    if logits.shape[1] > MAX_SIZE:
        raise ValueError(
            f"asymmetric_loss: the class count must be at most {MAX_SIZE:,}, got {logits.shape[1]}"
        )


def _check_labels(
    targets: Tensor | None, positives: Tensor | None, num_classes: int, ignore_index: int | None
) -> None:
    if positives is not None:
        check_range("positives (class indices, padded with -1)", positives, -1, num_classes - 1)
    elif targets is not None and targets.dtype != torch.bool:
        if ignore_index is not None:
            targets = targets.masked_fill(targets.float() == ignore_index, 0)
        check_range("targets (other than ignore_index)", targets, 0, 1)


@OP.custom_op()
def forward(
    logits: Tensor,
    targets: Tensor | None,
    positives: Tensor | None,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    gamma_neg: float,
    gamma_pos: float,
    clip: float,
    eps: float,
    smoothing: float,
    detach_focal_weight: bool,
    ignore_index: int | None,
    reduction: str,
    backend: str,
) -> Tensor:
    """Allocate the loss."""
    return logits.new_empty(logits.shape if reduction == "none" else (), dtype=torch.float32)


@OP.custom_op()
def backward(
    grad_loss: Tensor,
    logits: Tensor,
    targets: Tensor | None,
    positives: Tensor | None,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    gamma_neg: float,
    gamma_pos: float,
    clip: float,
    eps: float,
    smoothing: float,
    detach_focal_weight: bool,
    ignore_index: int | None,
    reduction: str,
    backend: str,
) -> Tensor:
    """Allocate the gradient of `logits`."""
    return logits.new_empty(logits.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
    return backward(grad_loss, *ctx.saved_tensors, *ctx.options), *[None] * (4 + len(ctx.options))


forward.register_autograd(_setup_context, _backward)
