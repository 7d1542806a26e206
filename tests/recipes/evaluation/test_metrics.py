import math

import numpy as np
import pytest
import torch
from sklearn import metrics

from mlkernels.recipes import InputError
from mlkernels.recipes.data import SparseLabels
from mlkernels.recipes.evaluation import (
    LogitFile,
    class_scores,
    compute_calibration_error,
    compute_class_metrics,
    score,
)

pytestmark = pytest.mark.usefixtures("small_blocks")
NAMES = list("abcdefg")


@pytest.mark.parametrize("unknown_fraction", [0, 0.4])
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.float, SparseLabels.from_dense])
def test_multi_label_metrics_equal_scikit_learn_on_the_known_labels(convert, unknown_fraction):
    targets, thresholds = (torch.rand(50, 7) < 0.4).long(), torch.rand(7)
    logits = (torch.randn(50, 7) + targets).round(decimals=1)  # With ties.
    targets[torch.rand(50, 7) < unknown_fraction] = -1
    known, predicted = targets >= 0, logits.sigmoid() >= thresholds

    rows = compute_class_metrics(logits, convert(targets), NAMES, thresholds)
    for row in rows:
        index = NAMES.index(row.name)
        labels, scores, decisions = (
            m[known[:, index], index] for m in (targets, logits, predicted)
        )
        expected = (
            metrics.average_precision_score(labels, scores),
            metrics.precision_score(labels, decisions, zero_division=math.nan),
            metrics.recall_score(labels, decisions),
        )
        actual = row.average_precision, row.precision, row.recall
        assert actual == pytest.approx([100 * value for value in expected], nan_ok=True)
        assert row.support == labels.sum()
    assert [row.f1 for row in rows] == sorted(row.f1 for row in rows)
    assert score(logits, convert(targets), thresholds) == {
        "mAP": pytest.approx(sum(row.average_precision for row in rows) / 7),
        "micro-F1": pytest.approx(100 * metrics.f1_score(targets[known], predicted[known])),
    }


def test_single_label_metrics_equal_scikit_learn():
    targets = torch.randint(7, [50])
    logits = torch.randn(50, 7) + torch.eye(7)[targets] + 5 * torch.randn(50, 1)
    predictions = logits.argmax(1)
    assert score(logits, targets) == {
        "top-1": pytest.approx(100 * metrics.accuracy_score(targets, predictions)),
        "class mean": pytest.approx(100 * metrics.balanced_accuracy_score(targets, predictions)),
    }
    expected = np.array(
        [
            metrics.average_precision_score(torch.eye(7)[targets], logits.softmax(1), average=None),
            *metrics.precision_recall_fscore_support(targets, predictions, average=None)[:2],
        ]
    )
    for row in compute_class_metrics(logits, targets, NAMES):
        actual = row.average_precision, row.precision, row.recall
        assert actual == pytest.approx((100 * expected[:, NAMES.index(row.name)]).tolist())


def test_class_without_a_positive_or_a_known_negative_has_no_average_precision():
    targets = torch.tensor([[0, 1, 1], [0, -1, 0]])
    actual = class_scores(torch.tensor([[0.0] * 3, [1.0] * 3]), targets)
    assert actual.tolist() == pytest.approx([math.nan, math.nan, 50], nan_ok=True)
    assert compute_class_metrics(torch.zeros(2, 3), targets, NAMES[:3])[-1].name == "a"


@pytest.mark.parametrize(
    "positives", [[[0, 2], [], [1, 1]], torch.tensor([[2, 0], [-1, -1], [-1, 1]])]
)
def test_positives_equal_multi_hot_targets(positives):
    logits, targets = torch.randn(3, 3), torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 0]])
    assert score(logits, positives=positives) == score(logits, targets)
    assert class_scores(logits, positives=positives).equal(class_scores(logits, targets))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"targets": torch.zeros(2, 3), "positives": [[], []]}, "exactly one"),
        ({"targets": torch.zeros(2, 2)}, r"\[2, 3\]"),
        ({"targets": torch.full([2, 3], 0.5)}, "got 0.5"),
        ({"targets": torch.full([2, 3], 255, dtype=torch.uint8)}, "got 255"),
        ({"targets": torch.full([2, 3], 2)}, "got 2"),
        ({"targets": torch.tensor([0, 3])}, "got 3"),
        ({"positives": [[3], []]}, "got 3"),
        ({"positives": [[1]]}, r"got \[1, 3\]"),
        ({"positives": [[1], []], "thresholds": [0.5, 0.5, 2]}, "got 2"),
    ],
)
def test_invalid_argument_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        score(torch.zeros(2, 3), **arguments)


def test_calibration_error_ignores_low_probabilities_and_unknown_labels():
    probabilities = torch.tensor([[0.75, 0.75, 0.75, 0.75, 0.25, 0.05, 0.99]])
    targets = torch.tensor([[1, 0, 0, 0, 1, 1, -1]])
    expected = 100 * (4 * 0.5 + 0.75) / 5
    assert compute_calibration_error(probabilities.logit(), targets) == pytest.approx(expected)


def test_logit_file_equals_the_tensor():
    expected, targets = torch.randn(50, 7), torch.rand(50, 7) < 0.3
    with LogitFile(7) as logits:
        for batch in expected.split(4):
            logits.append(batch)
            if len(logits) == 20:  # A read between two writes.
                assert logits[:, 2:5].equal(expected[:20, 2:5])
        assert logits[:, :].equal(expected)
        assert logits.shape == (50, 7)
        assert score(logits, targets) == score(expected, targets)


def test_logit_file_on_a_full_disk_raises(monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    with LogitFile(7) as logits:
        monkeypatch.setattr(logits._file, "write", fail)
        with pytest.raises(InputError, match=r"No space left.*TMPDIR"):
            logits.append(torch.zeros(50, 7))
