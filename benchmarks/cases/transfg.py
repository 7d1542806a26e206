"""`attention_rollout` and `TransFG` against the paper's method and a plain ViT."""

from copy import deepcopy
from functools import partial

import timm
import torch

from benchmarks.harness.case import MLKERNELS, Benchmark, Case
from benchmarks.harness.steps import (
    add_provider_without_onednn,
    count_gradient_bytes,
    make_inference_step,
    make_training_step,
)
from devtools.baselines.transfg import PaperTransFG, build_plain_vit, compute_full_rollout
from mlkernels import TransFG
from mlkernels.layers.vit.attention import compute_attention_and_lse
from mlkernels.ops import attention_rollout

ROLLOUT, INFERENCE, TRAINING = "Attention rollout", "TransFG inference", "TransFG training step"
PAPER, PLAIN_VIT, FULL_PRODUCT = "the paper's method", "plain ViT", "full product"
ROLLOUT_LABELS = ("12 heads, 1,370 tokens", "6 heads, 1,297 tokens")
PAPER_LABEL = "ViT-B, 448 px, batch 8"

_ARCHITECTURES = {
    "Ti": "vit_tiny_patch16_224",
    "S": "vit_small_patch16_224",
    "B": "vit_base_patch16_224",
}
_MODELS = {
    "gpu": [("B", 448, 8), ("Ti", 224, 8)],
    "cpu": [("Ti", 224, 1), ("S", 320, 1), ("Ti", 112, 3), ("B", 448, 1)],
    "smoke": [("Ti", 112, 1)],
}


def get_cases(suite):
    batch_size = 8 if suite == "gpu" else 1
    rollout_sizes = [(12, 1370, 64), (6, 1297, 64), (3, 197, 64), (5, 333, 40)]
    for sizes in [(2, 9, 16)] if suite == "smoke" else rollout_sizes:
        build = partial(build_rollout, (11, batch_size, *sizes))
        yield Case(ROLLOUT, "{} heads, {:,} tokens".format(*sizes), build)
    for token_count in () if suite == "smoke" else (625, 2500, 10_000):
        build = partial(build_rollout, (3, 1, 1, token_count, 64))
        label, sweep = f"tokens {token_count:,}", ("tokens", token_count)
        yield Case(f"{ROLLOUT}, scaling", label, build, sweep=sweep, is_long=True)
    options = {"depth": 2} if suite == "smoke" else {}
    for work, build in ((INFERENCE, build_inference), (TRAINING, build_training)):
        for sizes in _MODELS[suite]:
            label = "ViT-{}, {} px, batch {}".format(*sizes)
            is_long = suite == "cpu" and sizes[0] == "B"
            yield Case(work, label, partial(build, *sizes, **options), is_long=is_long)


def build_rollout(shape, setup):
    """`shape` is [layers, B, H, T, d]. The full product, cubic in T, stops at 2,500 tokens."""
    queries, keys = (list(torch.randn(shape, **setup.factory)) for _ in range(2))
    # TransFG gets each layer's logsumexp from its attention, which computes it in any case.
    layers = zip(queries, keys, strict=True)
    lse = [compute_attention_and_lse(q, k, k, 0.0, shape[4] ** -0.5)[1] for q, k in layers]
    providers = {
        MLKERNELS: make_inference_step(attention_rollout, queries, keys, lse=lse),
        f"{MLKERNELS} without lse": make_inference_step(attention_rollout, queries, keys),
    }
    if shape[3] <= 2500:
        providers[FULL_PRODUCT] = make_inference_step(compute_full_rollout, queries, keys)
    return Benchmark(add_provider_without_onednn(providers, setup))


def build_inference(size, image_size, batch_size, setup, **options):
    model, vit, images = _build_model(size, image_size, batch_size, setup, **options)
    modules = {
        MLKERNELS: model.for_inference(),
        PAPER: PaperTransFG(model).eval(),
        PLAIN_VIT: build_plain_vit(vit, model).eval(),
    }
    providers = {name: make_inference_step(module, images) for name, module in modules.items()}
    return Benchmark(add_provider_without_onednn(providers, setup), _make_checks(modules, images))


def build_training(size, image_size, batch_size, setup, **options):
    model, _, images = _build_model(size, image_size, batch_size, setup, **options)
    checkpointed = deepcopy(model, {id(p): p for p in model.parameters()})
    checkpointed.set_grad_checkpointing()
    modules = {
        MLKERNELS: model,
        f"{MLKERNELS} checkpointed": checkpointed,
        PAPER: PaperTransFG(model),
    }
    providers = {name: make_training_step(module, images) for name, module in modules.items()}
    checks = _make_checks(modules, images)
    return Benchmark(providers, checks, count_gradient_bytes(model), is_capturable=False)


def _build_model(size, image_size, batch_size, setup, **options):
    with setup.device:
        vit = timm.create_model(
            _ARCHITECTURES[size], img_size=image_size, num_classes=200, **options
        )
    images = torch.randn(batch_size, 3, image_size, image_size, **setup.factory)
    return TransFG(vit.to(setup.dtype), 200), vit, images


def _make_checks(modules, images):
    """Compare the rollout on a crop; the logits only in float32, where no near tie flips."""
    crop, model, paper = images[:, :, :112, :112], modules[MLKERNELS], modules[PAPER]
    count = 2 if images.dtype == torch.float32 else 1
    return {
        MLKERNELS: make_inference_step(lambda: [model.parts(crop).rollout, model(crop)][:count]),
        PAPER: make_inference_step(lambda: [paper.encode(crop)[1], paper(crop)][:count]),
    }
