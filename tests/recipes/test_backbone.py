import copy
import json

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from torch.testing import assert_close

from mlkernels.recipes import Backbone, InputError, Task, get_recipe, preprocessing_for
from mlkernels.recipes.backbone import call_model


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture(scope="module")
def state():
    return timm.create_model("test_resnet").state_dict()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"model_state_dict": state, "epoch": 3, "optimizer": {"state": {0: {}}}},
        lambda state: {"state_dict": add_prefix("model.backbone.", state) | {"fc": torch.ones(1)}},
        lambda state: {"net": add_prefix("module.", state)},
    ],
)
def test_weights_load_from_training_checkpoints(tmp_path, state, wrap):
    torch.save(wrap(state), tmp_path / "a.pth")
    model = Backbone("test_resnet", weights=tmp_path / "a.pth").create()
    expected = {key: value for key, value in state.items() if not key.startswith("fc.")}
    assert_close(model.state_dict(), expected)
    assert "state_dict" not in model.pretrained_cfg


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {k: v for k, v in state.items() if k != "bn1.bias"}, "lacks 1 .*bn1.bias"),
        (lambda state: state | {"layer1.1.conv1.weight": torch.ones(1)}, "layer1.1.conv1"),
        (lambda state: {"student": state, "teacher": state}, "several models"),
        (lambda state: timm.create_model("test_vit").state_dict(), "lacks"),
    ],
)
def test_mismatched_weights_raise(tmp_path, state, change, message):
    torch.save(change(state), tmp_path / "a.pth")
    with pytest.raises(InputError, match=message):
        Backbone("test_resnet", weights=tmp_path / "a.pth").create()


def test_position_embedding_is_resampled(tmp_path):
    state = timm.create_model("test_vit").state_dict()
    save_file(state, tmp_path / "a.safetensors")
    model = Backbone("test_vit", 32, weights=tmp_path / "a.safetensors").create()
    assert model.pos_embed.shape[1] == 5
    assert_close(model.cls_token, state["cls_token"])


def test_weights_override_those_of_a_local_directory(tmp_path, state):
    other = timm.create_model("test_resnet")
    config = {"architecture": "test_resnet", "pretrained_cfg": other.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(other.state_dict(), tmp_path / "model.safetensors")
    torch.save(state, tmp_path / "a.pth")
    model = Backbone(f"local-dir:{tmp_path}", weights=tmp_path / "a.pth").create()
    assert_close(model.conv1[0].weight, state["conv1.0.weight"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_resnet", {"global_pool": "max"}),
        ("test_convnext", {}),
        ("mobilenetv3_small_050", {}),
        ("deit_tiny_distilled_patch16_224", {"depth": 1}),
    ],
)
def test_pooled_linear_model_applies_the_head_to_pooled_features(name, options):
    backbone = Backbone(name, 32, pretrained=False, options=options).extractor(pooled=True)
    recipe, task = get_recipe("stock"), Task(["a", "b"], [1, 1], False)
    images = torch.randn(2, 3, 32, 32)
    features = backbone(images)
    head, model = recipe.head(features.shape[1], task), recipe.model(copy.deepcopy(backbone), task)
    recipe.load_head(model, head.state_dict())
    assert_close(model.eval()(images), head(features))


def write_vit(directory, processor):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=1, image_size=16, patch_size=4, **sizes)
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model.vit


@pytest.mark.parametrize("image_size", [None, 24])
def test_transformers_backbone_has_the_features_and_preprocessing_of_its_checkpoint(
    tmp_path, image_size
):
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    processor = transformers.BitImageProcessor(crop_size=16, image_mean=mean, image_std=std)
    original, backbone = write_vit(tmp_path, processor), Backbone(str(tmp_path), image_size)
    preprocessing, size = preprocessing_for(backbone.create()), image_size or 16
    assert (preprocessing.size, preprocessing.mean, preprocessing.std) == ([size] * 2, mean, std)
    pixels = torch.randn(2, 3, size, size)
    expected = original(pixels, interpolate_pos_encoding=True).last_hidden_state
    assert_close(call_model(backbone.extractor(), pixels), expected[:, 1:])
    assert_close(call_model(backbone.extractor(pooled=True), pixels), expected[:, 0])


def test_transformers_backbone_that_would_give_wrong_features_raises(tmp_path):
    write_vit(tmp_path, transformers.ViTImageProcessor(size=16))
    with pytest.raises(InputError, match="lacks 16 weights"):
        Backbone(str(tmp_path), options={"num_hidden_layers": 2}).create()
    transformers.MobileViTImageProcessor().save_pretrained(tmp_path)  # It gives BGR.
    with pytest.raises(InputError, match="not a normalization of RGB channels"):
        Backbone(str(tmp_path)).create()


@pytest.mark.parametrize("name", ["test_resnet", "timm/test_resnet.r160_in1k", "owner/model"])
def test_unreachable_hub_error_message(name, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match="Hub is unreachable"):
        Backbone(name).create()
