"""The saving and loading functions of transformers and timm, after `replace_head`."""

import pytest
import timm
import torch
import transformers
from PIL import Image
from timm.models._hub import save_for_hf
from torch.testing import assert_close
from torch.utils.data import StackDataset

from mlkernels import (
    AsymmetricLoss,
    LinearHead,
    ZeroShotMLDecoder,
    add_experts,
    from_pretrained,
    replace_head,
    save_pretrained,
)
from tests.interop.models import SMALL, build_timm_vit, build_transformers_vit, train_briefly


@pytest.fixture
def images():
    return torch.randn(4, 3, 64, 64)


def create_trainer(model, directory, **columns):
    arguments = transformers.TrainingArguments(
        directory,
        max_steps=2,
        save_steps=1,
        learning_rate=0.01,
        per_device_train_batch_size=4,
        logging_steps=1,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    return transformers.Trainer(model, arguments, train_dataset=StackDataset(**columns))


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "20KB"}])
def test_transformers_save_pretrained(options, images, tmp_path):
    names = dict(enumerate("abcde"))
    model = replace_head(build_transformers_vit(num_labels=5, id2label=names), 5, **SMALL)
    train_briefly(model, images).save_pretrained(tmp_path, **options)
    loaded = from_pretrained(tmp_path)
    assert_close(loaded(images).logits, model(images).logits, rtol=0, atol=0)
    assert (loaded.config.id2label, loaded.class_names) == (names, list("abcde"))


@pytest.mark.parametrize("save", [save_pretrained, lambda model, path: model.save_pretrained(path)])
def test_transformers_loaders_raise_an_error_that_names_mlkernels(save, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    save(replace_head(build_transformers_vit(), 5, **SMALL), directory)
    for load in (
        transformers.AutoModelForImageClassification.from_pretrained,
        transformers.ViTForImageClassification.from_pretrained,
        lambda path: transformers.pipeline("image-classification", model=path),
    ):
        with pytest.raises((ValueError, OSError), match="mlkernels"):
            load(str(directory))


def test_transformers_save_pretrained_after_resizing_the_head(images, tmp_path):
    model = replace_head(build_transformers_vit(), 2, **SMALL).eval()
    model.class_names = ["cat", "dog"]
    model.classifier.add_classes(1)
    model.save_pretrained(tmp_path)
    assert_close(from_pretrained(tmp_path)(images).logits, model(images).logits)


def test_pipeline_takes_the_loaded_model(tmp_path):
    model = replace_head(build_transformers_vit(), 5, criterion=AsymmetricLoss(), **SMALL).eval()
    save_pretrained(model, tmp_path, class_names=list("abcde"))
    transformers.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessor.from_pretrained(tmp_path)
    classify = transformers.pipeline(
        "image-classification", from_pretrained(tmp_path), image_processor=processor, device="cpu"
    )
    image = Image.new("RGB", (64, 64), "red")
    expected = model(**processor(image, return_tensors="pt")).logits[0].sigmoid().tolist()
    actual = {item["label"]: item["score"] for item in classify(image)}
    assert actual == pytest.approx(dict(zip("abcde", expected, strict=True)), abs=1e-5)


def test_push_to_hub_uploads_the_mlkernels_config(tmp_path, monkeypatch):
    model, calls = replace_head(build_transformers_vit(), 5, **SMALL), []
    monkeypatch.setattr(type(model), "push_to_hub", lambda _, *a, **k: calls.append((a, k)))
    model.save_pretrained(tmp_path, push_to_hub=True, repo_id="owner/tagger", private=True)
    assert calls == [(("owner/tagger",), {"private": True})]


def test_trainer_uses_the_criterion_and_its_checkpoints_load_and_resume(images, tmp_path):
    def build_model():
        criterion = AsymmetricLoss(gamma_neg=2)
        return replace_head(build_transformers_vit(), 5, criterion=criterion, dropout=0.0, **SMALL)

    model, columns = build_model(), {"pixel_values": images, "labels": torch.eye(5)[:4]}
    expected_loss = AsymmetricLoss(gamma_neg=2)(model(images).logits, columns["labels"]).item()
    trainer = create_trainer(model, tmp_path, **columns)
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(expected_loss, rel=1e-4)
    expected = model.eval()(**columns)
    assert_close(from_pretrained(tmp_path / "checkpoint-2")(**columns), expected)

    resumed = build_model()
    create_trainer(resumed, tmp_path, **columns).train(str(tmp_path / "checkpoint-1"))
    assert_close(resumed.eval()(**columns), expected, rtol=1e-4, atol=1e-4)


def test_trainer_with_a_zero_shot_head(images, tmp_path):
    def build_head(in_features):
        return ZeroShotMLDecoder(in_features, 6, word_vectors=torch.randn(5, 6), **SMALL)

    model = replace_head(build_transformers_vit(), head=build_head)
    create_trainer(model, tmp_path, pixel_values=images, labels=torch.eye(5)[:4]).train()
    assert_close(from_pretrained(tmp_path / "checkpoint-2")(images), model.eval()(images))


@pytest.mark.parametrize("column", ["x", "pixel_values"])
def test_trainer_with_a_timm_model(column, images, tmp_path):
    model = replace_head(build_timm_vit(), 5, criterion=AsymmetricLoss(), dropout=0.0, **SMALL)
    labels = torch.eye(5)[:4]
    expected_loss = model(images, labels=labels).loss.item()
    trainer = create_trainer(model, tmp_path, labels=labels, **{column: images})
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize("safe_serialization", [False, True])
@pytest.mark.parametrize(
    "attach",
    [
        lambda model: replace_head(model, 5, **SMALL),
        lambda model: replace_head(model, head=lambda in_features: LinearHead(in_features, 5)),
        lambda model: add_experts(model, [9, 7, 5, 3, 1]),
    ],
)
def test_timm_save_for_hf(attach, safe_serialization, images, tmp_path):
    model = train_briefly(attach(build_timm_vit()), images)
    save_for_hf(model, tmp_path, {"label_names": list("abcde")}, None, safe_serialization)
    loaded = from_pretrained(tmp_path)
    assert_close(loaded(images), model(images), rtol=0, atol=0)
    assert loaded.class_names == list("abcde")
    with pytest.raises(TypeError, match="mlkernels"):
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    with pytest.raises(TypeError, match="mlkernels"):
        transformers.AutoModelForImageClassification.from_pretrained(tmp_path)


def test_outdated_weights_beside_those_of_save_for_hf_raise(images, tmp_path):
    model = replace_head(build_timm_vit(), 5, **SMALL)
    save_pretrained(model, tmp_path)
    save_for_hf(train_briefly(model, images), tmp_path)
    with pytest.raises(ValueError, match="hold different weights"):
        from_pretrained(tmp_path)


def test_string_keys_of_id2label_are_in_numeric_order(tmp_path):
    names = list("abcdefghijkl")
    model = replace_head(build_transformers_vit(), len(names), **SMALL)
    model.config.id2label = {str(index): name for index, name in enumerate(names)}
    model.save_pretrained(tmp_path)
    assert from_pretrained(tmp_path).class_names == names


def test_pretrained_cfg_of_the_caller_is_not_modified():
    model = build_timm_vit()
    earlier, assigned = model.pretrained_cfg, dict(model.pretrained_cfg)
    assert "mlkernels" in replace_head(model, 5, **SMALL).pretrained_cfg
    model.pretrained_cfg = assigned
    model.pretrained_cfg["crop_pct"] = 0.25
    assert timm.data.resolve_model_data_config(model)["crop_pct"] == 0.25
    assert "mlkernels" not in earlier | assigned
