import pytest
import torch
from torch.testing import assert_close

from mlkernels.recipes import Task, get_recipe
from mlkernels.recipes.evaluation import Calibration
from mlkernels.recipes.training.blend import Blend, fit_blend, is_significantly_better


@pytest.mark.parametrize("multi_label", [False, True])
def test_weights_shrink_toward_equal_and_noise_is_dropped(multi_label):
    logits = dict(zip(("a", "b", "noise"), torch.randn(3, 3000, 5), strict=True))
    common = 2 * torch.randn(3000, 5)
    logits |= {name: common + 0.5 * logits[name] for name in "ab"}
    true_logits = 0.2 * logits["a"] + 0.8 * logits["b"]
    if multi_label:
        targets = (true_logits - 2).sigmoid().bernoulli().bool()
    else:
        targets = true_logits.softmax(1).multinomial(1)[:, 0]
    weights = fit_blend(logits, targets, None).weights
    assert weights == pytest.approx({"a": 0.34, "b": 0.66}, abs=0.04)


def test_blend_does_not_depend_on_the_scale_of_a_head():
    """A high learning rate gives large logits, and so a small coefficient."""
    logits = dict(zip("ab", 2 * torch.randn(2, 300, 5), strict=True))
    targets = (logits["a"] + 0.5 * logits["b"]).softmax(1).multinomial(1)[:, 0]
    expected, actual = (
        fit_blend(values, targets, None).calibrate(values, targets).combine_logits(values)
        for values in (logits, logits | {"a": 100 * logits["a"]})
    )
    assert_close(actual, expected, atol=0.05, rtol=0.01)


def test_unknown_labels_do_not_affect_the_weights():
    logits = dict(zip("ab", 2 * torch.randn(2, 400, 5), strict=True))
    targets = (logits["a"] + 0.5 * logits["b"]).sigmoid().bernoulli().to(torch.int8)
    expected = fit_blend({k: v[:200] for k, v in logits.items()}, targets[:200], None).weights
    targets[200:] = -1
    assert fit_blend(logits, targets, None).weights == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(("class_count", "expected"), [(1, False), (10, True)])
def test_gain_on_one_rare_image_is_not_significant(class_count, expected):
    targets = torch.tensor([0] * 50 + list(range(1, class_count + 1)))
    baseline, logits = (torch.eye(11)[indices] for indices in (0 * targets, targets))
    assert is_significantly_better(logits, baseline, targets) == expected
    assert not is_significantly_better(baseline, logits, targets)


def test_adjustment_of_calibrated_logits_is_one():
    log_prior = torch.linspace(1.5, -1.5, 5)
    targets = log_prior.softmax(0).multinomial(5000, replacement=True)
    features = torch.randn(5000, 5) + 2 * torch.eye(5)[targets]
    log_posterior = 2 * features + log_prior
    assert fit_blend({"a": log_posterior}, targets, log_prior).adjustment == pytest.approx(1, 0.1)


def test_module_equals_the_blend_of_logits():
    task, x = Task(list("abcde"), [3, 50, 3, 400, 9], False), torch.randn(4, 6, 8)
    options = {"linear": {}, "ml-decoder": {"embed_dim": 16}, "ace": {"embed_dim": 8}}
    heads = {name: get_recipe(name, **o).head(8, task).eval() for name, o in options.items()}
    torch.nn.init.uniform_(heads["ace"].experts[0].scale, 0.5, 2)
    blend = Blend(
        {"linear": 0.2, "ml-decoder": 0.3, "ace": 0.5}, 0.7, torch.randn(5), Calibration(1.7, -0.4)
    )
    expected = blend.combine_logits({name: head(x) for name, head in heads.items()})
    assert_close(blend.build_head(heads, 5)(x), expected)
