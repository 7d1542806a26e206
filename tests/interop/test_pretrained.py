"""`save_pretrained` and `from_pretrained`."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.testing import assert_close

from mlkernels import (
    YOLOS,
    ACEHead,
    AsymmetricLoss,
    BlendedHead,
    CTranHead,
    FusedMLDecoder,
    LinearHead,
    SetLoss,
    TransFG,
    ZeroShotMLDecoder,
    add_experts,
    for_inference,
    from_pretrained,
    load_config,
    replace_head,
    save_pretrained,
)
from tests.interop.models import (
    SMALL,
    build_timm_vit,
    build_torchvision_vit,
    build_transformers_vit,
    get_logits,
    train_briefly,
)

pytestmark = pytest.mark.filterwarnings("error:.*cannot be rebuilt")

COUNTS = [50, 20, 9, 4, 1]


def build_ace(in_features):
    def build_expert():
        return nn.Sequential(LinearHead(in_features, 8), nn.ReLU())

    return ACEHead(in_features, COUNTS, expert=build_expert, embed_dim=8)


def build_blend(in_features):
    inner = BlendedHead(LinearHead(in_features, 5), FusedMLDecoder(in_features, 5, **SMALL), 0.3)
    return BlendedHead(inner, build_ace(in_features), 0.6)


def build_sequential(in_features):
    return nn.Sequential(nn.LayerNorm(in_features, eps=0.1), nn.GELU(), LinearHead(in_features, 5))


def build_zero_shot(in_features):
    return ZeroShotMLDecoder(in_features, 6, word_vectors=torch.randn(5, 6), **SMALL)


def build_timm_wrapper():
    config = transformers.TimmWrapperConfig(architecture="test_resnet")
    return transformers.TimmWrapperForImageClassification(config)


def build_plain_classifier():
    model = timm.create_model("test_convnext", num_classes=0)
    model.reset_classifier(5, "max")
    return model


def build_experts():
    model = timm.create_model("test_resnet")
    model.reset_classifier(5, "max")
    return add_experts(model, COUNTS, 2)


def build_linear_model(backbone=None):
    return replace_head(backbone or build_timm_vit(), head=partial(LinearHead, num_classes=5))


MODELS = {
    "ml_decoder": lambda: replace_head(
        timm.create_model("test_resnet", act_layer="silu", output_stride=16), 5, **SMALL
    ),
    "ctran": lambda: replace_head(build_timm_vit(), head=lambda c: CTranHead(c, 5, embed_dim=8)),
    "zero_shot": lambda: replace_head(build_timm_vit(), head=build_zero_shot),
    "blend": lambda: replace_head(build_timm_vit(patch_size=(8, 16)), head=build_blend),
    "sequential": lambda: replace_head(build_timm_vit(), head=build_sequential),
    "torchvision": lambda: replace_head(torchvision.models.squeezenet1_1(), 5, **SMALL),
    "transformers": lambda: replace_head(build_transformers_vit(layer_norm_eps=0.1), 5, **SMALL),
    "timm_wrapper": lambda: replace_head(build_timm_wrapper(), 5, **SMALL),
    "experts": build_experts,
    "plain": build_plain_classifier,
    "transfg": lambda: TransFG(build_timm_vit(), 5, stride=10, selection="top_k", num_parts=3),
    "yolos": lambda: YOLOS(build_timm_vit(), 5, num_det_tokens=4, mid_size=48),
}
LOAD_SCRIPT = """
import pathlib, sys, torch
from mlkernels import from_pretrained
root = pathlib.Path(sys.argv[1])
images = torch.load(root / "images.pt")
with torch.no_grad():
    outputs = {path.name: from_pretrained(path)(images) for path in (root / "models").iterdir()}
torch.save({name: getattr(out, "logits", out) for name, out in outputs.items()}, root / "logits.pt")
"""


@pytest.fixture
def images():
    return torch.randn(2, 3, 64, 64)


def edit_config(directory, edit):
    config = json.loads((directory / "config.json").read_bytes())
    edit(config)
    (directory / "config.json").write_text(json.dumps(config))


def assert_same_logits(actual, expected, images):
    assert_close(get_logits(actual(images)), get_logits(expected.eval()(images)), rtol=0, atol=0)


def test_each_model_type_gives_the_same_logits_in_a_new_process(images, tmp_path):
    expected = {}
    for name, build in MODELS.items():
        model = train_briefly(build(), images)
        save_pretrained(model, tmp_path / "models" / name)
        assert sorted(os.listdir(tmp_path / "models" / name)) == [
            "config.json",
            "model.safetensors",
        ]
        with torch.no_grad():
            expected[name] = get_logits(model(images))
    torch.save(images, tmp_path / "images.pt")
    subprocess.run(
        [sys.executable, "-c", LOAD_SCRIPT, tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        check=True,
        timeout=300,
    )
    assert_close(torch.load(tmp_path / "logits.pt"), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("shufflenet_v2_x0_5", {}),
        ("googlenet", {"transform_input": True, "init_weights": False}),
    ],
)
def test_torchvision_backbone_is_identified(name, options, images, tmp_path):
    model = build_linear_model(torchvision.models.get_model(name, **options))
    save_pretrained(model, tmp_path)
    assert load_config(tmp_path).backbone["name"] == name
    assert_same_logits(from_pretrained(tmp_path), model, images)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ml_decoder", "blend", "experts"])
def test_round_trip_on_the_gpu(name, images, tmp_path):
    images = images.cuda()
    model = train_briefly(MODELS[name]().cuda(), images)
    save_pretrained(model, tmp_path)
    assert_close(from_pretrained(tmp_path, device="cuda")(images), model(images))


def test_round_trip_in_inference_mode(images, tmp_path):
    model = replace_head(timm.create_model("test_resnet"), 5, **SMALL)
    with torch.inference_mode():
        save_pretrained(model, tmp_path)
        assert_same_logits(from_pretrained(tmp_path), model, images)


def test_labels_and_metadata_round_trip(tmp_path):
    expected = {
        "class_names": ["traffic light", "狐", "c", "d", "e"],
        "preprocessing": {"size": [32, 32]},
        "thresholds": [0.1, 0.2, 0.3, 0.4, 1.0],
        "metadata": {"task": {"multi_label": True}},
    }
    save_pretrained(build_linear_model(build_transformers_vit()), tmp_path / "a", **expected)
    model = from_pretrained(tmp_path / "a")
    assert list(model.config.id2label.values()) == expected["class_names"]
    save_pretrained(model, tmp_path / "b")
    for holder in (model, load_config(tmp_path / "b")):
        assert {name: getattr(holder, name) for name in expected} == expected

    save_pretrained(replace_head(model, 3, **SMALL), tmp_path / "c")
    config = load_config(tmp_path / "c")
    assert (config.class_names, config.thresholds) == (None, None)


def test_timm_preprocessing_is_stored_without_the_weight_source(tmp_path):
    backbone = build_timm_vit(pretrained_cfg_overlay={"file": "/private/weights.pt"})
    save_pretrained(build_linear_model(backbone), tmp_path)
    expected = {"size": [64, 64], "mean": [0.5] * 3, "std": [0.5] * 3}
    assert load_config(tmp_path).preprocessing == expected
    assert "/private" not in (tmp_path / "config.json").read_text()
    assert timm.data.resolve_model_data_config(from_pretrained(tmp_path))["mean"] == (0.5,) * 3


def test_dtypes_are_restored(images, tmp_path):
    model = replace_head(build_timm_vit(), 5, **SMALL).bfloat16()
    save_pretrained(model, tmp_path / "a")
    assert_same_logits(from_pretrained(tmp_path / "a"), model, images.bfloat16())
    model.head.float().reset_parameters()
    save_pretrained(model, tmp_path / "b")
    assert_close(from_pretrained(tmp_path / "b").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_saving_changes_neither_the_model_nor_the_random_state(tmp_path):
    model = build_linear_model(timm.create_model("test_resnet")).to(
        memory_format=torch.channels_last
    )
    model.bn1.eval()
    modes = [module.training for module in model.modules()]
    state, random_state = (
        {k: v.clone() for k, v in model.state_dict().items()},
        torch.get_rng_state(),
    )
    save_pretrained(model, tmp_path)
    assert [module.training for module in model.modules()] == modes
    assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    "build_criterion",
    [
        lambda: AsymmetricLoss(gamma_neg=2, weight=torch.rand(5), pos_weight=3.0),
        lambda: nn.BCEWithLogitsLoss(pos_weight=torch.rand(5)),
        lambda: nn.CrossEntropyLoss(label_smoothing=0.2),
    ],
)
def test_criterion_is_restored(build_criterion, images, tmp_path):
    model = replace_head(build_timm_vit(), 5, criterion=build_criterion(), **SMALL).eval()
    save_pretrained(model, tmp_path)
    labels = torch.eye(5)[:2]
    assert_close(from_pretrained(tmp_path)(images, labels=labels), model(images, labels=labels))


def test_yolos_criterion_is_restored(images, tmp_path):
    criterion = SetLoss(5, l1_weight=1.0, no_object_weight=0.5)
    model = YOLOS(build_timm_vit(), 5, num_det_tokens=4, criterion=criterion).eval()
    save_pretrained(model, tmp_path)
    labels = [{"labels": torch.tensor([1]), "boxes": torch.full((1, 4), 0.4)}] * 2
    assert_close(from_pretrained(tmp_path)(images, labels).loss, model(images, labels).loss)


def test_custom_criterion_is_not_silently_replaced(images, tmp_path):
    criterion = nn.MultiLabelSoftMarginLoss(torch.rand(5))
    model = replace_head(build_transformers_vit(), 5, criterion=criterion, **SMALL)
    save_pretrained(model, tmp_path)
    loaded = from_pretrained(tmp_path)
    assert_same_logits(loaded, model, images)
    with pytest.raises(RuntimeError, match="MultiLabelSoftMarginLoss"):
        loaded(images, labels=torch.eye(5)[:2])


class MaxPoolHead(nn.Module):
    def __init__(self, in_features, num_classes, scale=1.0):
        super().__init__()
        self.linear, self.scale = nn.Linear(in_features, num_classes), scale

    def forward(self, x):
        return self.scale * self.linear(x.amax(1))


class DescribedHead(MaxPoolHead):
    def get_constructor_arguments(self):
        sizes = {"in_features": self.linear.in_features, "num_classes": self.linear.out_features}
        return sizes | {"scale": self.scale}


@pytest.mark.parametrize(
    ("build_head", "head"),
    [
        (lambda c: MaxPoolHead(c, 5), MaxPoolHead),
        (lambda c: MaxPoolHead(c, 5, 2.0), lambda c: MaxPoolHead(c, 5, 2.0)),
        (lambda c: DescribedHead(c, 5, 3.0), DescribedHead),
    ],
)
def test_custom_head(build_head, head, images, tmp_path):
    model = replace_head(build_timm_vit(), head=build_head)
    save_pretrained(model, tmp_path)
    with pytest.raises(ValueError, match=r"Head with custom code.*head="):
        from_pretrained(tmp_path)
    assert_same_logits(from_pretrained(tmp_path, head=head), model, images)


def build_modified_resnet():
    model = timm.create_model("test_resnet")
    model.act1 = nn.Tanh()  # The weight shapes do not show this change.
    return model


@pytest.mark.parametrize(
    "build_backbone",
    [
        build_modified_resnet,
        build_torchvision_vit,
        partial(build_timm_vit, act_layer=nn.Tanh),
        partial(timm.models.VisionTransformer, 64, embed_dim=16, depth=1, num_heads=2),
    ],
)
def test_custom_backbone(build_backbone, images, tmp_path):
    model = build_linear_model(build_backbone())
    with pytest.warns(UserWarning, match="backbone="):
        save_pretrained(model, tmp_path)
    with pytest.raises(ValueError, match="backbone="):
        from_pretrained(tmp_path)
    assert_same_logits(from_pretrained(tmp_path, backbone=build_backbone), model, images)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_names": ["a", "b"]}, "class_names has 2 entries, but the model has 5"),
        ({"class_names": "abcde"}, "sequence of strings"),
        ({"class_names": list("abcda")}, "'a' more than once"),
        ({"class_names": range(5)}, "only strings"),
        ({"thresholds": [0.5]}, "thresholds has 1 entries"),
        ({"thresholds": torch.full((5,), torch.nan)}, "from 0 to 1"),
        ({"metadata": {"path": Path()}}, "metadata must contain only JSON"),
    ],
)
def test_invalid_arguments_write_nothing(options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        save_pretrained(build_linear_model(), tmp_path / "model", **options)
    assert not any(tmp_path.iterdir())


def test_unsupported_models_raise(tmp_path):
    model = replace_head(build_timm_vit(), 5, **SMALL)
    for unsupported, message in [
        (nn.Sequential(model), "pass the inner module"),
        (for_inference(model), "for_inference"),
        (build_linear_model().to("meta"), "meta device"),
    ]:
        with pytest.raises(TypeError, match=message):
            save_pretrained(unsupported, tmp_path)


def test_lora_model_saves_after_merging(images, tmp_path):
    peft = pytest.importorskip("peft")
    build_transformers_vit().save_pretrained(tmp_path / "base")
    backbone = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=r"vit\..*q_proj", modules_to_save=["classifier"])
    model = peft.get_peft_model(replace_head(backbone, 5, **SMALL), config)
    expected = train_briefly(model, images)(images).logits
    with pytest.raises(TypeError, match="merge_and_unload"):
        save_pretrained(model, tmp_path / "model")
    save_pretrained(model.merge_and_unload(), tmp_path / "model")
    assert_close(from_pretrained(tmp_path / "model")(images).logits, expected)


def test_overwriting_is_explicit_and_keeps_other_files(images, tmp_path):
    (tmp_path / "README.md").write_text("card")
    save_pretrained(build_linear_model(), tmp_path)
    model = build_linear_model()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save_pretrained(model, tmp_path)
    save_pretrained(model, tmp_path, overwrite=True)
    assert_same_logits(from_pretrained(tmp_path), model, images)
    assert sorted(os.listdir(tmp_path)) == ["README.md", "config.json", "model.safetensors"]
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("rename_count", [0, 1, 2])
def test_interrupted_save_leaves_one_whole_model(rename_count, images, tmp_path, monkeypatch):
    old, new = build_linear_model(), build_linear_model(build_timm_vit(depth=1))
    save_pretrained(old, tmp_path)
    remaining, rename = iter(range(rename_count)), Path.replace

    def rename_or_interrupt(source, target):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", rename_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            save_pretrained(new, tmp_path, overwrite=True)
    assert_same_logits(from_pretrained(tmp_path), new if rename_count == 2 else old, images)
    save_pretrained(old, tmp_path, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors"]


def test_write_failure_is_an_os_error_and_leaves_no_directory(tmp_path, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise safetensors.SafetensorError("No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", raise_disk_full)
    with pytest.raises(OSError, match="No space left"):
        save_pretrained(build_linear_model(), tmp_path / "model")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c.update(format=1), "load_classifier"),
        (lambda c: c.update(format=3), "format 3"),
        (lambda c: c.pop("format"), "describes no mlkernels model"),
        (lambda c: c["head"].update(type="collections.Counter"), "unknown module type"),
        (lambda c: c["head"].pop("arguments"), "KeyError: 'arguments'"),
        (lambda c: c["backbone"].update(name="local-dir:other"), "not a model of timm"),
        (lambda c: c["backbone"]["arguments"].update(checkpoint_path="a"), "checkpoint_path"),
        (lambda c: c["backbone"]["arguments"].update(depth=3), r"blocks\.2\.norm1\.weight"),
        (lambda c: c.update(class_names=["a"]), "class_names has 1 entries"),
    ],
)
def test_invalid_config_raises(edit, message, tmp_path):
    save_pretrained(build_linear_model(), tmp_path)
    edit_config(tmp_path, edit)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


def test_code_references_in_a_transformers_config_are_ignored(images, tmp_path):
    model = build_linear_model(build_transformers_vit())
    save_pretrained(model, tmp_path)
    fields = {
        "auto_map": {"AutoModelForImageClassification": "a.B"},
        "attn_implementation": "other",
    }
    edit_config(tmp_path, lambda config: config["backbone"]["arguments"].update(fields))
    loaded = from_pretrained(tmp_path)
    assert not hasattr(loaded.config, "auto_map")
    assert_same_logits(loaded, model, images)


def test_missing_and_truncated_files_raise(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a directory nor a hub id"):
        from_pretrained(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        from_pretrained(tmp_path)
    save_pretrained(build_linear_model(), tmp_path)
    weights_path = tmp_path / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-8])
    with pytest.raises(ValueError, match="not a valid safetensors file"):
        from_pretrained(tmp_path)
    weights_path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors"):
        from_pretrained(tmp_path)


def test_hub_id_is_read_from_the_local_cache(images, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--owner--tagger"
    (repository / "refs").mkdir(parents=True)
    models = {"main": build_linear_model(), "v1": build_linear_model()}
    for index, (revision, model) in enumerate(models.items()):
        commit = str(index) * 40
        (repository / "refs" / revision).write_text(commit)
        save_pretrained(model, repository / "snapshots" / commit)
    assert_same_logits(from_pretrained("owner/tagger"), models["main"], images)
    assert_same_logits(from_pretrained("owner/tagger", revision="v1"), models["v1"], images)
    with pytest.raises(FileNotFoundError, match="owner/absent"):
        from_pretrained("owner/absent")


def test_files_with_a_similar_name_to_staging_files_are_kept(tmp_path):
    (tmp_path / ".mlkernels-cache").mkdir()
    save_pretrained(replace_head(build_timm_vit(), 3, **SMALL), tmp_path)
    assert (tmp_path / ".mlkernels-cache").is_dir()


def test_float32_experts_on_a_half_precision_backbone(tmp_path):
    model = add_experts(build_timm_vit(), [3, 2, 1]).bfloat16()
    model.get_classifier().float()
    save_pretrained(model, tmp_path)
    assert_close(from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("build_head", [build_blend, build_zero_shot, lambda c: CTranHead(c, 5)])
def test_bare_head_round_trip(build_head, tmp_path):
    head = build_head(8)
    with pytest.raises(ValueError, match="has 5 classes"):
        save_pretrained(head, tmp_path, class_names=["a"])
    save_pretrained(head, tmp_path, class_names=list("abcde"))
    loaded = from_pretrained(tmp_path)
    assert (type(loaded), loaded.class_names) == (type(head), list("abcde"))
    assert_same_logits(loaded, head, torch.randn(2, 3, 8))


@pytest.mark.parametrize("path", ["", "head", "head.layers", "blocks.0"])
def test_compiled_modules_are_saved_as_the_originals(path, images, tmp_path):
    model = replace_head(build_timm_vit(), head=lambda c: CTranHead(c, 5, embed_dim=8)).eval()
    expected, compiled = model(images), torch.compile(model.get_submodule(path), backend="eager")
    if path:
        model.set_submodule(path, compiled)
    with torch.compiler.set_stance("force_eager"):
        save_pretrained(model if path else compiled, tmp_path)
    assert_close(from_pretrained(tmp_path)(images), expected)
