"""The precision that `mlkernels evaluate --precision` reaches on images it was not fitted on."""

import torch

from benchmarks.accuracy.results import parse_arguments, save_table
from benchmarks.accuracy.train import run_case
from mlkernels.recipes.evaluation import fit_precision_thresholds
from mlkernels.recipes.evaluation.curves import iter_rankings

SPLIT_COUNT = 100
SETUP = (
    "`train`'s VOC model with ViT-S. Thresholds are fitted on half of the validation images and "
    f"scored on the other half, over all classes; ± is over {SPLIT_COUNT} random splits."
)


def fit_observed_thresholds(logits, targets, precision):
    """The baseline: each class's lowest threshold whose observed precision is sufficient."""
    curves = [ranking.compute_curve() for ranking in iter_rankings(logits, targets)]
    lowest = [min(c.thresholds[c.precisions >= precision], default=torch.inf) for c in curves]
    return torch.tensor(lowest).sigmoid()


def fit_bounded_thresholds(logits, targets, precision):
    return fit_precision_thresholds(logits, targets, precision).thresholds


def measure_method(fit, logits, targets, precision):
    """Return the precision and the recall of each split, in percent."""
    generator, precisions, recalls = torch.Generator().manual_seed(0), [], []
    for _ in range(SPLIT_COUNT):
        fit_indices, test_indices = torch.randperm(len(logits), generator=generator).chunk(2)
        thresholds = fit(logits[fit_indices], targets[fit_indices], precision)
        predicted, actual = logits[test_indices].sigmoid() >= thresholds, targets[test_indices]
        precisions.append(100 * actual[predicted].double().mean().item())
        recalls.append(100 * predicted[actual].double().mean().item())
    return precisions, recalls


def main(argv=None):
    arguments, rows = parse_arguments(__doc__, argv), []
    data, result = run_case("VOC, ViT-S, 224 px", arguments)
    logits = result.blends["model"].combine_logits(result.val_logits)
    methods = {"Observed precision": fit_observed_thresholds, "`evaluate`": fit_bounded_thresholds}
    for precision in (0.9, 0.95):
        for name, fit in methods.items():
            results = measure_method(fit, logits, data.val.targets, precision)
            rounded = ([round(value, 1) for value in values] for values in results)
            rows.append([round(100 * precision), name, *rounded])
    columns = ["Requested", "Fitted by", "Precision", "Recall"]
    save_table("precision", arguments, "Thresholds for a precision", SETUP, columns, rows)


if __name__ == "__main__":
    main()
