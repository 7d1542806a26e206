"""The public calls that have no baseline, at a small, a large and an odd size."""

import subprocess
import sys
import tempfile
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import timm
import torch

import mlkernels
from benchmarks.harness.case import MLKERNELS, Benchmark, Case
from benchmarks.harness.steps import make_inference_step, make_training_step
from devtools.baselines.detectors import make_targets
from devtools.baselines.yolos import build_transformers_yolos

OTHER_CALLS, NEW_PROCESS = "Other calls", "New process"


class Sizes(NamedTuple):
    num_classes: int
    in_features: int
    feature_size: int
    batch_size: int
    backbone: str

    @property
    def image_size(self):
        return 16 * self.feature_size + 32


_SIZES = {
    "small": Sizes(3, 64, 2, 1, "test_resnet"),
    "large": Sizes(2000, 512, 14, 2, "resnet50"),
    "odd": Sizes(77, 440, 5, 3, "resnet10t"),
}
_FIRST_CALLS = """
import torch, mlkernels
head = mlkernels.FusedMLDecoder(2048, 1000, device={0!r})
x = torch.randn(1, 2048, 7, 7, device={0!r})
head.for_inference()(x), head(x).sum().backward()
"""


def get_cases(suite):
    is_long = suite != "smoke"
    for name, build in _BUILDERS.items():
        for label in ["small"] if suite == "smoke" else _SIZES:
            build_case = partial(_build_benchmark, build, _SIZES[label])
            yield Case(OTHER_CALLS, f"{name}, {label}", build_case, is_long=is_long)
    if suite != "smoke":
        scripts = {"import torch": "import torch", "import mlkernels": "import mlkernels"}
        for label, script in (scripts | {"ML-Decoder's first calls": _FIRST_CALLS}).items():
            yield Case(NEW_PROCESS, label, partial(_build_process, script), is_long=is_long)


def _build_benchmark(build, sizes, setup):
    return Benchmark({MLKERNELS: build(sizes, setup)}, checks={}, is_capturable=False)


def _build_process(script, setup):
    command = [sys.executable, "-c", script.format(str(setup.device))]
    call = partial(subprocess.run, command, check=True)
    return Benchmark({MLKERNELS: call}, checks={}, is_capturable=False)


def _make_features(sizes, setup):
    shape = sizes.batch_size, sizes.in_features, sizes.feature_size, sizes.feature_size
    return torch.randn(shape, **setup.factory)


def _make_images(sizes, setup):
    return torch.randn(sizes.batch_size, 3, sizes.image_size, sizes.image_size, **setup.factory)


def _make_head(cls, sizes, setup):
    return cls(sizes.in_features, sizes.num_classes, **setup.factory)


def _make_backbone(sizes, setup):
    return timm.create_model(sizes.backbone).to(**setup.factory)


def _make_detector(sizes, setup):
    layer_count = 12 if sizes == _SIZES["large"] else 2
    return build_transformers_yolos("tiny", num_hidden_layers=layer_count).to(**setup.factory)


def _make_targets(sizes, setup):
    return make_targets([sizes.feature_size] * sizes.batch_size, 91, setup.device)


def _build_class_attention(cls, sizes, setup):
    head = _make_head(cls, sizes, setup).eval()
    return make_inference_step(head.class_attention, _make_features(sizes, setup))


def _build_zero_shot_attention(sizes, setup):
    head = mlkernels.ZeroShotMLDecoder(sizes.in_features, 300, **setup.factory).eval()
    word_vectors = torch.randn(sizes.num_classes, 300, **setup.factory)
    return make_inference_step(head.class_attention, _make_features(sizes, setup), word_vectors)


def _build_linear_head(sizes, setup):
    head = _make_head(mlkernels.LinearHead, sizes, setup)
    return make_training_step(head, _make_features(sizes, setup))


def _build_blended_head(sizes, setup):
    classes = mlkernels.LinearHead, mlkernels.FusedMLDecoder
    head = mlkernels.BlendedHead(*(_make_head(cls, sizes, setup) for cls in classes))
    return make_inference_step(head.for_inference(), _make_features(sizes, setup))


def _build_for_inference(sizes, setup):
    return partial(mlkernels.for_inference, _make_head(mlkernels.FusedMLDecoder, sizes, setup))


def _build_add_classes(sizes, setup):
    head = _make_head(mlkernels.FusedMLDecoder, sizes, setup)
    return lambda: mlkernels.add_classes(deepcopy(head), 5)


def _build_replace_head(sizes, setup):
    model = _make_backbone(sizes, setup)
    return lambda: mlkernels.replace_head(deepcopy(model), sizes.num_classes)


def _build_add_experts(sizes, setup):
    model, counts = _make_backbone(sizes, setup), range(sizes.num_classes, 0, -1)
    return lambda: mlkernels.add_experts(deepcopy(model), list(counts))


def _build_replace_loss(sizes, setup):
    model = _make_detector(sizes, setup)
    return lambda: mlkernels.replace_loss(deepcopy(model))


def _build_storage(function, sizes, setup):
    model = mlkernels.replace_head(_make_backbone(sizes, setup), sizes.num_classes)
    directory = tempfile.TemporaryDirectory()  # It lives as long as the returned function.
    mlkernels.save_pretrained(model, directory.name)
    if function is mlkernels.save_pretrained:
        return lambda: function(model, directory.name, overwrite=True)
    return lambda: function(directory.name)


def _build_parts(sizes, setup):
    vit = timm.create_model("vit_tiny_patch16_224", img_size=sizes.image_size).to(**setup.factory)
    model = mlkernels.TransFG(vit, sizes.num_classes).eval()
    return make_inference_step(model.parts, _make_images(sizes, setup))


def _build_yolos_method(name, sizes, setup):
    model = mlkernels.YOLOS.from_transformers(_make_detector(sizes, setup)).eval()
    return make_inference_step(getattr(model, name), _make_images(sizes, setup))


def _build_yolos_training(sizes, setup):
    model = mlkernels.YOLOS.from_transformers(_make_detector(sizes, setup)).train()
    return make_training_step(model, _make_images(sizes, setup), _make_targets(sizes, setup))


def _build_pad_targets(sizes, setup):
    return partial(mlkernels.pad_targets, _make_targets(sizes, setup))


_BUILDERS = {
    "FusedMLDecoder.class_attention": partial(_build_class_attention, mlkernels.FusedMLDecoder),
    "CTranHead.class_attention": partial(_build_class_attention, mlkernels.CTranHead),
    "ZeroShotMLDecoder.class_attention": _build_zero_shot_attention,
    "LinearHead training step": _build_linear_head,
    "BlendedHead inference": _build_blended_head,
    "TransFG.parts": _build_parts,
    "YOLOS.detect": partial(_build_yolos_method, "detect"),
    "YOLOS.token_attention": partial(_build_yolos_method, "token_attention"),
    "YOLOS training step": _build_yolos_training,
    "pad_targets": _build_pad_targets,
    "for_inference": _build_for_inference,
    "deepcopy and add_classes": _build_add_classes,
    "deepcopy and replace_head": _build_replace_head,
    "deepcopy and add_experts": _build_add_experts,
    "deepcopy and replace_loss": _build_replace_loss,
    "save_pretrained": partial(_build_storage, mlkernels.save_pretrained),
    "from_pretrained": partial(_build_storage, mlkernels.from_pretrained),
    "load_config": partial(_build_storage, mlkernels.load_config),
}
