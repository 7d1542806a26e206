"""`mlkernels train` on VOC: its calibration error, and the cost of unknown training labels."""

from dataclasses import replace

import torch

from benchmarks.accuracy.results import VIT_SMALL, parse_arguments, save_table
from benchmarks.accuracy.train import train_resumably
from mlkernels.recipes import Backbone, LabelledImages, load_data
from mlkernels.recipes.evaluation import compute_calibration_error

# By row label: the value that replaces a random half of the training labels.
CASES = {"All known": None, "Half unknown": -1, "Half unknown, read as negative": 0}
SETUP = (
    "`mlkernels train` on VOC with frozen ViT-S, one seed. The error is the expected calibration "
    "error of the scores above 0.1, in ten bins. Unknown labels are a random half."
)


def mask_labels(images, value):
    """Return `images` with a random half of the labels replaced by `value`, unless it is None."""
    if value is None:
        return images
    mask = torch.rand(images.labels.shape, generator=torch.Generator().manual_seed(0)) < 0.5
    targets = images.targets.to(torch.int8).masked_fill(mask, value)
    return LabelledImages(images.paths, targets, images.class_names)


def main(argv=None):
    arguments, rows = parse_arguments(__doc__, argv), []
    data = load_data(arguments.data / "voc")
    for label, value in CASES.items():
        masked = replace(data, train=mask_labels(data.train, value))
        result = train_resumably(masked, Backbone(VIT_SMALL), arguments.cache)
        blend = result.blends["model"]
        errors = [
            compute_calibration_error(b.combine_logits(result.val_logits), data.val.labels)
            for b in (replace(blend, calibration=None), blend)
        ]
        rows.append([label, *result.metrics["model"].values(), *errors])
    columns = ["Training labels", "mAP", "Micro-F1", "Error, uncalibrated", "Error"]
    save_table("calibration", arguments, "Calibration and unknown labels", SETUP, columns, rows)


if __name__ == "__main__":
    main()
