"""The classes that `shard_classes` gives to a head.

Each rank decodes its own images into one vector for each group of classes. An all-to-all sends
each vector to the ranks that hold classes of its group, which compute those logits for all images.
"""

from itertools import accumulate
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from mlkernels.heads.linear import LinearHead
from mlkernels.heads.ml_decoder.head import FusedMLDecoder
from mlkernels.layers.classifier import GroupClassifierMixin, compute_logits, compute_topk
from mlkernels.layers.features import as_tokens, check_features
from mlkernels.utils.autocast import cast_for_autocast, get_autocast_dtype
from mlkernels.utils.collectives import (
    gather_columns,
    get_shard_slices,
    scatter_columns,
    validate_on_all_ranks,
)
from mlkernels.utils.dtensor import create_dtensor, create_logits, get_local_slice
from mlkernels.utils.validation import check_shapes, check_token_mask

_ROWS_PER_SEED = 2**12


class ShardedHeadMixin(GroupClassifierMixin):
    """Precedes the head's own class in the MRO. All of its state is in the two DTensors."""

    weight: Any
    bias: Any

    @torch.compiler.disable
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the logits [global batch, N], sharded by class, for this rank's features."""
        mesh = self.weight.device_mesh
        batch_sizes = self._validate_call("forward", x, mask)
        logits = compute_logits(*self._exchange_groups(x, mask, batch_sizes))
        return create_logits(logits, mesh, self.out_features, batch_sizes)

    @torch.compiler.disable
    @torch.no_grad()
    def topk(self, x: Tensor, k: int, mask: Tensor | None = None) -> torch.return_types.topk:
        """Return the `k` largest logits of this rank's images, and their class indices."""
        mesh = self.weight.device_mesh
        batch_sizes = self._validate_call("topk", x, mask, k=k)
        counts = [min(k, classes.stop - classes.start) for classes in self._get_class_slices()]
        candidates = compute_topk(
            *self._exchange_groups(x, mask, batch_sizes), counts[mesh.get_local_rank()]
        )
        bounds = [0, *accumulate(counts)]
        slices = list(map(slice, bounds, bounds[1:]))
        values, indices = (gather_columns(t, slices, batch_sizes, mesh) for t in candidates)
        values, positions = values.topk(k)
        return torch.return_types.topk((values, indices.gather(1, positions)))

    def add_classes(self, count: int) -> NoReturn:
        _raise_unsupported("add_classes")

    def for_inference(self) -> NoReturn:
        _raise_unsupported("for_inference")

    def _get_class_slices(self) -> list[slice]:
        return get_shard_slices(self.out_features, self.weight.device_mesh.size())

    def _validate_call(self, name: str, x: Tensor, mask: Tensor | None, **extra: int) -> list[int]:
        """Validate the arguments of all ranks, and return their batch sizes."""

        def validate() -> tuple[tuple[int], dict[str, Any]]:
            # FSDP2's mixed precision casts the features, but not the parameters that it ignores.
            is_half = isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16)
            dtype = x.dtype if is_half else self.weight.dtype
            check_features(
                x, self.in_features, torch.empty(0, dtype=dtype, device=self.weight.device)
            )
            check_shapes(type(self).__name__, x=(as_tokens(x), "B S C"), mask=(mask, "B S"))
            check_token_mask(mask)
            if extra:
                self._check_k(**extra)
            # The backward pass communicates only if one of these needs a gradient.
            inputs = x, *(p for n, p in self.named_parameters() if n not in ("weight", "bias"))
            requires_grad = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
            dtype = get_autocast_dtype(x) or x.dtype
            return (len(x),), {"dtype": dtype, "requires_grad": requires_grad, **extra}

        return validate_on_all_ranks(f"head.{name}", self.weight.device_mesh, validate)[0]

    def _exchange_groups(
        self, x: Tensor, mask: Tensor | None, batch_sizes: list[int]
    ) -> tuple[Tensor, Tensor, Tensor, int, int]:
        """Return the arguments of `compute_logits` for all images and this rank's classes."""
        mesh, size = self.weight.device_mesh, self._get_group_size()
        class_slices = self._get_class_slices()
        # A group that straddles a boundary goes to the ranks on both sides.
        group_slices = [slice(c.start // size, -(-c.stop // size)) for c in class_slices]
        (h,) = cast_for_autocast(self._decode_groups(x, mask))
        h = _ScatterGroups.apply(h, group_slices, batch_sizes, mesh)
        weight, bias = self.weight.to_local(), self.bias.to_local()
        if get_autocast_dtype(h) is None:
            weight, bias = weight.to(h.dtype), bias.to(h.dtype)
        return h, weight, bias, size, class_slices[mesh.get_local_rank()].start

    @torch.no_grad()
    def _initialize_rows(self, parameter: DTensor) -> None:
        """Fill the local rows from U(-1 / sqrt(D), 1 / sqrt(D)), as the unsharded heads do.

        Each block of rows has its own seed. Ranks with equal seeds then get different rows, and
        the whole tensor does not depend on the number of ranks.
        """
        local, rows = parameter.to_local(), get_local_slice(len(parameter), parameter.device_mesh)
        if local.is_meta:
            return
        seed, bound = int(torch.randint(2**62, (), device="cpu")), self.weight.shape[1] ** -0.5
        block = local.new_empty(_ROWS_PER_SEED, *local.shape[1:])
        generator = torch.Generator(local.device)
        for start in range(rows.start - rows.start % len(block), rows.stop, len(block)):
            block.uniform_(-bound, bound, generator=generator.manual_seed(seed + start))
            values = block[max(rows.start - start, 0) : rows.stop - start]
            local.narrow(0, max(start - rows.start, 0), len(values)).copy_(values)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Also accept the `state_dict` of an unsharded head, of which each rank reads its rows."""
        for name, parameter in (("weight", self.weight), ("bias", self.bias)):
            full, mesh = state_dict.get(prefix + name), parameter.device_mesh
            if full is not None and not isinstance(full, DTensor) and full.shape == parameter.shape:
                local = full.detach()[get_local_slice(len(full), mesh)].clone()
                state_dict[prefix + name] = create_dtensor(local, mesh, 0, len(full))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class ShardedMLDecoder(ShardedHeadMixin, FusedMLDecoder):
    """A `FusedMLDecoder` after `shard_classes`."""

    def _initialize_classifier(self) -> None:
        self._initialize_rows(self.weight)
        nn.init.zeros_(self.bias)


class ShardedLinearHead(ShardedHeadMixin, LinearHead):
    """A `LinearHead` after `shard_classes`."""

    def reset_parameters(self) -> None:
        """Reinitialize this rank's rows."""
        self._initialize_rows(self.weight)
        self._initialize_rows(self.bias)

    def class_attention(self, x: Tensor, mask: Tensor | None = None) -> NoReturn:
        _raise_unsupported("class_attention")


SHARDED_CLASSES: dict[type, type] = {
    FusedMLDecoder: ShardedMLDecoder,
    LinearHead: ShardedLinearHead,
}


class _ScatterGroups(torch.autograd.Function):
    """`scatter_columns`, with the gradient times the world size, by which DDP and FSDP divide."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, *layout: Any) -> Tensor:
        ctx.layout = layout
        return scatter_columns(h, *layout)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slices, batch_sizes, mesh = ctx.layout
        return gather_columns(grad, slices, batch_sizes, mesh).mul_(mesh.size()), None, None, None


def _raise_unsupported(method: str) -> NoReturn:
    raise TypeError(
        f"a sharded head does not support {method}; call it before shard_classes, or on the "
        "result of save_pretrained and from_pretrained"
    )
