"""The op calls that `mlkernels tune` measures. The first of each op has its most typical size."""

from dataclasses import dataclass, field
from typing import Any

import torch

from mlkernels.ops.samples import SampleInput, build_sample

# ML-Decoder runs these ops inside fused autograd functions, but only if all are on Triton.
# Without those, the host time of a training step grows by about this much.
_FUSION_SECONDS = 300e-6
_FUSED_OPS = ("add_layer_norm", "query_attention", "relu_dropout")


@dataclass(frozen=True)
class Workload:
    """One op at one size: the positional and keyword arguments of its sample builder."""

    op: str
    sizes: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)
    is_float32_only: bool = False
    has_backward_kernel: bool = True

    def build_sample(self, device: torch.device, dtype: torch.dtype) -> SampleInput:
        """Return the op's seeded inputs."""
        sample = build_sample(self.op, device, dtype, *self.sizes, **self.options)
        return sample.with_requires_grad() if self.has_backward_kernel else sample

    def get_penalty_seconds(self, backend: str) -> float:
        """Return the time that selecting `backend` costs outside the op."""
        return _FUSION_SECONDS if self.op in _FUSED_OPS and backend != "triton" else 0.0


# An entry applies within a factor of 4 of each size, so these cover batch sizes from 1 to 256.
_BATCH_SIZES = (64, 4)
_GROUP_LINEAR_SIZES = (
    (197, 9605, 768),
    (80, 80, 768),
    (100, 1000, 768),
    (502, 12_547, 1024),
    (2048, 2048, 768),
    (100, 100_000, 768),
)
_ATTENTION_SIZES = ((197, 49, 8, 96), (80, 196, 8, 96), (502, 196, 8, 128), (2048, 49, 8, 96))

WORKLOADS = [
    *(Workload("query_attention", (B, *sizes)) for B in _BATCH_SIZES for sizes in _ATTENTION_SIZES),
    *(Workload("group_linear", (B, *sizes)) for B in _BATCH_SIZES for sizes in _GROUP_LINEAR_SIZES),
    *(
        Workload("add_layer_norm", (M, 1, D))
        for M, D in ((12_608, 768), (788, 768), (131_072, 768), (32_128, 1024))
    ),
    Workload("relu_dropout", (12_608, 2048)),
    Workload("asymmetric_loss", (256, 9605), {"labels": "bool", "reduction": "batchmean"}),
    *(
        Workload("attention_rollout", sizes)
        for sizes in ((8, 3, 12, 1370, 64), (1, 3, 12, 1370, 64), (16, 3, 12, 197, 64))
    ),
    *(
        Workload("expert_aggregate", sizes, has_backward_kernel=False)
        for sizes in (
            (256, 3, 8142, 2048),
            (256, 3, 1000, 2048),
            (64, 3, 100, 512),
            (4, 3, 4096, 2048),
        )
    ),
    Workload("expert_loss", (256, 3, 8142)),
    Workload("expert_loss", (128, 3, 300)),
    Workload(
        "linear_assignment",
        (96, 20, 300),
        {"ragged": False, "has_planted_optimum": False},
        is_float32_only=True,
    ),
    Workload("matching_cost", (6, 16, 300, 91, 20), is_float32_only=True),
    Workload(
        "set_loss",
        (6, 16, 300, 91, 20),
        {"loss_index": 0, "max_pair_count": 20},
        is_float32_only=True,
    ),
]
