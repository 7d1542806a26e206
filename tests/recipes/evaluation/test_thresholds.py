import pytest
import torch

from mlkernels.recipes.evaluation import fit_precision_thresholds, fit_thresholds, score


def sample_logits(row_count, num_classes, frequency=0.1, separation=2.5):
    targets = torch.rand(row_count, num_classes) < frequency
    return torch.randn(targets.shape) + separation * targets - 3, targets


def test_thresholds_reach_the_best_f1_on_new_data():
    thresholds = fit_thresholds(*sample_logits(500, 20))
    test_set = sample_logits(500, 20)
    candidates = torch.linspace(-3, 1, 21).sigmoid()[:, None].expand(-1, 20)
    best = max(score(*test_set, candidate)["micro-F1"] for candidate in candidates)
    assert score(*test_set, thresholds)["micro-F1"] > best - 1.5


@pytest.mark.usefixtures("small_blocks")
def test_class_threshold_shrinks_by_its_positive_count():
    """Alone, classes 0 to 2 would have the logit thresholds 0, 0.5 and 0.5."""
    targets = torch.arange(1000)[:, None] < torch.tensor([500, 300, 2, 0])
    logits = torch.where(targets, torch.tensor([1.0, 2, 2, 0]), -1.0)
    actual = fit_thresholds(logits, targets).logit()
    weights = torch.tensor([500 / 800, 300 / 600, 2 / 302])
    torch.testing.assert_close(actual[:3], actual[3].lerp(torch.tensor([0, 0.5, 0.5]), weights))
    assert -1 < actual[3] < 1


def test_unknown_labels_do_not_change_thresholds():
    logits, targets = sample_logits(200, 5)
    padded = torch.cat([logits, 9 * torch.randn(99, 5)]), torch.cat([targets, -torch.ones(99, 5)])
    assert fit_thresholds(*padded).equal(fit_thresholds(logits, targets))
    expected = fit_precision_thresholds(logits, targets, 0.7).thresholds
    assert fit_precision_thresholds(*padded, 0.7).thresholds.equal(expected)


@pytest.mark.parametrize("logits", [[0.0, 0.0, 0.0], [-1.0, 1.0, 2.0]])
@pytest.mark.parametrize("targets", [[1, 1, 1], [1, 0, 0]])
def test_uninformative_logits_predict_every_label(logits, targets):
    logits, targets = torch.tensor(logits)[:, None], torch.tensor(targets)[:, None]
    assert (logits.sigmoid() >= fit_thresholds(logits, targets)).all()


def test_no_positive_raises():
    with pytest.raises(ValueError, match="0 positives"):
        fit_thresholds(torch.zeros(3, 2), torch.zeros(3, 2))


def test_precision_holds_on_new_data_for_most_classes():
    """A threshold at the observed precision would fail for about half of them."""
    result = fit_precision_thresholds(*sample_logits(1500, 100, 0.2), 0.9)
    logits, targets = sample_logits(10_000, 100, 0.2)
    predicted = logits.sigmoid() >= result.thresholds
    true_positives = (predicted & targets).sum(0)
    assert (true_positives / predicted.sum(0) >= 0.9).sum() >= 85
    assert true_positives.sum() / targets.sum() > 0.55  # The best recall at that precision is 0.66.


def test_classes_with_few_positives_share_a_bound():
    result = fit_precision_thresholds(*sample_logits(200, 100, 0.05, 3.5), 0.9)
    assert (result.min_positives, result.too_few_positives) == (22, list(range(100)))
    assert result.has_shared_bound
    logits, targets = sample_logits(2000, 100, 0.05, 3.5)
    predicted = logits.sigmoid() >= result.thresholds
    assert targets[predicted].float().mean() >= 0.9
    assert predicted[targets].float().mean() > 0.7


@pytest.mark.usefixtures("small_blocks")
def test_classes_without_a_bound_are_reported():
    """The classes are separable, rare, reversed, and without a known label."""
    targets = (torch.arange(100)[:, None] < torch.tensor([45, 44, 45, 0])).long()
    logits = (2.0 * targets - 1) * torch.tensor([1, 1, -5, 1])
    targets[:, 3] = -1
    result = fit_precision_thresholds(logits, targets, 0.95, thresholds=[0.3] * 4)
    assert (result.too_few_positives, result.too_many_errors) == ([1], [2])
    assert not result.has_shared_bound
    assert result.thresholds[[0, 1, 3]].tolist() == pytest.approx([0.5, 0.95, 0.3])
    assert result.thresholds[2] > logits[:, 2].sigmoid().max()
