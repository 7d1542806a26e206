"""The blend beside its heads, with a few training images for each class."""

from dataclasses import replace

import torch

from benchmarks.accuracy.results import parse_arguments, save_table
from benchmarks.accuracy.train import CASES, train_resumably
from mlkernels.recipes import Settings, load_data

DIRECTORY, BACKBONE = CASES["Grocery, ResNet-18, 160 px"]
IMAGES_PER_CLASS = (3, 3, 4, 5, 5)  # By seed.
SETUP = "`mlkernels train` on five random samples of Grocery, with ResNet-18 at 160 px: top-1."


def sample_data(data, class_counts, seed):
    """Return `data` with at most `class_counts[c]` random training images of class `c`."""
    targets = data.train.targets
    order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(seed))
    samples = [order[targets[order] == c][:count] for c, count in enumerate(class_counts)]
    return replace(data, train=data.train.subset(torch.cat(samples).sort().values.tolist()))


def main(argv=None):
    arguments, rows = parse_arguments(__doc__, argv), []
    data = load_data(arguments.data / DIRECTORY)
    for seed, count in enumerate(IMAGES_PER_CLASS):
        sample = sample_data(data, [count] * data.task.num_classes, seed)
        result = train_resumably(sample, BACKBONE, arguments.cache, Settings(seed=seed))
        rows.append([count, *(metrics["top-1"] for metrics in result.metrics.values())])
    columns = ["Images a class", "Linear", "ML-Decoder", "Blend"]
    save_table("small_sets", arguments, "Small sets", SETUP, columns, rows)


if __name__ == "__main__":
    main()
