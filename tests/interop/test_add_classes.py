"""`add_classes` on heads and on models."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mlkernels import (
    ACEHead,
    AsymmetricLoss,
    BlendedHead,
    CTranHead,
    FusedMLDecoder,
    LinearHead,
    add_classes,
    from_pretrained,
    replace_head,
    save_pretrained,
)
from tests.interop.models import SMALL, build_timm_vit, build_transformers_vit, get_logits

HEADS = {
    "ml_decoder": lambda c: FusedMLDecoder(c, 10, num_groups=5, **SMALL),
    "linear": lambda c: LinearHead(c, 10),
    "blend": lambda c: BlendedHead(LinearHead(c, 10), HEADS["ml_decoder"](c)),
    "blend_with_ace": lambda c: BlendedHead(LinearHead(c, 10), ACEHead(c, [3, 9] * 5)),
    "sequential": lambda c: nn.Sequential(nn.Dropout(), HEADS["ml_decoder"](c)),
}


@pytest.fixture
def images():
    return torch.randn(2, 3, 64, 64)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("build_backbone", [build_timm_vit, build_transformers_vit])
def test_existing_logits_are_unchanged(name, build_backbone, images, tmp_path):
    model = replace_head(build_backbone(), head=HEADS[name]).eval()
    expected = get_logits(model(images))
    assert add_classes(model, 3) is model
    assert (model.config.num_labels if hasattr(model, "config") else model.num_classes) == 13
    save_pretrained(model, tmp_path)
    actual = get_logits(from_pretrained(tmp_path)(images))
    assert_close(actual, get_logits(model(images)))
    assert actual.shape == (2, 13)
    assert_close(actual[:, :10], expected)


def test_bare_head():
    head = CTranHead(8, 4)
    assert add_classes(head, 2) is head
    assert head(torch.randn(2, 3, 8)).shape == (2, 6)


@pytest.mark.parametrize("build_backbone", [build_timm_vit, build_transformers_vit])
def test_names_thresholds_and_class_weights_are_extended(build_backbone, images, tmp_path):
    criterion = AsymmetricLoss(weight=torch.tensor([2.0, 3.0]))
    model = replace_head(build_backbone(), 2, criterion=criterion, **SMALL)
    save_pretrained(model, tmp_path, class_names=["cat", "dog"], thresholds=[0.1, 0.2])
    model = add_classes(add_classes(from_pretrained(tmp_path), 1, class_names=["fox"]), 1)
    save_pretrained(model, tmp_path, overwrite=True)
    model = from_pretrained(tmp_path)
    assert model.class_names == ["cat", "dog", "fox", "LABEL_3"]
    assert model.thresholds == [0.1, 0.2, 0.5, 0.5]
    assert model.criterion.weight.tolist() == [2, 3, 1, 1]
    assert model(images, labels=torch.eye(4)[:2]).loss.isfinite()


@pytest.mark.parametrize(
    ("count", "class_names", "message"),
    [(0, None, "count"), (2, ["fox"], "sequence of 2 names"), (1, ["cat"], "'cat' more than once")],
)
def test_invalid_arguments_leave_the_model_unchanged(count, class_names, message):
    model = replace_head(build_timm_vit(), 2, **SMALL)
    model.class_names = ["cat", "dog"]
    with pytest.raises(ValueError, match=message):
        add_classes(model, count, class_names=class_names)
    assert (model.head.out_features, model.class_names) == (2, ["cat", "dog"])


def test_unsupported_head_raises_and_is_unchanged():
    blend = BlendedHead(LinearHead(8, 3), nn.Linear(8, 3))
    for head, name in [(blend, "Linear has no"), (ACEHead(8, [3, 2, 1]), "got ACEHead")]:
        with pytest.raises(TypeError, match=name):
            add_classes(head, 1)
    assert blend.first.out_features == 3


def test_head_is_found_in_a_custom_module(images):
    tagger = replace_head(build_timm_vit(), 2, **SMALL)
    tagger.class_names = ["cat", "dog"]
    loss = AsymmetricLoss(weight=torch.tensor([2.0, 3.0]))
    model = nn.ModuleDict({"net": nn.Sequential(tagger, nn.Sigmoid()), "loss": loss})
    add_classes(model, 1, class_names=["fox"])
    assert model.net(images).shape == (2, 3)
    assert (tagger.num_classes, tagger.class_names) == (3, ["cat", "dog", "fox"])
    assert loss.weight.tolist() == [2, 3, 1]


def test_module_without_exactly_one_output_head_raises():
    with pytest.raises(ValueError, match=r"2 heads, at \['0', '1'\]"):
        add_classes(nn.ModuleList([LinearHead(8, 3), LinearHead(8, 3)]), 1)
    with pytest.raises(TypeError, match="got Sequential"):
        add_classes(nn.Sequential(LinearHead(8, 3), nn.Linear(3, 3)), 1)
