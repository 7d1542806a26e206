"""The inference copy of the ACE head."""

from typing import Any

import torch
from torch import Tensor, nn

from mlkernels.heads.ace.expert import compute_rescaling_factors, pool_features
from mlkernels.heads.base import Head
from mlkernels.layers.features import check_features
from mlkernels.layers.frozen_linear import FrozenLinear
from mlkernels.layers.inference import InferenceModule, copy_for_inference
from mlkernels.ops import expert_aggregate
from mlkernels.utils.autocast import disable_autocast
from mlkernels.utils.experts import average_over_experts
from mlkernels.utils.torch_private import is_plain_module


class InferenceACEHead(InferenceModule, Head):
    """The result of `ACEHead.for_inference()`.

    Experts without blocks read the same features, so they are folded into one linear layer.
    """

    @torch.no_grad()
    def __init__(self, head: Any, class_ranks: Tensor) -> None:
        super().__init__()
        self.register_source(head)
        experts: list[Any] = list(copy_for_inference(head.experts))
        if not all(is_plain_module(e.classifier, (type(e.classifier),)) for e in experts):
            raise ValueError("for_inference() merges the experts' classifiers; remove their hooks")
        self.register_config(experts[0].scale.device, starts=head.starts)
        self.in_features, self.out_features = head.in_features, head.out_features
        self.starts, self.embed_dim = head.starts, experts[0].embed_dim
        class_ranks = class_ranks.to(experts[0].scale.device, copy=True)
        with disable_autocast(class_ranks):
            weights, biases = zip(*(e.get_weight_and_bias() for e in experts), strict=True)
            norms = [e.compute_weight_norm(s) for e, s in zip(experts, self.starts, strict=True)]
        weight, bias = torch.stack(weights), torch.stack(biases)
        scale = torch.stack([e.scale for e in experts]) * compute_rescaling_factors(norms)[:, None]

        self.folded: FrozenLinear | None = None
        if all(type(expert.block) is nn.Identity for expert in experts):
            self.folded = FrozenLinear(
                _fold_experts(weight, scale, self.starts)[class_ranks],
                _fold_experts(bias[..., None], scale, self.starts)[class_ranks, 0],
            )
        else:
            self.blocks = nn.ModuleList(expert.block for expert in experts)
            self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)
            self.scale = nn.Parameter(scale.to(weight.dtype))
            self.class_ranks = nn.Buffer(class_ranks)
        self.eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits [B, N], for the features that `ACEHead.forward` takes."""
        if (folded := self.folded) is not None:
            check_features(x, self.in_features, folded.weight)
            return folded(pool_features(x, self.in_features))
        weight = self.weight
        check_features(x, self.in_features, weight)
        features = torch.stack([pool_features(b(x), self.embed_dim) for b in self.blocks], 1)
        logits = expert_aggregate(features, weight, self.bias, self.scale, self.starts)
        return logits.index_select(1, self.class_ranks)


def _fold_experts(weight: Tensor, scale: Tensor, starts: tuple[int, ...]) -> Tensor:
    """Return [N, D]: the mean of the scaled `weight` [E, N, D] over each class's experts."""
    terms = [weight[e, start:].t() * scale[e, start:] for e, start in enumerate(starts)]
    return average_over_experts(terms, starts).t().to(weight.dtype).contiguous()
