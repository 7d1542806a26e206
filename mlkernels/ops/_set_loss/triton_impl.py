"""Launch planners of `set_loss`."""

from typing import Any

from mlkernels.ops._common.launch import KernelLaunch, Launches
from mlkernels.ops._common.reduction import sum_partials
from mlkernels.ops._common.tensor_spec import TensorSpec
from mlkernels.ops._common.tiling import cdiv, get_block_size, get_maxnreg_options, get_stride_unit
from mlkernels.ops._set_loss import triton_kernels as kernels
from mlkernels.ops._set_loss.config import SetLossConfig

_BLOCK_Q = 32
_MAX_BLOCK_C = 32  # 80 and 91 classes fill 83% and 95% of three such blocks.


def compute_normalizers(
    labels: TensorSpec,
    target_boxes: TensorSpec,
    match: TensorSpec,
    box_match: TensorSpec | None,
    counts: TensorSpec,
    groups: int | None,
    no_object_weight: float | None,
    class_count: int,
    normalizers: TensorSpec,
    is_valid: TensorSpec,
) -> Launches:
    """Plan the launch that counts the matches and checks the targets."""
    yield KernelLaunch(
        kernels.set_loss_normalizers_kernel,
        1,
        labels,
        target_boxes,
        counts,
        match,
        box_match,
        normalizers,
        is_valid,
        *match.stride()[:2],
        *(match if box_match is None else box_match).stride()[:2],
        *match.shape,
        M=labels.shape[1],
        class_count=class_count,
        groups=groups,
        no_object_weight=no_object_weight,
        BLOCK_B=16,
        BLOCK_SIZE=128,
        num_warps=8,
        **get_maxnreg_options(match, 168),
    )


def forward(logits: TensorSpec, *arguments: Any) -> Launches:
    """Plan the forward pass. The arguments are those of `op.forward`, then its output."""
    *inputs, terms = arguments
    L, B, Q, _ = logits.shape
    partials = logits.new_workspace(B * cdiv(Q, _BLOCK_Q), L, 4)
    yield _build_launch(kernels.set_loss_fwd_kernel, [partials, L], logits, *inputs)
    yield from sum_partials(terms, partials)


def backward(grad_terms: TensorSpec, *arguments: Any) -> Launches:
    """Plan the backward pass. The arguments are those of `op.backward`, then its outputs."""
    *inputs, grad_logits, grad_boxes = arguments
    gradients = [grad_terms, grad_logits, grad_boxes, grad_terms.stride()[0]]
    yield _build_launch(kernels.set_loss_bwd_kernel, gradients, *inputs)


def _build_launch(
    kernel: Any,
    leading_arguments: list[Any],
    logits: TensorSpec,
    boxes: TensorSpec,
    labels: TensorSpec,
    target_boxes: TensorSpec,
    match: TensorSpec,
    box_match: TensorSpec | None,
    normalizers: TensorSpec,
    *options: Any,
) -> KernelLaunch:
    config = SetLossConfig(*options)
    L, B, Q, C = logits.shape
    logits_unit = get_stride_unit(*logits.stride()[:3])
    box_match = match if box_match is None else box_match
    return KernelLaunch(
        kernel,
        L * B * cdiv(Q, _BLOCK_Q),
        *leading_arguments,
        logits,
        boxes,
        labels,
        target_boxes,
        match,
        box_match,
        normalizers,
        *(stride // logits_unit for stride in logits.stride()[:3]),
        *boxes.stride()[:3],
        *match.stride()[:2],
        *box_match.stride()[:2],
        B=B,
        Q=Q,
        M=labels.shape[1],
        C=C,
        class_weight=config.class_weight,
        l1_weight=config.l1_weight,
        giou_weight=config.giou_weight,
        negative_weight=(
            config.no_object_weight
            if config.classification == "softmax"
            else config.negative_weight
        ),
        alpha=config.alpha,
        gamma=config.gamma,
        CLASSIFICATION=config.classification,
        LOGITS_UNIT=logits_unit,
        BLOCK_Q=_BLOCK_Q,
        BLOCK_C=get_block_size(C, _MAX_BLOCK_C),
        **get_maxnreg_options(logits, 168),
    )
