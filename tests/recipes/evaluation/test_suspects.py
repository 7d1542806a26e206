import numpy as np
import pytest
import torch

from mlkernels.recipes import LabelledImages
from mlkernels.recipes.evaluation import fit_calibration
from mlkernels.recipes.evaluation.noisy_calibration import fit_noisy_calibration
from mlkernels.recipes.evaluation.suspects import rank_suspects

pytestmark = pytest.mark.usefixtures("small_blocks")
PATHS, NAMES = list(map(str, range(60))), list(map(str, range(7)))


@pytest.mark.parametrize("limit", [5, 1000])
def test_multi_label_ranking_equals_a_dense_sort(limit):
    logits = 3 * torch.randn(60, 7)
    labels = logits.sigmoid().bernoulli().masked_fill(torch.rand(60, 7) < 0.2, -1)
    suspects = rank_suspects(logits, LabelledImages(PATHS, labels, NAMES), limit, np.arange(7) == 3)
    scales, biases = map(torch.from_numpy, fit_noisy_calibration(logits, labels))
    probabilities = (scales * logits + biases).sigmoid()
    errors = (probabilities - labels).abs() * (labels >= 0)
    errors[:, 3] *= labels[:, 3] == 0
    indices = errors.flatten().argsort(descending=True)[: min(limit, (errors > 0.5).sum())]
    assert [7 * int(s.path.name) + int(s.class_name) for s in suspects] == indices.tolist()
    assert [s.label for s in suspects] == labels.flatten()[indices].tolist()
    expected = probabilities.flatten()[indices].tolist()
    assert [s.probability for s in suspects] == pytest.approx(expected, abs=1e-6)


def test_flipped_labels_do_not_flatten_the_calibration():
    logits, expected = 2 * torch.randn(20_000, 2) - 1, torch.tensor([[3, 1.5], [-2, 0]])
    labels = (expected[0] * logits + expected[1]).sigmoid().bernoulli().bool()
    labels ^= torch.rand(labels.shape) < 0.03
    actual = np.stack(fit_noisy_calibration(logits, labels))
    assert actual == pytest.approx(expected.numpy(), rel=0.1, abs=0.1)


def test_single_label_suspect_is_the_given_class():
    labels = torch.arange(60) % 7
    logits = torch.eye(7)[labels]
    labels[9] = 5
    (suspect,) = rank_suspects(logits, LabelledImages(PATHS, labels, NAMES))
    assert (suspect.path.name, suspect.class_name, suspect.predicted_class) == ("9", "5", "2")
    expected = fit_calibration(logits, labels).apply_(logits).softmax(1)[9, 5].item()
    assert (suspect.label, suspect.probability) == (1, pytest.approx(expected, rel=1e-4))
