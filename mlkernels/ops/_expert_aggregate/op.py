"""`expert_aggregate`: validation, dispatch and autograd."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mlkernels.ops._common.dispatch import OpDispatcher
from mlkernels.ops._expert_aggregate import reference
from mlkernels.utils.autocast import cast_for_autocast
from mlkernels.utils.experts import get_unsupported_reason, validate_starts
from mlkernels.utils.validation import check_floating, check_shapes, check_size

OP = OpDispatcher("expert_aggregate", "triton", "cuda", needs_tensor_cores=True)


def expert_aggregate(
    features: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, starts: Sequence[int]
) -> Tensor:
    """Average each class's scaled logit over the experts that cover the class.

    Args:
        features: `[B, E, D]`.
        weight: `[E, N, D]`. An expert's entries before its start are not read, here or below.
        bias: `[E, N]`.
        scale: `[E, N]`.
        starts: E Python ints that ascend from 0. Expert e covers the classes from `starts[e]` on.

    Returns:
        `[B, N]`: the mean over the experts e with `starts[e] <= c` of
        `scale[e, c] * (features[b, e] @ weight[e, c] + bias[e, c])`.
    """
    check_shapes(
        OP.name,
        features=(features, "B E D"),
        weight=(weight, "E N D"),
        bias=(bias, "E N"),
        scale=(scale, "E N"),
    )
    features, weight, bias, scale = cast_for_autocast(features, weight, bias, scale)
    check_floating(OP.name, features=features, weight=weight, bias=bias, scale=scale)
    (B, E, D), N = features.shape, weight.shape[1]
    check_size("expert_aggregate: the class count N", N)
    check_size("expert_aggregate: the feature count D", D)
    starts = validate_starts(OP.name, starts, E, N)
    backend = OP.select_backend(features, get_unsupported_reason(starts), sizes=(B, E, N, D))
    if backend == "torch":
        return reference.expert_aggregate(features, weight, bias, scale, starts)
    return forward(features, weight, bias, scale, starts, backend)


@OP.custom_op()
def forward(
    features: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, starts: list[int], backend: str
) -> Tensor:
    """Allocate the logits."""
    return features.new_empty((features.shape[0], weight.shape[1]))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.starts, _ = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    features, weight, bias, scale = ctx.saved_tensors
    return *reference.compute_gradients(grad, features, weight, bias, scale, ctx.starts), None, None


forward.register_autograd(_setup_context, _backward)
