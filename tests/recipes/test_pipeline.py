"""The pipeline's own rules: folds, calibration, unknown labels, updates and memory bounds."""

import copy
import io
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from mlkernels import BlendedHead, LinearHead
from mlkernels.heads.concatenated import ConcatenatedHead
from mlkernels.recipes import (
    Backbone,
    Data,
    InputError,
    LabelledImages,
    Preprocessing,
    Recipe,
    Settings,
    Task,
    compare,
    distributed,
    extend_classifier,
    get_recipe,
    load_classifier,
    load_data,
    train_classifier,
)
from mlkernels.recipes.data import hashing
from mlkernels.recipes.evaluation import compute_calibration_error
from mlkernels.recipes.progress import track_progress
from mlkernels.recipes.training import pipeline, trainer
from mlkernels.recipes.training.output_layers import rescale_logits, supports_rescaling
from tests.recipes.datasets import CHANNEL_NAMES, write_tagged_images
from tests.recipes.samples import write_class_directories

BACKBONE = Backbone(
    "test_vit", 16, pretrained=False, options={"depth": 1, "embed_dim": 16, "patch_size": 8}
)
SETTINGS = Settings(epochs=4, batch_size=16, lr=0.05, device="cpu", max_folds=1)
LINEAR = get_recipe("linear")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """56 images, with every combination of three labels."""
    data = load_data(write_tagged_images(tmp_path_factory.mktemp("data")))
    return data.train.concatenate(data.val).with_classes(CHANNEL_NAMES)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("features")


@pytest.fixture(scope="module")
def base(images, cache):
    return train_linear(images, images, cache)


def train_linear(images, val_images, cache, settings=SETTINGS, recipe=LINEAR):
    return train_classifier(
        Data(images, val_images), BACKBONE, settings, cache=cache, recipe=recipe
    )


def relabel(images, targets, names=CHANNEL_NAMES):
    return LabelledImages(images.paths, targets, names)


def test_saved_model_is_calibrated(base, images, tmp_path):
    base.classifier.save(tmp_path)
    loaded = load_classifier(tmp_path)
    logits = base.blends["model"].combine_logits(base.val_logits)
    assert_close(loaded.predict(images.paths), logits.sigmoid())
    assert loaded.training_summary["metrics"] == base.metrics["model"]
    raw_error = compute_calibration_error(base.val_logits["linear"], images.labels)
    assert compute_calibration_error(logits, images.labels) < raw_error / 2


def test_head_that_cannot_be_rescaled_is_reported_uncalibrated(images, cache):
    class Squashed(LinearHead):
        def forward(self, x):
            return super().forward(x).tanh()

    class SquashedRecipe(Recipe):
        def head(self, in_features, task):
            return Squashed(in_features, task.num_classes)

    result = train_linear(images, images, cache, recipe=SquashedRecipe())
    assert result.classifier.training_summary["calibration"] is None
    expected = result.val_logits["SquashedRecipe"].sigmoid()
    assert_close(result.classifier.predict(images.paths), expected)


@pytest.mark.parametrize("name", ["linear", "ml-decoder", "ctran", "ace", "extended blend"])
def test_rescaling_is_exact_for_each_class(name):
    task, x = Task(list("abcde"), [3, 50, 3, 400, 9], False), torch.randn(4, 6, 8)
    if name == "extended blend":
        first = ConcatenatedHead(get_recipe("ace").head(8, task), LinearHead(8, 2))
        head = BlendedHead(first, LinearHead(8, 7), 0.3).eval()
    else:
        head = get_recipe(name).head(8, task).eval()
    logits = head(x)
    scale, bias = torch.rand(logits.shape[1]) + 0.5, torch.randn(logits.shape[1])
    assert supports_rescaling(head)
    rescale_logits(head, scale, bias)
    assert_close(head(x), scale * logits + bias)


@pytest.mark.parametrize("head", ["linear", "ctran"])
def test_unknown_labels_are_neither_negatives_nor_positives(images, cache, head):
    """Most positives of the first class are unknown, and most negatives of the second."""
    targets = images.targets.to(torch.int8)
    for column, label in enumerate((1, 0)):
        targets[(targets[:, column] == label).nonzero()[10:, 0], column] = -1
    options = {"embed_dim": 16, "num_layers": 1, "dropout": 0.0} if head == "ctran" else {}
    settings = replace(SETTINGS, epochs=12, lr=0.02)
    result = train_linear(
        relabel(images, targets), images, cache, settings, get_recipe(head, **options)
    )
    assert result.metrics["model"]["micro-F1"] > 95


def test_labels_without_a_negative_raise(images, cache):
    with pytest.raises(InputError, match="No label is negative"):
        train_linear(relabel(images, 2 * images.targets.long() - 1), images, cache)


def test_blocked_scoring_equals_dense_scoring(base, images, cache, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_LOGIT_COUNT", 3 * 50)
    result = train_linear(images, images, cache)
    assert not result.val_logits
    assert result.metrics == base.metrics
    assert result.class_metrics == base.class_metrics


def test_held_out_logits_are_bounded(images, cache, monkeypatch):
    monkeypatch.setattr(trainer, "MAX_LOGIT_COUNT", 3 * 5)
    assert (
        len(trainer.Trainer.from_backbone(BACKBONE, images, SETTINGS, cache).held_out_indices) == 5
    )


def test_small_set_is_tuned_out_of_fold(tmp_path):
    """Every image is held out once, except the only one of a class."""
    write_class_directories(tmp_path, 4, ["red", "grün"])
    write_class_directories(tmp_path, 1, ["x"])
    data = load_data(tmp_path)
    images = data.train.concatenate(data.val)
    instance = trainer.Trainer.from_backbone(BACKBONE, images, Settings(), tmp_path)
    names = [images.paths[index].parent.name for index in sorted(instance.held_out_indices)]
    assert sorted(names) == ["grün"] * 4 + ["red"] * 4
    assert all(sorted([*first, *second]) == list(range(9)) for first, second in instance.folds)


def test_positive_of_an_untrained_class_is_not_used_for_tuning(images, cache):
    targets = images.targets
    targets[:, 0] = torch.arange(56) == 7
    instance = trainer.Trainer.from_backbone(BACKBONE, relabel(images, targets), Settings(), cache)
    actual = instance.held_out_labels[:]
    assert actual[instance.held_out_indices.index(7), 0] == -1
    assert torch.equal(actual[:, 1:], targets[instance.held_out_indices, 1:].to(torch.int8))


def test_few_shot_set_keeps_the_default_rates_and_equal_weights(images, cache):
    subset = relabel(images.subset(range(4)), torch.eye(3)[[0, 0, 1, 1]])
    settings = replace(SETTINGS, lr=None, epochs=1, max_folds=2)
    result = train_linear(subset, images, cache, settings, recipe=None)
    summary = result.classifier.training_summary
    assert summary["learning_rates"] == {"linear": 1e-2, "ml-decoder": 1e-3}
    assert summary["blend_weights"] == {"linear": 0.5, "ml-decoder": 0.5}
    assert len(result.losses["linear"]) == 4


def test_recipe_without_a_learning_rate_needs_no_held_out_image(images, cache):
    @dataclass(frozen=True)
    class Constant(Recipe):
        lr, min_tuning_images = None, 100
        head = type(LINEAR).head

        def fit_head(self, head, examples, settings):
            head.weight.data.zero_()
            head.bias.data.fill_(len(examples) / 56)

    data = Data(images, images.subset([]), val_is_held_out=True)
    classifier = train_classifier(data, BACKBONE, cache=cache, recipe=Constant()).classifier
    assert_close(classifier.predict(images.paths[0]), torch.ones(3).sigmoid())
    assert classifier.thresholds == [0.5] * 3


def test_update_retrains_only_the_named_classes(base, images, cache):
    damaged = copy.deepcopy(base.classifier)
    damaged.model.get_classifier().weight.data[1] *= -0.1
    subset = relabel(images, images.targets[:, 1:2], CHANNEL_NAMES[1:2])
    updated = extend_classifier(damaged, Data(subset, subset), SETTINGS, cache=cache).classifier
    before, after = (c.predict(images.paths) for c in (damaged, updated))
    assert torch.equal(after[:, ::2], before[:, ::2])
    assert updated.thresholds[::2] == damaged.thresholds[::2]
    assert torch.equal(after[:, 1] >= updated.thresholds[1], images.targets[:, 1])


@pytest.mark.parametrize("update", [False, True])
def test_existing_classes_change_only_with_update(base, images, cache, update):
    extended = relabel(images, images.targets[:, [0, 2]], [CHANNEL_NAMES[0], "new"])
    data = Data(extended, extended)
    result = extend_classifier(base.classifier, data, SETTINGS, cache=cache, update=update)
    before, after = (c.model.get_classifier().weight for c in (base.classifier, result.classifier))
    assert (after[:3] != before).any(1).tolist() == [update, False, False]


@pytest.mark.parametrize("names", [["x", "y"], CHANNEL_NAMES[:2]], ids=["new", "existing"])
def test_data_in_which_every_image_has_a_trained_class_raises(base, images, cache, names):
    tagged = relabel(images, torch.eye(2, dtype=torch.bool)[torch.arange(56) % 2], names)
    with pytest.raises(InputError, match="Add images with none of them"):
        extend_classifier(base.classifier, Data(tagged, tagged), SETTINGS, cache=cache)


def test_single_label_update_needs_every_class(base, images, cache):
    classifier = replace(base.classifier, task=replace(base.classifier.task, multi_label=False))
    subset = relabel(images, torch.arange(56) % 2, CHANNEL_NAMES[:2])
    with pytest.raises(InputError, match="Add images of light blue"):
        extend_classifier(classifier, Data(subset, subset), SETTINGS, cache=cache)


def test_loaded_model_reuses_the_feature_cache(base, images, cache, tmp_path):
    base.classifier.save(tmp_path)
    expected = sorted(cache.glob("*.npy"))
    extend_classifier(load_classifier(tmp_path), Data(images, images), SETTINGS, cache=cache)
    assert sorted(cache.glob("*.npy")) == expected


def test_compare_numbers_repeated_heads_and_omits_diverged_ones(images, cache, tmp_path):
    class Diverging(type(LINEAR)):
        def loss(self, model, inputs, targets):
            return model(inputs).sum() * torch.nan

    recipes = [Diverging(), LINEAR, LINEAR]
    report = compare(
        Data(images, images), BACKBONE, recipes, SETTINGS, out=tmp_path / "a", cache=cache
    )
    saved = sorted(path.parent.name for path in report.directory.glob("*/model.safetensors"))
    assert saved == list(report.results) == ["linear", "linear-2"]
    assert load_classifier(report.directory / "linear").thresholds != [0.5] * 3


def test_bit_depth_of_the_data_is_saved(tmp_path):
    for index in range(10):
        (directory := tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = np.full((8, 8), 2000 + 2000 * (index % 2) + index, np.uint16)
        Image.fromarray(pixels).save(directory / f"{index}.png")
    data = load_data(tmp_path / "data")
    train_classifier(data, BACKBONE, SETTINGS, cache=tmp_path, recipe=LINEAR).classifier.save(
        tmp_path / "model"
    )
    assert load_classifier(tmp_path / "model").preprocessing.bit_depth == 12


@pytest.mark.parametrize("mirror", [False, True])
def test_finetuning_mirrors_on_request(images, cache, monkeypatch, mirror):
    calls = []
    monkeypatch.setattr(
        Preprocessing, "augmented", lambda self, mirror: calls.append(mirror) or self
    )
    train_linear(images, images, cache, replace(SETTINGS, epochs=1, finetune=True, mirror=mirror))
    assert set(calls) == {mirror}


def test_each_rank_hashes_one_shard(monkeypatch):
    hashed = []
    monkeypatch.setattr(hashing, "hash_file", lambda path: hashed.append(path) or path.encode())
    expected = hashing.hash_files("abcd")
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(distributed, "all_gather", lambda value: [value, b"cd"])
    assert hashing.hash_files("abcd") == expected
    assert hashed[4:] == ["a", "b"]


@pytest.mark.parametrize(
    ("is_terminal", "variable", "expected"),
    [(True, "", True), (True, "1", False), (False, "", False)],
)
def test_progress_bar_is_drawn_only_on_a_terminal(monkeypatch, is_terminal, variable, expected):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TQDM_DISABLE", variable)
    assert list(track_progress(range(3), "Training")) == [0, 1, 2]
    assert ("Training" in stream.getvalue()) == expected
