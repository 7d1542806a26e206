"""A head's last layers, into which calibration and logit adjustment are folded.

With them in the weights, every consumer of a saved model computes the same probabilities.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mlkernels import ACEHead, CTranHead, FusedMLDecoder
from mlkernels.heads.blend import BlendedHead
from mlkernels.heads.concatenated import ConcatenatedHead
from mlkernels.heads.linear import LinearHead

# Each logit is `weight[c] @ hidden + bias[c]`. A subclass may apply a function after that.
_AFFINE_TYPES = (nn.Linear, LinearHead, FusedMLDecoder, CTranHead)


def iter_output_layers(head: nn.Module, start: int = 0) -> Iterator[tuple[Any, int]]:
    """Yield each module whose outputs `head` averages or concatenates, and its first class."""
    if isinstance(head, BlendedHead | ConcatenatedHead):
        offset = head.first.out_features if isinstance(head, ConcatenatedHead) else 0
        yield from iter_output_layers(head.first, start)
        yield from iter_output_layers(head.second, start + offset)
    elif type(head) is nn.Sequential:
        yield from iter_output_layers(head[-1], start)
    else:
        yield head, start


def supports_rescaling(head: nn.Module) -> bool:
    """Return whether `rescale_logits` accepts `head`."""
    return all(
        hasattr(layer, "rescale_logits")
        or type(layer) in (ACEHead, nn.ModuleList)
        or (type(layer) in _AFFINE_TYPES and layer.bias is not None)
        for layer, _ in iter_output_layers(head)
    )


@torch.no_grad()
def rescale_logits(head: nn.Module, scale: Tensor, bias: Tensor) -> None:
    """Change the weights of `head` so that it computes `scale * logits + bias`.

    Args:
        head: A built-in head, or one with a `rescale_logits(scale, bias)` method.
        scale: Positive factors `[N]`.
        bias: Offsets `[N]`.
    """
    for layer, start in iter_output_layers(head):
        if hasattr(layer, "rescale_logits"):
            layer.rescale_logits(scale[start:], bias[start:])
        elif isinstance(layer, ACEHead):
            _rescale_experts(layer, scale[start:], bias[start:])
        elif isinstance(layer, nn.ModuleList):  # The averaged classifiers of the `stock` recipe.
            for module in layer.modules():
                if isinstance(module, nn.Linear | nn.Conv2d):
                    _rescale_rows(module, scale, bias)
        else:
            _rescale_rows(layer, scale[start:], bias[start:])


def _rescale_rows(layer: Any, scale: Tensor, bias: Tensor) -> None:
    scale, bias = (values[: len(layer.bias)].to(layer.bias) for values in (scale, bias))
    layer.weight.movedim(0, -1).mul_(scale)
    layer.bias.mul_(scale).add_(bias)


def _rescale_experts(head: Any, scale: Tensor, bias: Tensor) -> None:
    order = torch.tensor(head.class_counts).argsort(descending=True, stable=True)
    for expert in head.experts:  # Their classes are in order of frequency.
        expert.scale.mul_(scale[order].to(expert.scale))
    # The first expert covers every class, and enters the mean over experts without a factor.
    first = head.experts[0]
    expert_counts = (torch.arange(len(order)) >= torch.tensor(head.starts)[:, None]).sum(0)
    first.classifier.bias.add_((bias[order] * expert_counts).to(first.scale) / first.scale)
