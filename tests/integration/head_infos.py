"""A small instance of every head, with inputs and labels, for the shared test suites."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn

import mlkernels
from devtools import DEVICE

CHANNEL_COUNT, CLASS_COUNT = 12, 7
DECODER_SIZES = {"embed_dim": 16, "num_heads": 2, "ffn_dim": 24}
CLASS_COUNTS = [5, 90, 20, 1, 40, 20, 2]


@dataclass(frozen=True)
class HeadInfo:
    head_class: type
    make: Callable  # (dropout, **factory) -> head
    shape: tuple[int, ...]
    labels: Callable  # batch -> labels
    constants: Callable = tuple  # () -> additional inputs, shared by all samples
    restore_options: Callable = dict

    def build(self, dropout=0.0, device=DEVICE, **factory):
        return self.make(dropout, device=device, **factory)

    def inputs(self, batch=3, device=DEVICE, dtype=torch.float32):
        tensors = torch.randn(batch, *self.shape), *self.constants()
        return tuple(t.to(device, dtype) for t in tensors)

    def restore(self, state):
        return self.head_class.from_state_dict(state, **self.restore_options())


class WithLoss(nn.Module):
    """`forward(labels, *inputs)` is the head's training loss."""

    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, labels, *inputs):
        if isinstance(self.head, mlkernels.FusedMLDecoder | mlkernels.OpenVocabularyHead):
            return mlkernels.AsymmetricLoss()(self.head(*inputs), labels)
        return self.head(*inputs, labels=labels).loss


def build_vit(dropout):
    return VisionTransformer(
        img_size=16,
        patch_size=4,
        embed_dim=16,
        depth=2,
        num_heads=2,
        mlp_ratio=1.5,
        proj_drop_rate=dropout,
    )


def build_expert(dropout=0.0):
    return nn.Sequential(nn.Linear(CHANNEL_COUNT, CHANNEL_COUNT), nn.ReLU(), nn.Dropout(dropout))


def make_multi_hot(batch, device=DEVICE):
    return (torch.rand(batch, CLASS_COUNT) < 0.4).float().to(device)


def make_class_ids(batch, device=DEVICE):
    """The second half of a batch has only the most frequent class."""
    ids = torch.tensor([3, 1, 6, 0])[torch.arange(batch) % 4]
    return ids.masked_fill(torch.arange(batch) >= (batch + 1) // 2, 1).to(device)


def make_boxes(batch, device=DEVICE):
    """The second half of a batch has no box."""
    counts = [1 + b % 3 if 2 * b < batch else 0 for b in range(batch)]
    return [
        {
            "labels": torch.randint(CLASS_COUNT, (count,)).to(device),
            "boxes": (0.2 + 0.4 * torch.rand(count, 4)).to(device),
        }
        for count in counts
    ]


HEAD_INFOS = {
    "ml_decoder": HeadInfo(
        mlkernels.FusedMLDecoder,
        lambda p, **f: mlkernels.FusedMLDecoder(
            CHANNEL_COUNT, CLASS_COUNT, num_groups=3, dropout=p, **DECODER_SIZES, **f
        ),
        (CHANNEL_COUNT, 2, 3),
        make_multi_hot,
    ),
    "zero_shot": HeadInfo(
        mlkernels.ZeroShotMLDecoder,
        lambda p, **f: mlkernels.ZeroShotMLDecoder(
            CHANNEL_COUNT,
            10,
            query_noise=p,
            num_random_queries=int(p > 0),
            dropout=p,
            **DECODER_SIZES,
            **f,
        ),
        (CHANNEL_COUNT, 2, 3),
        make_multi_hot,
        lambda: (torch.randn(CLASS_COUNT, 10, generator=torch.Generator().manual_seed(0)),),
    ),
    "open_vocabulary": HeadInfo(
        mlkernels.OpenVocabularyHead,
        lambda p, **f: mlkernels.OpenVocabularyHead(
            CHANNEL_COUNT, CLASS_COUNT, num_heads=2, ffn_dim=24, logit_scale=3.5, **f
        ),
        (6, CHANNEL_COUNT),
        make_multi_hot,
    ),
    "ctran": HeadInfo(
        mlkernels.CTranHead,
        lambda p, **f: mlkernels.CTranHead(
            CHANNEL_COUNT, CLASS_COUNT, embed_dim=16, num_layers=2, num_heads=2, dropout=p, **f
        ),
        (CHANNEL_COUNT, 2, 3),
        make_multi_hot,
    ),
    "ace": HeadInfo(
        mlkernels.ACEHead,
        lambda p, **f: mlkernels.ACEHead(
            CHANNEL_COUNT, CLASS_COUNTS, expert=lambda: build_expert(p), **f
        ),
        (6, CHANNEL_COUNT),
        make_class_ids,
        restore_options=lambda: {"expert": build_expert},
    ),
    "transfg": HeadInfo(
        mlkernels.TransFG,
        lambda p, **f: mlkernels.TransFG(
            build_vit(p), CLASS_COUNT, stride=3, across_ranks=True, **f
        ),
        (3, 16, 16),
        make_class_ids,
    ),
    "yolos": HeadInfo(
        mlkernels.YOLOS,
        lambda p, **f: mlkernels.YOLOS(
            build_vit(p), CLASS_COUNT, num_det_tokens=5, mid_size=16, **f
        ),
        (3, 12, 16),
        make_boxes,
    ),
}


def build_inference_model(head, inputs):
    """Return `for_inference()` with the constant inputs bound, and its remaining arguments."""
    return head.for_inference(*inputs[1:]), inputs[:1]


def get_logits(output):
    return getattr(output, "logits", output)


def get_gradients(module):
    return {name: p.grad for name, p in module.named_parameters() if p.requires_grad}
