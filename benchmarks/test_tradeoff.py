"""Times every head on every backbone. With `--data`, the models are trained and scored first."""

from dataclasses import replace

import pytest
import timm
import torch
from PIL import Image

from benchmarks.accuracy import transfg
from benchmarks.accuracy.results import BACKBONES, RESNET_18, VIT_TINY
from benchmarks.harness.recording import record_samples
from benchmarks.tradeoff.grid import BLEND
from benchmarks.tradeoff.models import BackboneModels
from mlkernels.recipes import (
    Backbone,
    Classifier,
    InputError,
    LabelledImages,
    Task,
    get_recipe,
    load_data,
    preprocessing_for,
)
from mlkernels.recipes.inference.latency import measure_latencies

VOC_CLASS_COUNT = 20


def write_placeholder_images(directory):
    """Return three images of noise for each of VOC's classes."""
    names = [f"class {index}" for index in range(VOC_CLASS_COUNT)]
    paths = [directory / f"{index}.png" for index in range(3 * len(names))]
    for path in paths:
        Image.effect_noise((64, 64), 64).save(path)
    return LabelledImages(paths, torch.eye(len(names)).repeat(3, 1).bool(), names)


@pytest.fixture(scope="module")
def data(pytestconfig):
    """The user's images, or None."""
    return pytestconfig.getoption("--data") and load_data(pytestconfig.getoption("--data"))


@pytest.fixture
def measure_models(benchmark, timer):
    """A function that times models by name, records them in a group, and returns the seconds."""

    def measure(group, models):
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)  # An ONNX model runs each image on one thread.
        try:
            samples = measure_latencies(models, timer)
        finally:
            torch.set_num_threads(thread_count)
        for name, model_samples in samples.items():
            record_samples(benchmark, f"Latency: {group}", name, model_samples, {})
        return {name: model_samples.median for name, model_samples in samples.items()}

    return measure


@pytest.mark.parametrize("backbone", BACKBONES)
def test_tradeoff(backbone, data, results, measure_models, pytestconfig, tmp_path):
    option = pytestconfig.getoption
    if data:
        train, val = data.train, data.val
    else:
        train, val = write_placeholder_images(tmp_path), None
    try:
        factory = BackboneModels(backbone, train, val, tmp_path, option("--device"))
    except InputError as error:
        if "unreachable" not in str(error):
            raise
        pytest.skip(str(error))

    models, points = {}, {}
    for head in factory.heads:
        classifier, point = factory.train(head) if data else factory.build_untrained(head)
        point.file_bytes = sum(tensor.nbytes for tensor in classifier.model.state_dict().values())
        models[point.name], points[point.name] = classifier, point
        # An export takes up to a minute.
        if option("--device").type == "cpu" and (head == BLEND or option("--long")):
            predictor, point = factory.quantize(classifier, point)
            models[point.name], points[point.name] = predictor, point
    for name, seconds in measure_models(backbone, models).items():
        results.add_point(replace(points[name], latency_seconds=seconds))
    if data:
        counts = f"{len(train):,} training and {len(val):,} validation images"
        results.data, results.metric = (
            f"{option('--data').resolve().name}; {counts}",
            factory.metric,
        )


def test_tradeoff_long_tail(results, measure_models, timer):
    """Logit adjustment changes only a bias, so it has its head's latency."""
    task = Task(list(map(str, range(100))), list(range(500, 0, -5)), multi_label=False)
    models = {}
    for label, name in (("Linear", "linear"), ("ACE", "ace")):
        backbone = Backbone(RESNET_18, 96, pretrained=False).create()
        preprocessing, model = preprocessing_for(backbone), get_recipe(name).model(backbone, task)
        models[label] = Classifier(model.to(timer.device), task, preprocessing)
    latencies = measure_models("long tail", models)
    adjusted = {f"{label}, adjusted": seconds for label, seconds in latencies.items()}
    results.table_latencies["long_tail"] = latencies | adjusted


def test_tradeoff_transfg(results, measure_models, timer):
    task, size = Task(list(map(str, range(81))), [1] * 81, False), transfg.get_stored_image_size()
    models = {}
    for label, build in transfg.VARIANTS.items():
        vit = timm.create_model(VIT_TINY, img_size=size, num_classes=task.num_classes)
        preprocessing = replace(preprocessing_for(vit), size=(size, size))
        models[label] = Classifier(build(vit, 81).to(timer.device), task, preprocessing)
    results.table_latencies["transfg"] = measure_models("TransFG", models)
