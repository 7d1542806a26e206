from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from mlkernels import BlendedHead, for_inference, replace_head
from mlkernels.recipes import (
    Classifier,
    Data,
    InputError,
    Preprocessing,
    Settings,
    Task,
    extend_classifier,
    get_recipe,
    load_classifier,
    load_data,
    train_classifier,
)
from mlkernels.recipes.backbone import call_model
from mlkernels.recipes.training import pipeline
from mlkernels.recipes.training.blend import fit_blend
from tests.interop.models import build_transformers_vit
from tests.recipes.datasets import rotate_labels
from tests.recipes.samples import BACKBONE, COLORS, write_class_directories

SETTINGS = Settings(epochs=3, batch_size=8, lr=1e-2, device="cpu", max_folds=1)


def write_data(directory, class_counts):
    for name, count in class_counts.items():
        write_class_directories(directory / "train", count, [name])
    write_class_directories(directory / "val", 2, list(class_counts))
    return load_data(directory, min_class_count=1, require_val=False)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"), dict.fromkeys(COLORS, 10))


@pytest.fixture
def keep_all_heads(monkeypatch):
    """Gives the heads equal weights: on separable data the fitted blend may drop any."""

    def fit_equal_blend(logits, *arguments):
        return replace(
            fit_blend(logits, *arguments), weights=dict.fromkeys(logits, 1 / len(logits))
        )

    monkeypatch.setattr(pipeline, "fit_blend", fit_equal_blend)


def assert_saved_model_matches(result, data, directory):
    result.classifier.save(directory)
    expected = result.blends["model"].combine_logits(result.val_logits).softmax(1)
    assert_close(load_classifier(directory).predict(data.val.paths), expected)


@pytest.mark.usefixtures("keep_all_heads")
@pytest.mark.parametrize("finetune", [False, True])
def test_saved_blend_gives_the_reported_logits(data, tmp_path, finetune):
    settings = replace(SETTINGS, finetune=finetune)
    result = train_classifier(data, BACKBONE, settings, cache=tmp_path)
    assert list(result.metrics) == ["linear", "ml-decoder", "model"]
    assert result.metrics["model"]["top-1"] == 100
    assert_saved_model_matches(result, data, tmp_path / "model")
    torch.manual_seed(settings.seed)
    initial_weight = BACKBONE.create().stem[0].weight
    assert torch.equal(result.classifier.model.stem[0].weight, initial_weight) != finetune


@pytest.mark.usefixtures("keep_all_heads")
@pytest.mark.parametrize("is_helpful", [False, True])
def test_long_tail_adds_ace_and_helpful_logit_adjustment(tmp_path, monkeypatch, is_helpful):
    monkeypatch.setattr(pipeline, "is_significantly_better", lambda *_: is_helpful)
    data = write_data(tmp_path / "data", dict(zip(COLORS, (4, 50, 4), strict=True)))
    result = train_classifier(data, BACKBONE, replace(SETTINGS, epochs=1), cache=tmp_path)
    assert list(result.metrics) == ["linear", "ml-decoder", "ace", "model"]
    assert (result.blends["model"].adjustment > 0) == is_helpful
    assert_saved_model_matches(result, data, tmp_path / "model")


def test_dropped_head_is_not_in_the_model(data, tmp_path, monkeypatch):
    def fit_first_head(logits, *arguments):
        return fit_blend(dict([next(iter(logits.items()))]), *arguments)

    monkeypatch.setattr(pipeline, "fit_blend", fit_first_head)
    result = train_classifier(data, BACKBONE, SETTINGS, cache=tmp_path)
    assert isinstance(result.classifier.model.get_classifier(), torch.nn.Linear)
    assert_saved_model_matches(result, data, tmp_path / "model")


def test_validation_labels_do_not_affect_the_model(data, tmp_path):
    mislabeled = Data(data.train, rotate_labels(data.val))
    settings = replace(SETTINGS, epochs=1, lr=None)
    expected, actual = (
        train_classifier(d, BACKBONE, settings, cache=tmp_path).classifier.model.state_dict()
        for d in (data, mislabeled)
    )
    assert_close(actual, expected, rtol=0, atol=0)


def test_model_is_the_same_without_a_validation_set(data, tmp_path):
    without_val = load_data(data.train.paths[0].parents[1])
    expected, actual = (
        train_classifier(d, BACKBONE, SETTINGS, cache=tmp_path).classifier.model.state_dict()
        for d in (data, without_val)
    )
    assert_close(actual, expected, rtol=0, atol=0)


def test_checkpoint_of_other_labels_is_not_resumed(data, tmp_path):
    relabeled = Data(rotate_labels(data.train), data.val)
    options = {"cache": tmp_path, "recipe": get_recipe("linear"), "checkpoint_directory": tmp_path}
    results = [train_classifier(d, BACKBONE, SETTINGS, **options) for d in (data, relabeled)]
    assert [result.metrics["model"]["top-1"] for result in results] == [100, 0]


def test_divergence_raises(data, tmp_path):
    with pytest.raises(InputError, match="ace diverged"):
        train_classifier(
            data, BACKBONE, replace(SETTINGS, lr=1e20), cache=tmp_path, recipe=get_recipe("ace")
        )


@pytest.mark.usefixtures("keep_all_heads")
def test_extension_keeps_existing_logits(data, tmp_path):
    old_data = write_data(tmp_path / "old", dict.fromkeys(list(COLORS)[:2], 10))
    base = train_classifier(old_data, BACKBONE, SETTINGS, cache=tmp_path).classifier
    result = extend_classifier(base, data, replace(SETTINGS, lr=None), cache=tmp_path)
    assert result.metrics["model"]["top-1"] == 100
    assert list(result.classifier.class_names) == [*base.class_names, list(COLORS)[2]]
    result.classifier.save(tmp_path / "model")
    pixels = base.pixels(data.val.paths[0])[None]
    assert_close(load_classifier(tmp_path / "model").model(pixels)[:, :2], base.model(pixels))

    with pytest.raises(InputError, match="diverged"):
        extend_classifier(base, data, replace(SETTINGS, lr=1e38), cache=tmp_path)
    only_new = write_data(tmp_path / "new", {"x": 5, "y": 5})
    with pytest.raises(InputError, match="no image of the model's existing classes"):
        extend_classifier(base, only_new, SETTINGS, cache=tmp_path)


def build_base_classifier(backbone, class_counts, head_names, dtype=torch.float32):
    """Return an untrained classifier of the leading `COLORS`, with its own preprocessing."""
    task = Task(list(COLORS)[: len(class_counts)], class_counts, multi_label=False)
    recipes = [get_recipe(n, **{"num_experts": 2} if n == "ace" else {}) for n in head_names]

    def build_head(in_features):
        heads = [recipe.head(in_features, task) for recipe in recipes]
        return BlendedHead(*heads) if len(heads) > 1 else heads[0]

    model = replace_head(backbone, head=build_head).to(dtype).eval()
    preprocessing = Preprocessing((64, 64), [0.9] * 3, [0.1] * 3)
    return Classifier(model, task, preprocessing)


@pytest.mark.parametrize(
    ("build_backbone", "head_names", "dtype"),
    [
        (BACKBONE.create, ["ace"], torch.float32),
        (BACKBONE.create, ["linear", "ace"], torch.float16),
        (build_transformers_vit, ["linear"], torch.float32),
    ],
    ids=["ace", "half_precision_blend", "transformers"],
)
def test_extension_of_other_models(build_backbone, head_names, dtype, data, tmp_path):
    base = build_base_classifier(build_backbone(), [10, 10], head_names, dtype)
    result = extend_classifier(base, data, replace(SETTINGS, lr=0.1), cache=tmp_path)
    result.classifier.save(tmp_path / "model")
    loaded = load_classifier(tmp_path / "model")
    assert result.classifier.model.class_names == loaded.class_names == list(COLORS)
    images = data.val.with_classes(loaded.class_names)
    assert ((loaded.predict(images.paths).argmax(1) == 2) == (images.targets == 2)).all()
    pixels = torch.randn(2, 3, 64, 64, dtype=dtype)
    expected = call_model(base.model, pixels)
    assert_close(call_model(loaded.model, pixels)[:, :2], expected)
    assert_close(
        call_model(for_inference(loaded.model), pixels)[:, :2], expected, atol=0.01, rtol=0
    )


@pytest.mark.parametrize(("old_count", "adjustment"), [(50, 0.0), (5, 1.0)])
def test_new_class_is_not_favored_by_its_frequency_in_the_new_data(old_count, adjustment, tmp_path):
    """The features are constant, so the probabilities are the class frequencies that it assumes."""
    base = build_base_classifier(BACKBONE.create(), [old_count] * 2, ["linear"])
    base = replace(base, metadata={"training": {"logit_adjustment": adjustment}})
    for parameter in base.model.parameters():
        torch.nn.init.zeros_(parameter)
    data = write_data(tmp_path / "data", dict(zip(COLORS, (5, 5, 50), strict=True)))
    settings = replace(SETTINGS, batch_size=60, epochs=10, lr=0.3)
    classifier = extend_classifier(base, data, settings, cache=tmp_path).classifier
    assert_close(classifier.predict(data.val.paths[0]), torch.full([3], 1 / 3), atol=0.05, rtol=0)


def test_extension_searches_past_rates_that_predict_no_new_class(data, tmp_path):
    base = build_base_classifier(BACKBONE.create(), [10, 10], ["linear"])
    base.model.get_classifier().bias.data += 300
    result = extend_classifier(base, data, replace(SETTINGS, lr=None), cache=tmp_path)
    images = data.val.with_classes(result.classifier.class_names)
    assert (result.classifier.predict(images.paths).argmax(1)[images.targets == 2] == 2).all()
