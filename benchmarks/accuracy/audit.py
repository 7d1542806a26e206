"""How many flipped labels `mlkernels audit` finds, beside cleanlab on the same probabilities.

cleanlab is no dependency of the project; its rows are omitted unless it is installed.
"""

from importlib.metadata import version
from importlib.util import find_spec

import numpy as np
import torch
from scipy.special import expit

from benchmarks.accuracy.results import VIT_SMALL, parse_arguments, save_table
from mlkernels.recipes import Backbone, LabelledImages, Settings, load_data
from mlkernels.recipes.evaluation import LogitFile
from mlkernels.recipes.evaluation.audit import DEFAULT_FOLD_COUNT, append_out_of_fold_logits
from mlkernels.recipes.evaluation.noisy_calibration import fit_noisy_calibration
from mlkernels.recipes.evaluation.suspects import rank_suspects
from mlkernels.recipes.training.train import select_recipes
from mlkernels.recipes.training.trainer import Trainer

FLIPPED_FRACTION, SEED_COUNT = 0.01, 2
SETUP = (
    "VOC with frozen ViT-S and 1% of all labels flipped at random, two seeds: the flips among as "
    "many top suspects."
)


def flip_labels(images, generator):
    """Return `images` with flipped labels, and the (path, class name) of each."""
    targets, names = images.targets.numpy().copy(), images.class_names
    indices = generator.choice(targets.size, round(FLIPPED_FRACTION * targets.size), replace=False)
    rows, columns = np.unravel_index(indices, targets.shape)
    targets[rows, columns] = ~targets[rows, columns]
    flips = {(images.paths[r], names[c]) for r, c in zip(rows, columns, strict=True)}
    return LabelledImages(images.paths, torch.from_numpy(targets), names), flips


def rank_with_cleanlab(logits, images):
    """Rank each class against the rest, as `cleanlab.multilabel_classification` does."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    scales, biases = fit_noisy_calibration(logits, images.labels)
    probabilities = expit(scales * logits.numpy() + biases)
    pairs = np.stack([1 - probabilities.T, probabilities.T], -1)
    tasks = list(zip(images.targets.long().numpy().T, pairs, strict=True))
    keys = [(path, name) for name in images.class_names for path in images.paths]
    is_issue = np.concatenate([find_label_issues(*task, n_jobs=1) for task in tasks])
    scores = np.concatenate([get_label_quality_scores(*task) for task in tasks])
    name = f"cleanlab {version('cleanlab')} on the same probabilities"
    return {name: [keys[i] for i in np.lexsort((scores, ~is_issue))]}


def run_seed(data, seed, cache):
    """Return each method's percentage of the flips among as many top suspects."""
    backbone, generator = Backbone(VIT_SMALL), np.random.default_rng(seed)
    train, train_flips = flip_labels(data.train, generator)
    val, val_flips = flip_labels(data.val, generator)
    options = {"val_images": val, "fold_count": DEFAULT_FOLD_COUNT}
    directories = cache, cache / "checkpoints"
    trainer = Trainer.from_backbone(backbone, train, Settings(seed=seed), *directories, **options)
    with LogitFile(len(train.class_names)) as logits:
        images = append_out_of_fold_logits(logits, trainer, select_recipes(backbone, trainer))
        rankings = {"`audit`": [suspect[:2] for suspect in rank_suspects(logits, images)]}
        if find_spec("cleanlab"):
            rankings |= rank_with_cleanlab(logits[:, :], images)
    flips = train_flips | val_flips
    return {k: 100 * len(flips & {*v[: len(flips)]}) / len(flips) for k, v in rankings.items()}


def main(argv=None):
    arguments = parse_arguments(__doc__, argv)
    data = load_data(arguments.data / "voc")
    results = [run_seed(data, seed, arguments.cache) for seed in range(SEED_COUNT)]
    rows = [[method, [result[method] for result in results]] for method in results[0]]
    save_table("audit", arguments, "Label audit", SETUP, ["Ranking", "Flips found"], rows)


if __name__ == "__main__":
    main()
