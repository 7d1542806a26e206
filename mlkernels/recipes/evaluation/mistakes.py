"""Where a model is wrong: the classes that it confuses, and each class's worst images."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from mlkernels.recipes.data.sparse_labels import Labels
from mlkernels.recipes.evaluation.blocks import ClassBlock, compute_argmax, iter_labeled_blocks
from mlkernels.recipes.evaluation.curves import Curve, Ranking
from mlkernels.recipes.evaluation.logit_file import Logits

_MAX_CONFUSIONS = 30
_MAX_EXAMPLES = 6


class Confusion(NamedTuple):
    """How many images are a false negative of one class and a false positive of another."""

    labeled: str
    predicted: str
    image_count: int


class Example(NamedTuple):
    """An image's row in the logits, and its probability of a class."""

    image_index: int
    probability: float


class ClassDetails(NamedTuple):
    """One class's precision-recall curve, and its most confident errors."""

    curve: Curve
    false_positives: list[Example]
    false_negatives: list[Example]


class Mistakes(NamedTuple):
    """The most frequent confusions, and the details of some classes by name."""

    confusions: list[Confusion]
    details: dict[str, ClassDetails]


def find_mistakes(
    logits: Logits,
    targets: Labels,
    class_names: Sequence[str],
    thresholds: np.ndarray,
    detailed_names: Sequence[str],
) -> Mistakes:
    """Collect the confusions of all classes, and the details of `detailed_names`.

    Args:
        logits: `[n, N]`, finite.
        targets: Class indices `[n]`, or multi-hot labels `[n, N]`.
        class_names: The `N` names.
        thresholds: Probabilities `[N]`, which apply to multi-hot labels.
        detailed_names: The classes whose curve and worst images are kept, in the result's order.
    """
    details, false_negative_blocks, selected_names = {}, [], set(detailed_names)
    for block, false_positives, false_negatives in _iter_errors(logits, targets, thresholds):
        false_negative_blocks.append(sparse.csr_array(false_negatives, dtype=np.int32))
        for row, name in enumerate(class_names[block.classes]):
            if name in selected_names:
                details[name] = ClassDetails(
                    Ranking.from_labels(block.logits[row], block.labels[row]).compute_curve(),
                    _select_examples(block.logits[row], false_positives[row], descending=True),
                    _select_examples(block.logits[row], false_negatives[row], descending=False),
                )

    # A second pass: unlike the false negatives, the false positives may be dense.
    missed, confusions = sparse.vstack(false_negative_blocks).T.tocsr(), []
    for block, false_positives, _ in _iter_errors(logits, targets, thresholds):
        counts = (sparse.csr_array(false_positives, dtype=np.int32) @ missed).tocoo()
        for index in np.argsort(-counts.data, stable=True)[:_MAX_CONFUSIONS]:
            predicted = class_names[block.classes.start + counts.row[index]]
            labeled = class_names[counts.col[index]]
            confusions.append(Confusion(labeled, predicted, int(counts.data[index])))
    confusions.sort(key=lambda confusion: (-confusion.image_count, confusion))
    return Mistakes(confusions[:_MAX_CONFUSIONS], {name: details[name] for name in detailed_names})


def _iter_errors(
    logits: Logits, targets: Labels, thresholds: np.ndarray
) -> Iterator[tuple[ClassBlock, np.ndarray, np.ndarray]]:
    """Yield each block with the masks `[k, n]` of its false positives and false negatives."""
    predictions = compute_argmax(logits).numpy() if targets.ndim == 1 else None
    for block in iter_labeled_blocks(logits, targets):
        if predictions is None:
            is_predicted = block.logits >= logit(thresholds[block.classes, None])
        else:
            is_predicted = np.r_[block.classes][:, None] == predictions
        yield block, is_predicted & (block.labels == 0), ~is_predicted & (block.labels == 1)


def _select_examples(logits: np.ndarray, mask: np.ndarray, descending: bool) -> list[Example]:
    indices = np.flatnonzero(mask)
    order = np.argsort(-logits[indices] if descending else logits[indices], stable=True)
    return [Example(int(i), float(expit(logits[i]))) for i in indices[order[:_MAX_EXAMPLES]]]
