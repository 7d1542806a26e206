"""What the losses of all transformers detectors share."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlkernels.losses.box_targets import PaddedTargets, Targets, pad_targets

type LossResult = tuple[Tensor, dict[str, Tensor], list[dict[str, Tensor]] | None]

# Some detectors forward their caller's keywords to the loss. These do not affect it.
_IGNORED_KEYWORDS = frozenset(
    ("num_items_in_batch", "output_attentions", "output_hidden_states", "return_dict")
)


class DetectorLoss(nn.Module):
    """A `loss_function` whose `forward` returns (loss, loss_dict, auxiliary_outputs).

    Args:
        across_ranks: See `replace_loss`.
        has_custom_forward: Whether a subclass overrides the model's `forward`.
    """

    # Whether transformers passes final predictions that equal the last of the stacked layers.
    stack_includes_final = True

    def __init__(self, across_ranks: bool = True, has_custom_forward: bool = False) -> None:
        super().__init__()
        self.across_ranks = across_ranks
        self.stack_includes_final = self.stack_includes_final and not has_custom_forward

    def check_config(self, config: Any) -> None:
        """Raise `ValueError` if the model's config has an unsupported option."""

    def join_layers(self, stacked: Tensor | None, final: Tensor) -> Tensor:
        """Return [L, B, ...] whose last layer is `final`; L is 1 if `stacked` is None."""
        if stacked is None:
            return final.unsqueeze(0)
        return stacked if self.stack_includes_final else torch.cat([stacked[:-1], final[None]])


def check_model_options(options: Mapping[str, Any]) -> None:
    """Raise for a keyword that could be the input of a loss term that is not computed here."""
    unknown = [
        k for k, value in options.items() if value is not None and k not in _IGNORED_KEYWORDS
    ]
    if unknown:
        raise TypeError(
            f"replace_loss got the unknown loss arguments {unknown}. If you passed them to the "
            "model, remove them. Otherwise this version of transformers computes a term that "
            "mlkernels lacks: upgrade mlkernels, or do not call replace_loss."
        )


def prepare_targets(labels: Targets, device: torch.device) -> PaddedTargets:
    """Return the `labels` argument of a model as padded targets."""
    return labels if isinstance(labels, PaddedTargets) else pad_targets(labels, device=device)


def build_loss_dict(terms: Mapping[str, Tensor], suffixes: Sequence[str]) -> dict[str, Tensor]:
    """Return `{name + suffixes[i]: terms[name][i]}`. A term may cover only the first layers."""
    return {
        name + suffix: value
        for name, values in terms.items()
        for suffix, value in zip(suffixes, values.unbind(), strict=False)
    }


def split_layers(count: int, **stacks: Tensor) -> list[dict[str, Tensor]]:
    """Return one dict for each of the first `count` layers of `stacks`."""
    layers = list(zip(*(stack.unbind() for stack in stacks.values()), strict=False))
    return [dict(zip(stacks, layer, strict=True)) for layer in layers[:count]]
