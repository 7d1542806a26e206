import pytest
import torch
from sklearn.metrics import f1_score

from mlkernels.recipes.data import SparseLabels
from mlkernels.recipes.evaluation import compute_micro_f1, fit_thresholds, metrics
from mlkernels.recipes.tagger.train import compute_metrics


def test_micro_f1_equals_scikit_learn():
    logits, targets, thresholds = torch.randn(50, 6), torch.rand(50, 6) < 0.3, torch.rand(6)
    expected = 100 * f1_score(targets, logits.sigmoid() >= thresholds, average="micro")
    assert compute_micro_f1(logits, targets, thresholds) == pytest.approx(expected)


def test_sparse_targets_are_scored_in_blocks(monkeypatch):
    logits, targets, thresholds = torch.randn(50, 6), torch.rand(50, 6) < 0.3, torch.rand(6)
    targets[:, 2] = False
    expected = compute_metrics(logits, targets, thresholds)
    to_dense = SparseLabels.to_dense

    def convert_block(labels):
        assert len(labels) <= 7
        return to_dense(labels)

    monkeypatch.setattr(metrics, "_BLOCK_NUMEL", 7 * 6)
    monkeypatch.setattr(SparseLabels, "to_dense", convert_block)
    assert compute_metrics(logits, SparseLabels.from_dense(targets), thresholds) == expected


def test_thresholds_reach_the_best_f1_on_new_data():
    targets = torch.rand(2, 500, 20) < 0.1
    logits = torch.randn(2, 500, 20) + 2.5 * targets + 3
    thresholds = fit_thresholds(logits[0], targets[0])
    best = max(
        compute_micro_f1(logits[1], targets[1], t) for t in torch.linspace(3, 7, 41).sigmoid()
    )
    assert compute_micro_f1(logits[1], targets[1], thresholds) > best - 1.5


def test_class_threshold_shrinks_by_its_positive_count():
    """Alone, classes 0 to 2 would have the logit thresholds 0, 0.5 and 0.5."""
    targets = torch.arange(1000)[:, None] < torch.tensor([500, 300, 2, 0])
    logits = torch.where(targets, torch.tensor([1.0, 2, 2, 0]), -1.0)
    actual = fit_thresholds(logits, targets).logit()
    weights = torch.tensor([500 / 800, 300 / 600, 2 / 302])
    torch.testing.assert_close(actual[:3], actual[3].lerp(torch.tensor([0, 0.5, 0.5]), weights))
    assert -1 < actual[3] < 1


@pytest.mark.parametrize("logits", [[0.0, 0.0, 0.0], [-1.0, 1.0, 2.0]])
@pytest.mark.parametrize("targets", [[1, 1, 1], [1, 0, 0]])
def test_uninformative_logits_predict_every_label(logits, targets):
    logits, targets = torch.tensor(logits)[:, None], torch.tensor(targets)[:, None]
    assert (logits.sigmoid() >= fit_thresholds(logits, targets)).all()


def test_no_positive_raises():
    with pytest.raises(ValueError, match="0 positives"):
        fit_thresholds(torch.zeros(3, 2), torch.zeros(3, 2))
