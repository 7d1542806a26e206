"""Accuracy against the number of labeled images, with class names and without."""

from dataclasses import replace

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from benchmarks.accuracy.results import parse_arguments, save_table
from mlkernels import from_class_names
from mlkernels.recipes import (
    Backbone,
    LabelledImages,
    Settings,
    cache_features,
    get_recipe,
    load_data,
    score,
    train_classifier,
)
from mlkernels.recipes.training.loop import predict
from mlkernels.recipes.training.pipeline import run_pipeline
from mlkernels.recipes.training.trainer import Trainer

BACKBONE = Backbone("google/siglip2-base-patch16-224")
SUBSETS = ((16, 1), (63, 4), (765, 0))  # (images, minimum positives of each class)
UNRELATED_NAMES = [
    "giraffe",
    "volcano",
    "violin",
    "submarine",
    "pineapple",
    "microscope",
    "penguin",
    "lighthouse",
    "pizza",
    "snowman",
    "cactus",
    "jellyfish",
    "typewriter",
    "waterfall",
    "chess board",
    "hot air balloon",
    "sushi",
    "telescope",
    "zebra",
    "x-ray",
]
COLUMNS = [
    *("Labeled images", "With names", "Its micro-F1", "Meaningless names"),
    *("Logistic regression", "ML-Decoder", "ML-Decoder and linear"),
]
SETUP = (
    f"VOC mAP on frozen `{BACKBONE.name}`, one seed: `create` without labels, otherwise `train`. "
    "The small sets have at least 1 and 4 positives a class. The last three columns use no names. "
    "With `create`'s threshold, an unrelated name such as giraffe tags {:.1%} of the images."
)


def select_images(images, image_count, positives_per_class):
    """Take images in a seeded order: first each class's positives, then any others."""
    targets, selected = images.targets, []
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    for column in targets.T:
        missing_count = max(0, positives_per_class - int(column[selected].sum()))
        candidates = [index for index in order[column[order]].tolist() if index not in selected]
        selected += candidates[:missing_count]
    selected = list(dict.fromkeys([*selected, *order.tolist()]))[:image_count]
    return images.subset(sorted(selected))


def rename_classes(images):
    names = [f"c{index:02}" for index in range(len(images.class_names))]
    return LabelledImages(images.paths, images.labels, names)


def score_without_labels(data, cache):
    """Return the rows of `create`: on both splits, and with SigLIP's own similarity."""
    rows, extractor = [], BACKBONE.extractor()
    for label, images, multi_label in (
        ("0, SigLIP's own similarity", data.val, False),
        ("0, scored on the training images", data.train, True),
        ("0", data.val, True),
    ):
        model = from_class_names(images.class_names, BACKBONE.name, multi_label=multi_label)
        logits = predict(model.get_classifier(), cache_features(extractor, images, cache))
        metrics = score(logits, images.labels, [0.5] * len(images.class_names))
        rows.append([label, metrics["mAP"], metrics["micro-F1"], *[None] * 4])
    return rows


def compute_false_positive_rate(images, cache):
    head = from_class_names(UNRELATED_NAMES, BACKBONE.name).get_classifier()
    logits = predict(head, cache_features(BACKBONE.extractor(), images, cache))
    return (logits > 0).float().mean().item()


@torch.no_grad()
def score_logistic_regression(data, cache):
    """Return the mAP of scikit-learn's defaults on SigLIP's standardized image embeddings."""
    pool, extractor = BACKBONE.create().vision_model.head, BACKBONE.extractor()
    train, val = (
        np.concatenate([pool(x[None]) for x, _ in cache_features(extractor, images, cache)])
        for images in (data.train, data.val)
    )
    scaler = StandardScaler().fit(train)
    train, val = scaler.transform(train), scaler.transform(val)
    columns = data.train.targets.T.numpy()
    logits = [LogisticRegression().fit(train, y).decision_function(val) for y in columns]
    return score(torch.tensor(np.stack(logits, 1)), data.val.labels)["mAP"]


def score_with_labels(data, subset, cache):
    data = replace(data, train=select_images(data.train, *subset))
    renamed = replace(data, train=rename_classes(data.train), val=rename_classes(data.val))
    checkpoints = cache / "checkpoints"
    named, unnamed = (
        train_classifier(inputs, BACKBONE, cache=cache, checkpoint_directory=checkpoints).metrics
        for inputs in (data, renamed)
    )
    trainer = Trainer.from_backbone(
        BACKBONE, renamed.train, Settings(), cache, checkpoints, val_images=renamed.val
    )
    recipes = [get_recipe("linear"), get_recipe("ml-decoder", embed_dim=128, ffn_dim=340)]
    baselines = run_pipeline(trainer, recipes).metrics
    return [
        len(data.train),
        named["model"]["mAP"],
        named["model"]["micro-F1"],
        unnamed["model"]["mAP"],
        score_logistic_regression(data, cache),
        *(baselines[name]["mAP"] for name in ("ml-decoder", "model")),
    ]


def main(argv=None):
    arguments = parse_arguments(__doc__, argv)
    data = load_data(arguments.data / "voc")
    rows = score_without_labels(data, arguments.cache)
    rows += [score_with_labels(data, subset, arguments.cache) for subset in SUBSETS]
    setup = SETUP.format(compute_false_positive_rate(data.val, arguments.cache))
    save_table("open_vocabulary", arguments, "Class names", setup, COLUMNS, rows)


if __name__ == "__main__":
    main()
