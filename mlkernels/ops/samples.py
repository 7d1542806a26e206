"""Each op's sample inputs, for `mlkernels check`, `mlkernels tune`, the tests and the benchmarks.

A builder takes `random(*shape)`, which creates the differentiable tensors, and then sizes and
options, which have small defaults with B = 3. Its parameter `p` is a dropout probability.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mlkernels.ops._detection.validation import TargetTensors
from mlkernels.ops._set_loss.config import DEFAULT_ALPHA_GAMMA
from mlkernels.utils.torch_private import tree_leaves, tree_map_only

type Random = Callable[..., Tensor]


@dataclass
class SampleInput:
    """An op's arguments. The floating-point tensors in `args` are differentiated."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Tensor]:
        """The floating-point tensors in `args`."""
        return [t for t in tree_leaves(self.args) if torch.is_tensor(t) and t.is_floating_point()]

    def map(self, transform: Callable[[Tensor], Tensor]) -> "SampleInput":
        """Return a copy with `transform` applied to each of `inputs`."""
        return SampleInput(map_floating_point(transform, self.args), self.kwargs)

    def with_requires_grad(self, dtype: torch.dtype | None = None) -> "SampleInput":
        """Return a copy whose `inputs` are new autograd leaves, optionally cast to `dtype`."""
        return self.map(lambda t: t.detach().to(dtype or t.dtype).requires_grad_())

    def with_dropout(self, p: float) -> "SampleInput":
        """Return a copy with the dropout probability `p`, if the op has dropout."""
        overrides = dict.fromkeys(self.kwargs.keys() & {"p", "dropout_p"}, p)
        return SampleInput(self.args, self.kwargs | overrides)

    def __call__(self, function: Callable[..., Tensor]) -> Tensor:
        return function(*self.args, **self.kwargs)


def build_sample(
    op: str, device: torch.device, dtype: torch.dtype, *sizes: int, **options: Any
) -> SampleInput:
    """Seed PyTorch's generators, and return inputs of the op named `op`."""
    torch.manual_seed(0)
    builder = SAMPLE_BUILDERS[op]
    return builder(lambda *shape: torch.randn(shape, device=device).to(dtype), *sizes, **options)


def map_floating_point(transform: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Apply `transform` to each floating-point tensor in the nested containers `tree`."""
    return tree_map_only(Tensor, lambda t: transform(t) if t.is_floating_point() else t, tree)


def compute_lse(queries: Sequence[Tensor], keys: Sequence[Tensor]) -> list[Tensor]:
    """Return the `lse` argument of `attention_rollout`, at the default scale."""
    return [
        (q.double() @ k.double().mT * q.shape[3] ** -0.5).logsumexp(-1).float()
        for q, k in zip(queries, keys, strict=True)
    ]


def _build_add_layer_norm(
    random: Random, B: int = 3, G: int = 4, D: int = 24, residual: int = 0, p: float = 0.0
) -> SampleInput:
    shape = [(B, G, D), (G, D), (1, G, D)][residual]
    args = random(B, G, D), random(*shape), random(D), random(D)
    return SampleInput(args, {"eps": 1e-2, "dropout_p": p})


def _build_asymmetric_loss(
    random: Random,
    B: int = 3,
    N: int = 37,
    labels: str = "float",
    weighted: bool = False,
    **options: Any,
) -> SampleInput:
    logits = random(B, N)
    options.setdefault("reduction", "none")
    if weighted:
        options["weight"], options["pos_weight"] = torch.rand(2, N, device=logits.device) + 0.5
    if labels == "ids":  # With padding and a repeat.
        ids = torch.randint(-1, N, (B, 4), device=logits.device)
        options["positives"] = torch.cat([ids, ids[:, :1], torch.full_like(ids[:, :1], -1)], 1)
        return SampleInput((logits,), options)
    uniform = torch.rand(B, N, device=logits.device)
    is_positive = uniform < 0.2
    if labels == "partial":
        options |= {"targets": is_positive.long() - (uniform > 0.7).long(), "ignore_index": -1}
    elif labels == "soft":
        options["targets"] = uniform * is_positive
    else:
        dtypes = {"float": torch.float32, "int": torch.int64, "bool": torch.bool}
        options["targets"] = is_positive.to(dtypes[labels])
    return SampleInput((logits,), options)


def _build_attention_rollout(
    random: Random,
    B: int = 3,
    L: int = 2,
    H: int = 2,
    T: int = 7,
    d: int = 12,
    mean: bool = False,
    has_lse: bool = False,
    **options: Any,
) -> SampleInput:
    queries, keys = ([random(B, H, T, d) for _ in range(L)] for _ in range(2))
    if has_lse:
        options["lse"] = compute_lse(queries, keys)
    return SampleInput((queries, keys), {"heads": "mean" if mean else "each", **options})


def _build_expert_aggregate(
    random: Random, B: int = 3, E: int = 3, N: int = 20, D: int = 24, **options: Any
) -> SampleInput:
    tensors = random(B, E, D), random(E, N, D), random(E, N), random(E, N)
    return SampleInput(tensors, {"starts": tuple(e * N // E for e in range(E)), **options})


def _build_expert_loss(
    random: Random, B: int = 3, E: int = 3, N: int = 20, labels: str = "ids", **options: Any
) -> SampleInput:
    logits = random(B, E, N)
    ids = torch.randint(N, (B,), device=logits.device)
    ids[:1] = N - 1
    if labels in ("ids", "int32", "head"):
        targets = {"ids": ids, "int32": ids.int(), "head": ids % 2}[labels]
    else:
        one_hot = ids[:, None] == torch.arange(N, device=ids.device)
        mixed, smooth = 0.3 * one_hot + 0.7 * one_hot.roll(1, 0), 0.9 * one_hot + 0.1 / N
        targets = {"one-hot": one_hot, "mixed": mixed, "smooth": smooth}[labels]
    starts = tuple(e * N // E for e in range(E))
    return SampleInput((logits,), {"targets": targets, "starts": starts, **options})


def _build_group_linear(
    random: Random,
    B: int = 3,
    G: int = 3,
    N: int = 20,
    D: int = 24,
    bias: bool = True,
    group_size: int | None = None,
) -> SampleInput:
    tensors = random(B, G, D), random(N, D), random(N) if bias else None
    return SampleInput(tensors, {"group_size": group_size})


def _build_linear_assignment(
    random: Random,
    B: int = 3,
    Q: int = 7,
    M: int = 5,
    ragged: bool = True,
    has_planted_optimum: bool = True,
) -> SampleInput:
    """Rounding to half precision makes ties, unless one matching is given a much lower cost."""
    cost = random(B, M, Q).mT
    counts = torch.randint(0 if ragged else M, M + 1, (B,), device=cost.device)
    if has_planted_optimum and cost.numel() < 2**20:
        rows, columns = (torch.arange(n, device=cost.device) for n in (Q, M))
        optimal_column = (3 - rows[:, None]) % counts.clamp(min=max(Q, 1))[:, None, None]
        cost = cost - 10 * (optimal_column == columns).to(cost.dtype)
    return SampleInput((cost, counts if ragged else None))


def _build_detection_inputs(
    random: Random, L: int, B: int, Q: int, C: int, M: int, class_count: int
) -> tuple[Tensor, Tensor, TargetTensors]:
    """Return logits, boxes and padded targets whose padding is invalid.

    The target boxes stay in float32, so that no edge coincides with a predicted one: the
    gradients of L1 and GIoU are discontinuous there.
    """
    logits = random(L, B, Q, C)
    device = logits.device
    counts = (M - 2 * torch.arange(B, device=device)) % (M + 1)
    is_padding = torch.arange(M, device=device) >= counts[:, None]
    labels = torch.randint(class_count, (B, M), device=device).masked_fill(is_padding, -100)
    target_boxes = 0.1 + 0.8 * torch.rand(B, M, 4, device=device)
    target_boxes = target_boxes.masked_fill(is_padding[..., None], torch.nan)
    return logits, random(L, B, Q, 4).sigmoid(), (labels, target_boxes, counts)


def _build_matching_cost(
    random: Random,
    L: int = 2,
    B: int = 3,
    Q: int = 6,
    C: int = 5,
    M: int = 4,
    use_softmax: bool = True,
    **options: Any,
) -> SampleInput:
    logits, boxes, targets = _build_detection_inputs(random, L, B, Q, C, M, C)
    options = {"targets": targets, "groups": 1, "use_softmax": bool(use_softmax), **options}
    return SampleInput((logits, boxes), options)


def _build_query_attention(
    random: Random,
    B: int = 3,
    G: int = 5,
    S: int = 7,
    H: int = 2,
    d: int = 12,
    masked: bool = False,
    p: float = 0.0,
) -> SampleInput:
    q, mask = random(G, H, d), None
    if masked:  # The first sample has no real token, and the last has only its final one.
        mask = torch.rand(B, S, device=q.device) < 0.6
        mask[-1] = torch.arange(S, device=q.device) == S - 1
        mask[0] = False
    return SampleInput((q, random(B, S, H, d), random(B, S, H, d)), {"mask": mask, "dropout_p": p})


def _build_relu_dropout(random: Random, B: int = 3, D: int = 50, p: float = 0.0) -> SampleInput:
    return SampleInput((random(B, D),), {"p": p})


def _build_set_loss(
    random: Random,
    L: int = 2,
    B: int = 3,
    Q: int = 6,
    C: int = 5,
    M: int = 4,
    loss_index: int = 1,
    has_box_match: bool = False,
    max_pair_count: int | None = None,
    **options: Any,
) -> SampleInput:
    logits, boxes, targets = _build_detection_inputs(random, L, B, Q, C, M, C - 1)
    counts = targets[2][:, None]

    def sample_match(*shape: int) -> Tensor:
        match = torch.randint(1, 2**20, shape, device=counts.device) % (counts + 1) - 1
        match[..., max_pair_count or Q :] = -1
        return match

    options |= {
        "targets": targets,
        "match": sample_match(L, B, Q),
        "box_match": sample_match(B, Q) if has_box_match else None,
        "classification": list(DEFAULT_ALPHA_GAMMA)[loss_index],
    }
    return SampleInput((logits, boxes), options)


SAMPLE_BUILDERS: dict[str, Callable[..., SampleInput]] = {
    "add_layer_norm": _build_add_layer_norm,
    "asymmetric_loss": _build_asymmetric_loss,
    "attention_rollout": _build_attention_rollout,
    "expert_aggregate": _build_expert_aggregate,
    "expert_loss": _build_expert_loss,
    "group_linear": _build_group_linear,
    "linear_assignment": _build_linear_assignment,
    "matching_cost": _build_matching_cost,
    "query_attention": _build_query_attention,
    "relu_dropout": _build_relu_dropout,
    "set_loss": _build_set_loss,
}
