"""Training with a tiny random SigLIP, whose names say nothing unless a test aligns them."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mlkernels import BlendedHead, LinearHead, OpenVocabularyHead, from_class_names, replace_head
from mlkernels.interop.text_encoder import TextEncoder
from mlkernels.recipes import (
    Backbone,
    Classifier,
    InputError,
    Settings,
    extend_classifier,
    get_recipe,
    load_classifier,
    load_data,
    train_classifier,
)
from mlkernels.recipes.heads import correction, open_vocabulary
from mlkernels.recipes.heads.correction import fit_correction
from mlkernels.recipes.training.train import select_recipes
from mlkernels.recipes.training.trainer import Trainer
from tests.harness.siglip import EMBED_DIM
from tests.recipes.samples import write_image

COLORS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}
SETTINGS = Settings(epochs=1, lr=0.01, max_folds=1, device="cpu")


def write_data(directory, images_per_class, multi_label=False):
    for name, color in COLORS.items():
        for index in range(images_per_class):
            write_image(directory / "data" / name / f"{index}.png", color, index)
    return load_data(directory / "data", multi_label=multi_label, hold_out=False)


def create_classifier(names, backbone, multi_label):
    return Classifier.from_model(from_class_names(names, backbone, multi_label=multi_label))


def predict_colors(classifier, directory):
    return classifier.predict(
        [write_image(directory / f"{n}.png", c, 99) for n, c in COLORS.items()]
    )


@pytest.fixture
def align_names(siglip_directory, tmp_path, monkeypatch):
    """`align_names(sign)` embeds a color's name as `sign` times the embedding of its image."""
    classifier = create_classifier(list(COLORS), siglip_directory, multi_label=False)
    paths = [write_image(tmp_path / f"{name}.png", color) for name, color in COLORS.items()]
    tokens = classifier.model.spatial_features(torch.stack([*map(classifier.pixels, paths)]))
    embeddings = classifier.model.get_classifier().pool(tokens, None, False)[:, 0].detach()
    vectors = dict(zip(COLORS, embeddings - embeddings.mean(0), strict=True))

    def align_names(sign=1):
        def embed_names(self, names, lowercase):
            return sign * F.normalize(torch.stack([vectors[name] for name in names]))

        monkeypatch.setattr(TextEncoder, "embed_names", embed_names)

    return align_names


@pytest.mark.parametrize("multi_label", [True, False])
def test_one_image_for_each_class_trains(siglip_directory, tmp_path, align_names, multi_label):
    align_names()
    data, backbone = write_data(tmp_path, 1, multi_label), Backbone(str(siglip_directory))
    result = train_classifier(data, backbone, Settings(device="cpu"), cache=tmp_path / "cache")
    result.classifier.save(tmp_path / "model")
    classifier = load_classifier(tmp_path / "model")
    assert type(classifier.model.get_classifier()) is OpenVocabularyHead
    assert classifier.thresholds == ([0.5] * 3 if multi_label else None)
    indices = predict_colors(classifier, tmp_path).argmax(1)
    assert [classifier.class_names[index] for index in indices] == list(COLORS)


@pytest.mark.parametrize(
    ("images_per_class", "sign", "finetune", "expected"),
    [
        (5, 1, False, ["open-vocabulary"]),
        (1, -1, False, ["open-vocabulary"]),
        (5, -1, False, ["linear", "ml-decoder"]),
        (17, 1, False, ["linear", "ml-decoder", "open-vocabulary"]),
        (17, 1, True, ["linear", "ml-decoder"]),
    ],
)
def test_default_heads(
    siglip_directory, tmp_path, align_names, images_per_class, sign, finetune, expected
):
    align_names(sign)
    backbone, images = Backbone(str(siglip_directory)), write_data(tmp_path, images_per_class).train
    settings = replace(SETTINGS, finetune=finetune)
    trainer = Trainer.from_backbone(backbone, images, settings, tmp_path / "cache")
    assert [recipe.name for recipe in select_recipes(backbone, trainer)] == expected


@pytest.mark.parametrize("finetune", [False, True])
def test_model_on_a_transformers_backbone_gives_its_validation_logits(
    siglip_directory, tmp_path, finetune
):
    data = write_data(tmp_path, 17)
    data = replace(data, val=data.train.subset([0, 20, 40]), val_is_held_out=False)
    settings, backbone = replace(SETTINGS, finetune=finetune), Backbone(str(siglip_directory))
    result = train_classifier(data, backbone, settings, cache=tmp_path / "cache")
    result.classifier.save(tmp_path / "model")
    expected = result.blends["model"].combine_logits(result.val_logits).softmax(1)
    actual = load_classifier(tmp_path / "model").predict(list(data.val.paths))
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("is_blend", [False, True])
@pytest.mark.parametrize("multi_label", [True, False])
def test_from_adds_a_name_and_keeps_the_other_logits(
    siglip_directory, tmp_path, align_names, multi_label, is_blend
):
    align_names()
    base = create_classifier(["red", "green"], siglip_directory, multi_label)
    if is_blend:
        head = BlendedHead(LinearHead(EMBED_DIM, 2), base.model.get_classifier(), 0.75)
        replace_head(base.model, head=lambda _: head)
    data = write_data(tmp_path, 2, multi_label)
    extended = extend_classifier(base, data, SETTINGS, cache=tmp_path / "cache").classifier
    assert list(extended.class_names) == list(COLORS)
    pixels = torch.randn(2, 3, *base.preprocessing.size)
    assert_close(extended.model(pixels).logits[:, :2], base.model(pixels).logits)
    probabilities = predict_colors(extended, tmp_path)[:, 2]
    assert probabilities[2] > 0.5 > probabilities[:2].max()


@pytest.mark.parametrize("multi_label", [True, False])
def test_from_applies_the_fitted_correction_to_a_blend(siglip_directory, tmp_path, multi_label):
    base = create_classifier(list(COLORS), siglip_directory, multi_label)
    member = base.model.get_classifier()
    replace_head(base.model, head=lambda _: BlendedHead(LinearHead(EMBED_DIM, 3), member, 0.25))
    data = write_data(tmp_path, 3, multi_label)
    updated = extend_classifier(base, data, SETTINGS, cache=tmp_path / "cache").classifier

    images = data.train.with_classes(list(COLORS))
    pixels = torch.stack([base.pixels(path) for path in images.paths])
    with torch.no_grad():
        logits = base.model(pixels).logits
        embeddings = member.pool(base.model.spatial_features(pixels), None, False)[:, 0]
        scale, weight, bias = fit_correction(logits, embeddings, images.targets)
        expected = scale * logits + F.linear(embeddings, weight, bias)
        assert_close(updated.model(pixels).logits, expected, rtol=0, atol=0.02)


def test_correction_learns_meaningless_names_and_ignores_unknown_labels(monkeypatch):
    embeddings, logits = F.normalize(torch.randn(200, 8)), torch.randn(200, 3)
    targets = (embeddings[:, :3] > 0).to(torch.int8)
    masked = targets.masked_fill(torch.rand(200, 3) < 0.6, -1)
    expected = scale, weight, bias = fit_correction(logits, embeddings, masked)
    predictions = scale * logits + F.linear(embeddings, weight, bias) > 0
    assert (predictions == targets).float().mean() > 0.93
    monkeypatch.setattr(correction, "BLOCK_NUMEL", 200)
    assert_close(fit_correction(logits, embeddings, masked), expected, rtol=0, atol=0.02)


def test_class_blocks_fit_their_own_labels(monkeypatch):
    monkeypatch.setattr(open_vocabulary, "BLOCK_NUMEL", 130)
    head, tokens = OpenVocabularyHead(8, 5, num_heads=2), torch.randn(60, 1, 8)
    embeddings = head.pool(tokens, None, False)[:, 0].detach()
    targets = embeddings[:, :5] > embeddings[:, :5].median(0).values
    get_recipe("open-vocabulary").fit_head(head, list(zip(tokens, targets, strict=True)), SETTINGS)
    assert ((head(tokens) > 0) == targets).float().mean(0).min() > 0.8


def test_unsupported_backbone_or_finetuning_raises(siglip_directory, tmp_path):
    data, options = write_data(tmp_path, 1), {"recipe": get_recipe("open-vocabulary")}
    with pytest.raises(InputError, match="no text encoder"):
        train_classifier(data, Backbone("test_resnet", pretrained=False), cache=tmp_path, **options)
    backbone, settings = Backbone(str(siglip_directory)), replace(SETTINGS, finetune=True)
    with pytest.raises(InputError, match="omit --finetune"):
        train_classifier(data, backbone, settings, cache=tmp_path, **options)
