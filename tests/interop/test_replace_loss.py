"""`replace_loss` against transformers' own losses."""

import copy
import pickle
import random
from functools import partial

import pytest
import torch
import transformers
from torch.testing import assert_close

from devtools import DEVICE
from devtools.baselines.detectors import DetectorLossCase, build_detector, make_targets
from devtools.launch_counter import record_launches
from mlkernels import replace_loss
from mlkernels.interop.replace_loss import LOSS_CLASSES
from tests.harness import backend_context

FAMILIES = [name.removesuffix("ForObjectDetection") for name in LOSS_CLASSES]
CLASS_COUNT = 4


@pytest.fixture(autouse=True)
def stable_argsort(monkeypatch):
    """DEIMv2 breaks ties between equally frequent matches by an unstable sort."""
    monkeypatch.setattr(torch, "argsort", partial(torch.argsort, stable=True))


def build_model(family, **options):
    """Return a detector with two decoder layers and random weights, for 64 x 64 images."""
    resnet = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    stages = {"out_indices": [2, 3, 4]}
    vit = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 16, "num_queries": 7}
    encoder = {"encoder_layers": 1, "encoder_ffn_dim": 16, "auxiliary_loss": True}
    if family == "Yolos":
        sizes = {**vit, "intermediate_size": 16, "image_size": [64, 64], "num_detection_tokens": 7}
    elif family in ("LwDetr", "RfDetr"):
        backbone = transformers.LwDetrViTConfig
        if family == "RfDetr":
            backbone = transformers.RfDetrDinov2Config
        else:
            sizes["projector_scale_factors"] = [1.0]
        backbone = backbone(**vit, image_size=64, patch_size=8, num_windows=1, out_indices=[1])
        sizes |= {"backbone_config": backbone, "group_detr": 2}
    elif family in ("RTDetr", "RTDetrV2", "DFine", "Deimv2"):
        sizes |= encoder | {
            "backbone_config": transformers.RTDetrResNetConfig(**resnet, **stages),
            "encoder_hidden_dim": 32,
            "encoder_in_channels": [8] * 3,
            "decoder_in_channels": [32] * 3,
            "num_denoising": 6,
        }
    else:
        sizes |= encoder | {"backbone_config": transformers.ResNetConfig(**resnet, **stages)}
        sizes |= {"hidden_size": 32} if family == "DabDetr" else {}
    model = build_detector(family, num_labels=CLASS_COUNT, **sizes | options)
    with torch.no_grad():  # Zero-initialized heads would give tied costs.
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    return model.to(DEVICE)


def assert_gradients_close(actual, expected):
    """Compare to 1e-4 of the largest expected entry; a missing gradient counts as zero."""
    tolerance = 1e-4 * max(grad.abs().max() for grad in expected if grad is not None).item()
    for pair in zip(actual, expected, strict=True):
        difference = torch.sub(*(torch.tensor(0.0) if grad is None else grad for grad in pair))
        assert difference.abs().max() <= tolerance


def assert_case_agrees(case):
    results = [case.compute_loss(function) for function in (case.fused, case.baseline)]
    assert_close(*results, rtol=1e-4, atol=1e-6)
    gradients = [torch.autograd.grad(r[0], case.leaves, allow_unused=True) for r in results]
    for actual, expected in zip(*gradients, strict=True):
        if actual is not None or expected is not None:
            assert_gradients_close([actual], [0 * actual if expected is None else expected])


def make_case(family, box_counts, sizes=(6, 5, 3), device=DEVICE, **options):
    if family in ("LwDetr", "RfDetr"):
        options.setdefault("group_detr", 2)
    if family in ("RTDetr", "RTDetrV2", "DFine", "Deimv2"):
        options.setdefault("num_denoising", 6)
    if family == "Yolos":
        options["auxiliary_loss"] = False
    return DetectorLossCase(family, box_counts, sizes, device, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_model_gives_the_same_loss_and_parameter_gradients(family):
    model, images = build_model(family), torch.randn(3, 3, 64, 64, device=DEVICE)
    fused, labels = replace_loss(copy.deepcopy(model)), make_targets([3, 0, 1], CLASS_COUNT, DEVICE)
    assert fused.state_dict().keys() == model.state_dict().keys()

    def run_step(model, is_training):
        torch.manual_seed(1)
        with torch.set_grad_enabled(is_training):
            output = model.train(is_training)(pixel_values=images, labels=labels)
        if is_training:
            output.loss.backward()
        return output.loss, output.loss_dict, output.auxiliary_outputs

    for is_training in (True, False):
        actual, expected = (run_step(m, is_training) for m in (fused, model))
        assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert_gradients_close(*([p.grad for p in m.parameters()] for m in (fused, model)))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_sizes(family, backend):
    generator = random.Random(family + backend)
    trial_count, max_boxes, max_layers = (4, 14, 4) if backend == "torch" else (1, 3, 2)
    for _ in range(trial_count):
        box_counts = [generator.randint(1, max_boxes), 0, generator.randint(0, max_boxes)]
        sizes = generator.randint(4, 30), generator.randint(2, 40), generator.randint(2, max_layers)
        with backend_context(backend):
            assert_case_agrees(make_case(family, box_counts[: trial_count + 1], sizes))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("box_counts", [[0, 0], [9, 2]], ids=["no boxes", "more than queries"])
def test_extreme_box_counts(family, box_counts):
    assert_case_agrees(make_case(family, box_counts))


@pytest.mark.parametrize("family", ["Detr", "Deimv2"])
def test_target_whose_center_is_outside_the_image(family):
    """A random crop gives such boxes, unless the pipeline clips them."""
    case = make_case(family, [2])
    case.targets[0]["boxes"][:, :2] = torch.tensor([[-0.05, 1.05], [0.5, -0.02]])
    assert_case_agrees(case)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {"auxiliary_loss": False}) for family in FAMILIES),
        ("Detr", {"eos_coefficient": 0.3, "class_cost": 9, "giou_loss_coefficient": 1}),
        ("DeformableDetr", {"focal_alpha": 0.6, "bbox_cost": 1, "bbox_loss_coefficient": 3}),
        ("LwDetr", {"focal_alpha": 0.6, "class_loss_coefficient": 3, "group_detr": 4}),
        ("RTDetr", {"use_focal_loss": False, "matcher_class_cost": 20.0, "num_denoising": 0}),
        ("RTDetr", {"matcher_alpha": 0.9, "matcher_gamma": 0.5, "focal_loss_gamma": 1.5}),
        ("RTDetr", {"weight_loss_vfl": 2.0, "weight_loss_bbox": 0.5, "focal_loss_alpha": 0.2}),
        ("DFine", {"up": 0.2, "reg_scale": 8.0, "max_num_bins": 8, "weight_loss_ddf": 4.0}),
        ("Deimv2", {"mal_alpha": 0.5, "use_dense_one_to_one": False, "weight_loss_mal": 2.0}),
    ],
    ids=str,
)
def test_config_options(family, options):
    assert_case_agrees(make_case(family, [3, 2], **options))


@pytest.mark.parametrize("family", ["Detr", "LwDetr", "RTDetr", "Deimv2"])
def test_host_reads_no_value_and_launch_count_is_constant(family):
    def count_launches(batch_size, layer_count):
        case = make_case(family, [2, 1] * batch_size, (6, 5, layer_count), "cpu")
        to_meta = lambda t: t.to("meta") if torch.is_tensor(t) else t  # noqa: E731
        case.logits, case.boxes = to_meta(case.logits), to_meta(case.boxes)
        case.keywords = {name: to_meta(value) for name, value in case.keywords.items()}
        case.leaves = [case.logits, case.boxes]
        return len(record_launches(lambda: case.run_step(case.fused)))

    assert count_launches(1, 2) == count_launches(4, 6)


@pytest.mark.parametrize("family", ["Detr", "LwDetr", "Deimv2"])
def test_bfloat16_predictions_under_autocast_are_scored_in_float32(family):
    case = make_case(family, [3, 1])
    rounded = case.logits.detach().bfloat16()
    case.logits = rounded.float()
    expected = case.compute_loss(case.fused)[:2]
    case.logits = rounded
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_close(case.compute_loss(case.fused)[:2], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Detr", "LwDetr", "RTDetr", "Deimv2"])
def test_step_does_not_synchronize(family):
    case = make_case(family, [3, 0, 2])
    expected = case.run_step(case.fused)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = case.run_step(case.fused)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, expected)


def test_trainer_gives_the_same_weights(tmp_path):
    model = build_model("RTDetrV2")
    fused = replace_loss(copy.deepcopy(model))
    labels = make_targets([2, 1, 0, 3], CLASS_COUNT)
    dataset = [{"pixel_values": torch.randn(3, 64, 64), "labels": target} for target in labels]

    def collate(rows):
        images = torch.stack([row["pixel_values"] for row in rows])
        return {"pixel_values": images, "labels": [row["labels"] for row in rows]}

    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        report_to="none",
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    losses = [
        transformers.Trainer(m, arguments, collate, dataset).train().training_loss
        for m in (fused, model)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert_close(fused.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)


def test_copies_have_their_own_training_mode():
    model = replace_loss(build_model("Detr").eval())
    assert not model.loss_function.__self__.training
    for model_copy in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert model_copy.train().loss_function.__self__.training
        assert not model.loss_function.__self__.training


def test_final_predictions_of_a_custom_forward_are_used():
    class CustomDetector(transformers.DeformableDetrForObjectDetection):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    model = CustomDetector(build_model("DeformableDetr").config)
    wrapper = torch.nn.Sequential(model)
    assert replace_loss(wrapper) is wrapper
    case = make_case("DeformableDetr", [2])
    final = 2 * case.logits[-1], case.targets, DEVICE, case.boxes[-1]
    arguments = *final, case.config, case.logits, case.boxes
    assert_close(model.loss_function(*arguments)[1], case.baseline(*arguments)[1])


def test_unsupported_models_and_options_raise():
    with pytest.raises(TypeError, match="does not support Linear; expected one of"):
        replace_loss(torch.nn.Linear(1, 1))
    with torch.device("meta"):
        backbone = transformers.ResNetConfig(out_indices=[1, 2, 3, 4])
        config = transformers.DetrConfig(backbone_config=backbone)
        segmenter = transformers.DetrForSegmentation(config)
    with pytest.raises(TypeError, match="does not support DetrForSegmentation"):
        replace_loss(segmenter)
    with pytest.raises(ValueError, match=r"config\.auxiliary_loss=True"):
        replace_loss(build_model("Yolos", auxiliary_loss=True))
    with pytest.raises(ValueError, match=r"config\.focal_alpha from 0 to 1, got -1"):
        replace_loss(build_model("DeformableDetr", focal_alpha=-1.0))


@pytest.mark.parametrize("family", ["Detr", "RTDetr"])
def test_unknown_loss_argument_raises(family):
    case = make_case(family, [2])
    expected = case.compute_loss(case.fused)[0]
    case.keywords |= {"num_items_in_batch": 2, "output_hidden_states": True, "pred_masks": None}
    assert case.compute_loss(case.fused)[0] == expected
    case.keywords["pred_masks"] = torch.zeros(1)
    with pytest.raises(TypeError, match=r"unknown loss arguments \['pred_masks'\]"):
        case.compute_loss(case.fused)
