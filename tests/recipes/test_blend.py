import pytest
import torch
from torch.testing import assert_close

from mlkernels.recipes import Task, get_recipe
from mlkernels.recipes.evaluation import Calibration
from mlkernels.recipes.training.blend import Blend, fit_blend


@pytest.mark.parametrize("multi_label", [False, True])
def test_weights_are_halfway_between_generating_and_equal(multi_label):
    logits = dict(zip(("a", "b", "noise"), 3 * torch.randn(3, 3000, 5), strict=True))
    true_logits = 0.25 * logits["a"] + 0.75 * logits["b"]
    if multi_label:
        targets = (true_logits - 2).sigmoid().bernoulli().bool()
    else:
        targets = true_logits.softmax(1).multinomial(1)[:, 0]
    weights = fit_blend(logits, targets, None).weights
    assert weights == pytest.approx({"a": 0.375, "b": 0.625}, abs=0.015)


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
