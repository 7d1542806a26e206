import itertools
import json
import shutil
from dataclasses import dataclass, replace

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from mlkernels import YOLOS, add_classes, from_pretrained, save_pretrained
from mlkernels.recipes import (
    Backbone,
    Classifier,
    InputError,
    Recipe,
    Task,
    get_head_names,
    get_recipe,
    load_classifier,
    preprocessing_for,
    register_recipe,
)
from mlkernels.recipes.heads import registry
from tests.recipes.samples import BACKBONE, write_image

TASK = Task(["a", "b", "c"], [1, 1, 1], multi_label=True)


def build_classifier(recipe=None, backbone=BACKBONE):
    recipe, model = recipe or get_recipe("linear"), backbone.create()
    preprocessing = preprocessing_for(model)
    return Classifier(recipe.model(model, TASK), TASK, preprocessing)


@pytest.fixture
def image(tmp_path):
    return write_image(tmp_path / "image.png", (90, 20, 200))


def test_tag_applies_each_class_threshold(image):
    classifier = build_classifier()
    probabilities = classifier.predict(image)
    thresholds = (probabilities + torch.tensor([-1e-3, 1e-3, -1e-3])).tolist()
    (prediction,) = replace(classifier, thresholds=thresholds).tag([image])
    assert list(prediction.scores.values()) == pytest.approx(probabilities.tolist())
    assert prediction.labels == sorted("ac", key=prediction.scores.get, reverse=True)


def test_single_label_tag_is_the_most_probable_class(image):
    classifier = replace(build_classifier(), task=replace(TASK, multi_label=False))
    assert next(classifier.tag([image])).labels == ["abc"[classifier.predict(image).argmax()]]
    with pytest.raises(InputError, match="multi-label"):
        classifier.tag([image], threshold=0.5)


def test_tag_reads_a_bounded_prefix_of_its_input(image):
    counter = itertools.count()
    next(build_classifier().tag((image for _ in counter), batch_size=2, workers=2))
    assert next(counter) <= 6


def test_unreadable_file_raises_by_default(tmp_path, image):
    with pytest.raises(InputError, match=r"absent\.png"):
        list(build_classifier().tag([image, tmp_path / "absent.png"]))
    with pytest.raises(TypeError, match="single path"):
        build_classifier().tag(str(image))


def test_nan_output_raises(image):
    classifier = build_classifier()
    nn.init.constant_(classifier.model.get_classifier().bias, torch.nan)
    with pytest.raises(InputError, match="NaN"):
        list(classifier.tag([image]))


class CustomHead(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(-1).view(x.shape).amax((2, 3)))


@dataclass(frozen=True)
class CustomHeadRecipe(Recipe):
    def head(self, in_features, task):
        return CustomHead(in_features, task.num_classes)


def test_custom_head_loads_with_its_class(tmp_path, image):
    backbone = Backbone("test_resnet", 64, pretrained=False)
    classifier = build_classifier(CustomHeadRecipe(), backbone)
    classifier.save(tmp_path / "model")
    with pytest.raises(InputError, match="CustomHead with custom code"):
        load_classifier(tmp_path / "model")
    loaded = load_classifier(tmp_path / "model", head=lambda size: CustomHead(size, 3))
    assert_close(loaded.predict(image), classifier.predict(image))


def test_model_loads_without_its_recipe(tmp_path, image, monkeypatch):
    metadata = {"text_model": "a/b"}
    classifier = replace(build_classifier(), metadata=metadata).with_thresholds({"b": 0.25})
    classifier.save(tmp_path / "model")
    monkeypatch.setattr(registry, "_RECIPE_CLASSES", {})
    loaded = load_classifier(tmp_path / "model")
    assert_close(loaded.predict(image), classifier.predict(image))
    assert (loaded.task, loaded.thresholds, loaded.metadata) == (TASK, [0.5, 0.25, 0.5], metadata)


@pytest.mark.parametrize(
    ("thresholds", "message"),
    [({"z": 0.5}, "no class z"), ([0.5], "expected 3"), ({"a": 2}, "thresholds")],
)
def test_invalid_thresholds_raise(thresholds, message):
    with pytest.raises(ValueError, match=message):
        build_classifier().with_thresholds(thresholds)


def test_registered_recipe_is_found_by_name(monkeypatch):
    monkeypatch.setattr(registry, "_RECIPE_CLASSES", dict(registry._RECIPE_CLASSES))

    @register_recipe("wide")
    @dataclass(frozen=True)
    class Wide(CustomHeadRecipe):
        embed_dim: "int" = 8

    assert "wide" in get_head_names()
    assert get_recipe("wide", embed_dim=4) == Wide(4)
    assert (Wide().name, CustomHeadRecipe().name) == ("wide", "CustomHeadRecipe")
    with pytest.raises(ValueError, match="already registered"):
        register_recipe("linear")(Wide)


def test_saved_model_does_not_need_the_backbone_directory(tmp_path, image):
    directory, model = tmp_path / "backbone", Backbone("test_resnet", pretrained=False).create()
    directory.mkdir()
    config = {"architecture": "test_resnet", "pretrained_cfg": model.pretrained_cfg}
    (directory / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), directory / "model.safetensors")
    classifier = build_classifier(backbone=Backbone(f"local-dir:{directory}"))
    classifier.save(tmp_path / "model")
    shutil.rmtree(directory)
    assert_close(load_classifier(tmp_path / "model").predict(image), classifier.predict(image))


def test_save_pretrained_directory_needs_thresholds(tmp_path, image):
    classifier = build_classifier()
    save_pretrained(classifier.model, tmp_path / "a", class_names=TASK.class_names)
    with pytest.raises(InputError, match="label type"):
        load_classifier(tmp_path / "a")
    save_pretrained(
        classifier.model, tmp_path / "b", class_names=TASK.class_names, thresholds=[0.5] * 3
    )
    assert_close(load_classifier(tmp_path / "b").predict(image), classifier.predict(image))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_truncated_file_raises(tmp_path, name):
    build_classifier().save(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:50])
    with pytest.raises(InputError, match="Cannot load"):
        load_classifier(tmp_path)


def test_class_names_follow_save_pretrained_and_add_classes(tmp_path, image):
    build_classifier().save(tmp_path / "original")
    model = add_classes(from_pretrained(tmp_path / "original"), 1, class_names=["d"])
    save_pretrained(model, tmp_path / "extended", class_names=list("wxyz"))
    (prediction,) = load_classifier(tmp_path / "extended").tag([image])
    assert sorted(prediction.scores) == list("wxyz")


def test_overwrite_never_replaces_an_unrelated_config(tmp_path):
    (tmp_path / "config.json").write_text('{"theme": "dark"}')
    classifier = build_classifier()
    with pytest.raises(InputError, match="not a saved model"):
        classifier.save(tmp_path, overwrite=True)
    with pytest.raises(FileExistsError, match="not a saved model"):
        save_pretrained(classifier.model, tmp_path, overwrite=True)
    assert (tmp_path / "config.json").read_text() == '{"theme": "dark"}'


def test_detector_raises(tmp_path):
    save_pretrained(YOLOS(timm.create_model("test_vit", depth=1), 2), tmp_path)
    with pytest.raises(InputError, match="YOLOS detector"):
        load_classifier(tmp_path)
