"""The asymmetric loss as a module."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mlkernels.ops import asymmetric_loss
from mlkernels.ops.options import build_asymmetric_loss_config
from mlkernels.utils.collectives import is_dtensor
from mlkernels.utils.positives import Positives


class AsymmetricLoss(nn.Module):
    """The asymmetric loss for multi-label classification (Ben-Baruch et al., arXiv:2009.14119).

    It has the arguments, defaults and values of timm's `AsymmetricLossMultiLabel`, and is
    computed in float32.

    Args:
        gamma_neg: The focusing exponent of negatives.
        gamma_pos: The focusing exponent of positives.
        clip: A negative with a probability below this has zero loss.
        eps: The minimum probability in a logarithm.
        disable_torch_grad_focal_loss: Treat the focal weight as a constant in the backward pass.
        smoothing: Label smoothing: a target y becomes `y * (1 - smoothing) + smoothing / 2`.
        reduction: "batchmean" (the sum divided by the first dimension's size), "sum", "mean"
            (over the elements that are not ignored) or "none".
        weight: A factor [N] on each class's loss.
        pos_weight: A factor on the positive term: one number, or [N].
        ignore_index: A target value, such as -1, that marks an element as unlabeled.
    """

    weight: Tensor | None
    pos_weight: Tensor | None

    def __init__(
        self,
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
    ) -> None:
        super().__init__()
        build_asymmetric_loss_config(  # Raises for invalid options.
            gamma_neg, gamma_pos, clip, eps, smoothing, False, ignore_index, reduction
        )
        self.gamma_neg, self.gamma_pos, self.clip, self.eps = gamma_neg, gamma_pos, clip, eps
        self.disable_torch_grad_focal_loss = disable_torch_grad_focal_loss
        self.smoothing, self.reduction, self.ignore_index = smoothing, reduction, ignore_index
        for name, value in (("weight", weight), ("pos_weight", pos_weight)):
            self.register_buffer(name, None if value is None else torch.as_tensor(value))

    def forward(
        self, logits: Tensor, targets: Tensor | None = None, *, positives: Positives | None = None
    ) -> Tensor:
        """Compute the loss.

        Args:
            logits: [..., N], usually [B, N]. For those of a sharded head, each rank passes the
                labels of its own images and gets the loss of the global batch.
            targets: Float, integer or bool targets of the same shape.
            positives: In place of `targets`: class indices [..., K], padded with -1, or a list of
                indices for each sample.

        Returns:
            The loss in at least float32: a scalar, or the shape of `logits` for "none".
        """
        compute_loss: Callable[..., Tensor] = asymmetric_loss
        if type(logits) is not Tensor and is_dtensor(logits):
            from mlkernels.losses.sharded import compute_sharded_loss as compute_loss

        return compute_loss(
            logits,
            targets,
            positives=positives,
            gamma_neg=self.gamma_neg,
            gamma_pos=self.gamma_pos,
            clip=self.clip,
            eps=self.eps,
            disable_torch_grad_focal_loss=self.disable_torch_grad_focal_loss,
            smoothing=self.smoothing,
            reduction=self.reduction,
            weight=self.weight,
            pos_weight=self.pos_weight,
            ignore_index=self.ignore_index,
        )
