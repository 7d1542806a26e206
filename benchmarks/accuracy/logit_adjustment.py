"""Logit adjustment on small long-tailed sets: forced, and only where held-out images support it."""

from dataclasses import replace

import torch

from benchmarks.accuracy.results import parse_arguments, save_table
from benchmarks.accuracy.small_sets import BACKBONE, DIRECTORY, sample_data
from benchmarks.accuracy.train import train_resumably
from mlkernels.recipes import Settings, class_scores, load_data

CLASS_COUNTS, SEED_COUNT = torch.tensor([36, 36, 30, 24, 16, 10, 6, 4, 3, 2]), 5
SETUP = (
    "Ten random Grocery classes with 36 to 2 training images, ResNet-18 at 160 px: top-1 at the "
    "training set's class frequencies, then balanced accuracy."
)


def sample_long_tail(data, seed):
    """Return random classes of `data`, with `CLASS_COUNTS` training images."""
    counts = torch.tensor(data.task.class_counts)
    candidates = (counts >= CLASS_COUNTS.max()).nonzero()[:, 0]
    order = torch.randperm(len(candidates), generator=torch.Generator().manual_seed(seed))
    classes = candidates[order[: len(CLASS_COUNTS)]]
    train = sample_data(data, (0 * counts).index_copy(0, classes, CLASS_COUNTS), seed).train
    val = data.val.subset(torch.isin(data.val.targets, classes).nonzero()[:, 0].tolist())
    names = [data.task.class_names[index] for index in classes]
    return replace(data, train=train.with_classes(names), val=val.with_classes(names))


def main(argv=None):
    arguments, rows = parse_arguments(__doc__, argv), []
    data = load_data(arguments.data / DIRECTORY)
    for seed in range(SEED_COUNT):
        sample, settings, cells = sample_long_tail(data, seed), Settings(seed=seed), []
        for mode in (True, None):
            result = train_resumably(
                sample, BACKBONE, arguments.cache, settings, logit_adjustment=mode
            )
            blend = result.blends["model"]
            recalls = class_scores(blend.combine_logits(result.val_logits), sample.val.labels)
            top_1 = (recalls * CLASS_COUNTS).nansum() / CLASS_COUNTS[~recalls.isnan()].sum()
            cells.append(f"{top_1:.1f}, {recalls.nanmean():.1f}")
        rows.append([seed, *cells, "Yes" if blend.adjustment else "No"])
    columns = ["Seed", "`--logit-adjustment`", "Default", "Adjusted by default"]
    save_table("logit_adjustment", arguments, "Logit adjustment", SETUP, columns, rows)


if __name__ == "__main__":
    main()
