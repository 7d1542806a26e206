import pytest
import torch

from mlkernels.recipes.evaluation import compute_calibration_error, fit_calibration


@pytest.mark.parametrize("scale", [0.01, 3, 100])
def test_platt_scaling_recovers_the_true_logits(scale):
    expected = 3 * torch.randn(4000, 10) - 4
    targets = expected.sigmoid().bernoulli().masked_fill(torch.rand(4000, 10) < 0.5, -1)
    logits = (expected + 2) / scale
    calibration = fit_calibration(logits, targets)
    assert (calibration.scale / scale, calibration.bias) == pytest.approx((1, -2), rel=0.05)
    assert compute_calibration_error(logits, targets) > 10
    assert compute_calibration_error(calibration.apply_(logits), targets) < 2


@pytest.mark.usefixtures("small_blocks")
def test_temperature_recovers_the_true_logits():
    expected = 2 * torch.randn(4000, 10)
    targets = expected.softmax(1).multinomial(1)[:, 0]
    calibration = fit_calibration(4 * expected, targets)
    assert (calibration.scale, calibration.bias) == pytest.approx((0.25, 0), rel=0.05)


def test_class_weight_equals_repeating_the_images():
    targets = torch.randint(2, [2000])
    logits = torch.randn(2000, 2) + torch.tensor([[3.0, 0], [0, 0.5]])[targets]
    indices = torch.arange(2000).repeat_interleave(1 + 2 * targets)
    expected = fit_calibration(logits[indices], targets[indices]).scale
    actual = fit_calibration(logits, targets, torch.tensor([1.0, 3])).scale
    assert actual == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("multi_label", [False, True])
def test_separable_labels_do_not_give_certainty(multi_label):
    targets = torch.arange(20) % 2
    logits = 2 * torch.eye(2)[targets] - 1
    fit_calibration(logits, logits > 0 if multi_label else targets).apply_(logits)
    assert 0.9 < (logits.sigmoid() if multi_label else logits.softmax(1)).max() < 0.99


@pytest.mark.parametrize("targets", [torch.arange(20) % 2, torch.eye(2).repeat(10, 1)])
@pytest.mark.parametrize("factor", [0, -1])
def test_uninformative_logits_get_a_positive_scale(targets, factor):
    calibration = fit_calibration(factor * torch.eye(2).repeat(10, 1), targets)
    assert 0 < calibration.scale < 1e4
    assert abs(calibration.bias) < 1


@pytest.mark.parametrize("targets", [torch.arange(2), torch.eye(2)])
def test_nan_logits_raise(targets):
    with pytest.raises(ValueError, match="finite"):
        fit_calibration(torch.full([2, 2], torch.nan), targets)
