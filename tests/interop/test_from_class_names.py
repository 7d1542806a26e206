import shutil

import pytest
import torch
import transformers
from torch.testing import assert_close

from mlkernels import (
    BlendedHead,
    LinearHead,
    add_classes,
    from_class_names,
    from_pretrained,
    load_config,
    replace_head,
    save_pretrained,
)
from tests.harness.siglip import EMBED_DIM, IMAGE_SIZE, MAX_LENGTH, build_siglip


@pytest.fixture
def pixels():
    return torch.randn(2, 3, IMAGE_SIZE, IMAGE_SIZE)


@pytest.mark.parametrize("image_size", [None, 24])
def test_single_label_logits_are_those_of_siglip(siglip_directory, image_size):
    names = {"cat": "cat", "17": "Traffic_light"}
    model = from_class_names(names, siglip_directory, multi_label=False, image_size=image_size)
    tokenizer = transformers.AutoTokenizer.from_pretrained(siglip_directory)
    text = tokenizer(
        ["cat", "traffic light"], padding="max_length", max_length=MAX_LENGTH, return_tensors="pt"
    )
    pixels = torch.randn(2, 3, *model.preprocessing["size"])
    expected = build_siglip()(pixel_values=pixels, interpolate_pos_encoding=True, **text)
    assert pixels.shape[2] == (image_size or IMAGE_SIZE)
    assert_close(model(pixels).logits, expected.logits_per_image)
    assert (model.class_names, model.thresholds) == (["cat", "17"], None)


def test_saved_model_loads_without_the_text_model(siglip_directory, pixels, tmp_path):
    backbone = shutil.copytree(siglip_directory, tmp_path / "backbone")
    model = from_class_names(["cat", "dog"], backbone)
    save_pretrained(model, tmp_path / "model")
    shutil.rmtree(backbone)
    loaded = from_pretrained(tmp_path / "model")
    assert_close(loaded(pixels).logits, model(pixels).logits)
    assert not any("text_model" in key for key in loaded.state_dict())
    assert loaded.preprocessing == {"size": [16, 16], "mean": [0.5] * 3, "std": [0.5] * 3}
    assert load_config(tmp_path / "model").head["arguments"]["text_model"] == str(backbone)


def test_threshold_rises_with_the_class_count(siglip_directory):
    assert from_class_names([*map(str, range(60))], siglip_directory).thresholds == [0.75] * 60


def test_add_classes_embeds_the_new_names(siglip_directory, pixels):
    expected = from_class_names(["cat", "dog", "fox"], siglip_directory)
    model = add_classes(from_class_names(["cat"], siglip_directory), 1, class_names=["dog"])
    vectors = expected.get_classifier().text_vectors[2:]
    add_classes(model, 1, class_names=["17"], text_vectors=3 * vectors)
    assert_close(model(pixels).logits, expected(pixels).logits)
    assert (model.class_names, model.thresholds) == (["cat", "dog", "17"], [0.5] * 3)

    head = model.get_classifier()
    replace_head(model, head=lambda _: BlendedHead(LinearHead(EMBED_DIM, 3), head))
    add_classes(model, 1, class_names=["fox"])
    assert_close(head.text_vectors[3:], vectors)
    with pytest.raises(ValueError, match="cannot embed"):
        add_classes(model, 1, class_names=["狐"])
    assert model.get_classifier().out_features == 4
    with pytest.raises(TypeError, match="text_vectors requires an OpenVocabularyHead"):
        add_classes(LinearHead(EMBED_DIM, 3), 1, text_vectors=vectors)


@pytest.mark.parametrize(
    ("names", "multi_label", "message"),
    [
        ("cat", True, "sequence of strings"),
        ([], True, "at least 1"),
        (["cat"], False, "at least 2"),
        (["cat", "cat"], True, "unique"),
        ({"cat": None}, True, "description must be a string"),
    ],
)
def test_invalid_names_raise(siglip_directory, names, multi_label, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_class_names(names, siglip_directory, multi_label=multi_label)
