"""A seeded instance of each head that runs kernels, with two batches.

A gradient jumps where a ReLU, an argmax or a matching changes its decision. These models keep
every decision far from a tie, so that rounding cannot cause a false failure.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mlkernels import YOLOS, ACEHead, CTranHead, FusedMLDecoder, TransFG, ZeroShotMLDecoder
from mlkernels.losses.box_targets import PaddedTargets


class Sizes(NamedTuple):
    """The sizes that the heads share."""

    batch_size: int
    in_features: int
    grid_size: int
    query_count: int
    embed_dim: int
    num_heads: int
    ffn_dim: int


# Kernels are specialized and selected by size, so a GPU gets the decoder that users train.
GPU_SIZES = Sizes(16, 256, 7, 100, 768, 8, 2048)
CPU_SIZES = Sizes(2, 16, 3, 10, 32, 2, 48)
_PATCH_SIZE = 4


class Batch(NamedTuple):
    """A head's features or images, and its labels."""

    x: Tensor
    labels: Any


type Model = tuple[nn.Module, list[Batch]]


def build_model(name: str, device: torch.device, **options: Any) -> Model:
    """Return the head `name` in float32 and training mode on the CPU, sized for `device`."""
    torch.manual_seed(0)
    return MODEL_BUILDERS[name](GPU_SIZES if device.type == "cuda" else CPU_SIZES, **options)


def _build_ml_decoder(sizes: Sizes, dropout: float = 0.0) -> Model:
    G, options = sizes.query_count, _get_decoder_options(sizes, dropout)
    head = FusedMLDecoder(sizes.in_features, 10 * G - 3, num_groups=G, **options)
    return _randomize(head), _build_multi_label_batches(sizes, 10 * G - 3)


def _build_zero_shot(sizes: Sizes) -> Model:
    options: dict[str, Any] = _get_decoder_options(sizes, 0.0)
    options |= {"query_noise": 0.0, "num_random_queries": 0}
    vectors = _generate_exact_values(sizes.query_count, 32)
    head = ZeroShotMLDecoder(sizes.in_features, word_vectors=vectors, **options)
    return _randomize(head), _build_multi_label_batches(sizes, sizes.query_count)


def _build_ctran(sizes: Sizes) -> Model:
    options: dict[str, Any] = {"embed_dim": sizes.embed_dim, "num_heads": sizes.num_heads}
    head = CTranHead(sizes.in_features, sizes.query_count, num_layers=1, dropout=0.0, **options)
    return _randomize(head), _build_multi_label_batches(sizes, sizes.query_count)


def _build_ace(sizes: Sizes) -> Model:
    C, N = sizes.in_features, sizes.query_count
    head = ACEHead(C, range(1, N + 1), expert=partial(nn.Linear, C, C))
    shape = sizes.batch_size, sizes.grid_size, C
    return _randomize(head), _build_batches(shape, lambda x: torch.randint(N, (len(x),)))


def _build_transfg(sizes: Sizes) -> Model:
    (vit, shape), N = _build_vit(sizes), sizes.query_count
    options: Any = {"selection": "top_k", "num_parts": sizes.grid_size**2}  # Every patch.
    head = TransFG(vit, N, stride=_PATCH_SIZE, margin=0.0, **options)
    return _randomize(head), _build_batches(shape, lambda x: torch.randint(N, (len(x),)))


def _build_yolos(sizes: Sizes) -> Model:
    (vit, shape), N = _build_vit(sizes), sizes.query_count
    head: Any = YOLOS(vit, N, num_det_tokens=5)
    # Without the ReLUs of the original layers, which run no kernel of this package.
    head.class_embed, head.bbox_embed = nn.Linear(vit.embed_dim, N + 1), nn.Linear(vit.embed_dim, 4)

    @torch.no_grad()
    def build_targets(images: Tensor) -> PaddedTargets:
        """Each target is a prediction, shifted by less than half of its size."""
        logits, boxes = (output[:, 1:4] for output in head(images))
        centers, box_sizes = boxes.chunk(2, 2)
        boxes = torch.cat([centers + 0.2 * box_sizes, 0.9 * box_sizes], 2)
        return PaddedTargets(logits[..., :N].argmax(2), boxes, torch.arange(len(images)) % 3 + 1)

    return _randomize(head), _build_batches(shape, build_targets)


def _get_decoder_options(sizes: Sizes, dropout: float) -> dict[str, Any]:
    names = "embed_dim", "num_heads", "ffn_dim"
    return {name: getattr(sizes, name) for name in names} | {"dropout": dropout}


def _build_vit(sizes: Sizes) -> tuple[Any, tuple[int, ...]]:
    """Return a ViT, and the shape of a batch of its images."""
    from timm.models.vision_transformer import VisionTransformer

    image_size, embed_dim = _PATCH_SIZE * sizes.grid_size, min(sizes.embed_dim, 128)
    vit = VisionTransformer(image_size, _PATCH_SIZE, embed_dim=embed_dim, depth=3, num_heads=2)
    return vit, (sizes.batch_size, 3, image_size, image_size)


def _build_multi_label_batches(sizes: Sizes, class_count: int) -> list[Batch]:
    shape = sizes.batch_size, sizes.in_features, sizes.grid_size, sizes.grid_size
    return _build_batches(shape, lambda x: (torch.rand(len(x), class_count) < 0.3).float())


def _build_batches(shape: tuple[int, ...], build_labels: Callable[[Tensor], Any]) -> list[Batch]:
    return [Batch(x, build_labels(x)) for x in _generate_exact_values(2, *shape)]


def _generate_exact_values(*shape: int) -> Tensor:
    """Return normal samples whose dot products with `_randomize`'s weights are exact in float32."""
    return torch.randn(shape).mul(16).round() / 16


@torch.no_grad()
def _randomize(head: nn.Module) -> nn.Module:
    """Give each parameter random values that are exact in every dtype."""
    for name, parameter in head.named_parameters():
        values = torch.randn_like(parameter)
        if parameter.ndim == 1:
            values = parameter + 0.1 * values
        elif parameter.ndim != 3:  # Not a ViT's token or position table.
            values *= parameter[0].numel() ** -0.5
        if name.endswith("linear1.weight"):
            values /= 4
        elif name.endswith("linear1.bias"):  # The ReLU's input is six standard deviations from 0.
            values = 1.5 * torch.randn_like(parameter).sign()
        parameter.copy_((values.mul(512).round() / 512).bfloat16())
    return head


MODEL_BUILDERS: dict[str, Callable[..., Model]] = {
    "FusedMLDecoder": _build_ml_decoder,
    "ZeroShotMLDecoder": _build_zero_shot,
    "CTranHead": _build_ctran,
    "ACEHead": _build_ace,
    "TransFG": _build_transfg,
    "YOLOS": _build_yolos,
}
