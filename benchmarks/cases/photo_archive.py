"""Tagging image files on the CPU, against the same model behind full Pillow decoding.

The weights are random, and the photos synthetic: neither changes the time, given a JPEG of a
camera's size in bytes.
"""

import math
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from PIL import Image, ImageOps

from benchmarks.harness.case import MLKERNELS, Benchmark, Case
from mlkernels import BlendedHead, FusedMLDecoder, LinearHead, replace_head
from mlkernels.recipes import (
    Classifier,
    Task,
    load_classifier,
    load_data,
    load_predictor,
    preprocessing_for,
)

TAGGING, START_UP = "Tagging photos", "Start-up"
PILLOW_SCRIPT, TIMM_SCRIPT, IMPORT_TORCH = "full decoding", "timm script", "import torch"


class Model(NamedTuple):
    label: str
    backbone: str
    class_count: int = 20


class Photos(NamedTuple):
    label: str
    size: tuple[int, int]
    suffix: str
    file_count: int


_VIT = Model("ViT-S", "vit_small_patch16_224")
_LARGE_VIT = Model("ViT-S with 10,000 classes", _VIT.backbone, 10_000)
_RESNET = Model("ResNet-18", "resnet18")
_SIGLIP = Model("SigLIP 2", "vit_base_patch16_siglip_224.v2_webli")
_JPEG = Photos("12-megapixel JPEG", (4000, 3000), ".jpg", 16)
_SMALL_JPEG = Photos("500-pixel JPEG", (500, 375), ".jpg", 24)
_PNG = Photos("12-megapixel PNG", (4000, 3000), ".png", 8)

# The model, the files, the precision, and whether the case is long.
_CASES = {
    "cpu": [
        (_VIT, _JPEG, "float32", False),
        (_VIT, _JPEG, "int8", False),
        (_VIT, _SMALL_JPEG, "float32", False),
        (_VIT, _SMALL_JPEG, "int8", False),
        (_VIT, _PNG, "float32", True),
        (_RESNET, _JPEG, "float32", True),
        (_RESNET, _JPEG, "int8", True),
        (_SIGLIP, _JPEG._replace(file_count=8), "float32", True),
        (_LARGE_VIT, _SMALL_JPEG, "float32", True),
    ],
    "gpu": [],
    "smoke": [(Model("test", "test_vit"), _SMALL_JPEG._replace(file_count=2), "float32", False)],
}
_TOLERANCES = {"float32": 0.01, "int8": 0.1}  # Of a probability.
_BASELINE_WORKERS, _BASELINE_BATCH_SIZE = 2, 8
_TIMM_SOURCE = """
import sys, timm, torch
from PIL import Image
model = timm.create_model(sys.argv[1], checkpoint_path=sys.argv[2]).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
with torch.inference_mode():
    print(model(transform(Image.open(sys.argv[3]).convert("RGB"))[None]).argmax())
"""


def get_cases(suite):
    for model, photos, precision, is_long in _CASES[suite]:
        label = f"{model.label}, {photos.label}, {precision}"
        yield Case(
            TAGGING, label, partial(build_tagging, model, photos, precision), is_long=is_long
        )
    if suite == "cpu":
        for precision in _TOLERANCES:
            build = partial(build_first_photo, precision)
            yield Case(START_UP, f"predict on one photo, {precision}", build, is_long=True)
        yield Case(START_UP, "--help", build_help, is_long=True)


def build_tagging(model, photos, precision, setup):
    paths = [write_photo(photos.size, photos.suffix)] * photos.file_count
    classifier = load_classifier(save_model(model))
    predictor = load_predictor(_MODEL_WRITERS[precision](model), "cpu")
    height, width = classifier.preprocessing.size
    statistics = [classifier.preprocessing.mean, classifier.preprocessing.std]
    mean, std = torch.tensor(statistics)[..., None, None]

    def read_pixels(path):
        with Image.open(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            resized = image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
        return (torch.from_numpy(np.array(resized)).permute(2, 0, 1) / 255 - mean) / std

    @torch.inference_mode()
    def run_script(paths):
        with ThreadPoolExecutor(_BASELINE_WORKERS) as pool:
            batches = batched(pool.map(read_pixels, paths), _BASELINE_BATCH_SIZE)
            return torch.cat([classifier.model(torch.stack(x)).sigmoid() for x in batches])

    def run_predictor(paths):
        return torch.from_numpy(np.stack([p.probabilities for p in predictor.tag(paths)]))

    actual, expected = run_predictor(paths[:1]), run_script(paths[:1])
    torch.testing.assert_close(actual, expected, rtol=0, atol=_TOLERANCES[precision])
    providers = {
        MLKERNELS: partial(run_predictor, paths),
        PILLOW_SCRIPT: partial(run_script, paths),
    }
    return Benchmark(providers, checks={}, has_peak_memory=False)


def build_first_photo(precision, setup):
    photo, weights = write_photo(_JPEG.size, _JPEG.suffix), get_directory() / "timm.pt"
    torch.save(timm.create_model(_VIT.backbone).state_dict(), weights)
    model = _MODEL_WRITERS[precision](_VIT)
    providers = {
        MLKERNELS: partial(run_python, "-m", "mlkernels", "predict", model, photo),
        TIMM_SCRIPT: partial(run_python, "-c", _TIMM_SOURCE, _VIT.backbone, weights, photo),
    }
    return Benchmark(providers, checks={}, has_peak_memory=False)


def build_help(setup):
    providers = {
        MLKERNELS: partial(run_python, "-m", "mlkernels", "--help"),
        IMPORT_TORCH: partial(run_python, "-c", "import torch"),
    }
    return Benchmark(providers, checks={}, has_peak_memory=False)


def run_python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def get_directory():
    """Return a directory that the cases share, and that is removed at exit."""
    return Path(_create_temporary_directory().name)


_create_temporary_directory = cache(tempfile.TemporaryDirectory)


@cache
def write_photo(size, suffix):
    """Write noise at three scales. At 12 megapixels the JPEG has 2.4 MB."""
    generator, (width, height) = np.random.default_rng(0), size
    pixels = np.zeros((height, width, 3), np.uint8)
    for scale, amplitude in ((200, 180), (12, 50), (2, 20)):
        shape = height // scale + 1, width // scale + 1, 3
        noise = Image.fromarray(generator.integers(0, amplitude, shape, np.uint8))
        pixels += np.asarray(noise.resize(size, Image.Resampling.BILINEAR))
    path = get_directory() / f"{width}{suffix}"
    Image.fromarray(pixels).save(path, quality=92, compress_level=1)
    return path


@cache
def save_model(model):
    """Save the blend of a linear head and ML-Decoder that `train` builds."""

    def create_head(in_features):
        decoder = FusedMLDecoder(in_features, model.class_count, embed_dim=128)
        return BlendedHead(LinearHead(in_features, model.class_count), decoder)

    backbone = timm.create_model(model.backbone, num_classes=0)
    task = Task([*map(str, range(model.class_count))], [1] * model.class_count, multi_label=True)
    preprocessing, thresholds = preprocessing_for(backbone), [0.9] * model.class_count
    directory = get_directory() / f"{model.backbone}-{model.class_count}"
    Classifier(replace_head(backbone, head=create_head), task, preprocessing, thresholds).save(
        directory
    )
    return directory


@cache
def export_int8_model(model):
    from mlkernels.recipes.inference.quantization import export_quantized  # The `onnx` extra.

    directory = save_model(model)
    for name in ("0", "1"):  # The images that calibrate the convolutions.
        (directory / "data" / name).mkdir(parents=True)
        photo = write_photo(_SMALL_JPEG.size, ".jpg")
        Image.open(photo).rotate(180 * int(name)).save(directory / "data" / name / "0.png")
    data = load_data(directory / "data", directory / "data", multi_label=True)
    path = directory / "model.int8.onnx"
    export_quantized(load_classifier(directory), path, data, max_loss=math.inf)
    return path


_MODEL_WRITERS = {"float32": save_model, "int8": export_int8_model}
