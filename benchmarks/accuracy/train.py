"""`mlkernels train` with its defaults, beside each head of the same run."""

from benchmarks.accuracy.results import (
    RESNET_18,
    VIT_SMALL,
    VIT_TINY,
    parse_arguments,
    save_table,
)
from mlkernels.recipes import Backbone, load_data, train_classifier

# By row label: the data set's directory, and the backbone. Small sizes keep a CPU run short.
CASES = {
    "VOC, ResNet-18, 224 px": ("voc", Backbone(RESNET_18)),
    "VOC, ViT-S, 224 px": ("voc", Backbone(VIT_SMALL)),
    "Grocery, ResNet-18, 160 px": ("grocery", Backbone(RESNET_18, 160)),
    "Grocery, ViT-Ti, 160 px": ("grocery", Backbone(VIT_TINY, 160)),
    "CIFAR-LT, ResNet-18, 96 px": ("cifar100-lt", Backbone(RESNET_18, 96)),
    "CIFAR-LT, ViT-Ti, 64 px": ("cifar100-lt", Backbone(VIT_TINY, 64)),
}
HEADINGS = {"linear": "Linear", "ml-decoder": "ML-Decoder", "ace": "ACE", "model": "Blend"}
SETUP = (
    "`mlkernels train` on a frozen backbone, one seed: mAP on VOC, otherwise top-1. On CIFAR-LT "
    "every column has logit adjustment."
)


def train_resumably(data, backbone, cache, settings=None, **options):
    """Call `train_classifier`, which resumes from the checkpoints in `cache`."""
    options |= {"cache": cache, "checkpoint_directory": cache / "checkpoints"}
    return train_classifier(data, backbone, settings, **options)


def run_case(label, arguments):
    """Return the data and the `TrainingResult` of a row."""
    name, backbone = CASES[label]
    data = load_data(arguments.data / name)
    return data, train_resumably(data, backbone, arguments.cache)


def main(argv=None):
    arguments, rows = parse_arguments(__doc__, argv), []
    for label in CASES:
        metrics = run_case(label, arguments)[1].metrics
        scores = {name: next(iter(values.values())) for name, values in metrics.items()}
        rows.append([label, *map(scores.get, HEADINGS), metrics["model"].get("micro-F1")])
    columns = ["Data, backbone", *HEADINGS.values(), "Blend's micro-F1"]
    save_table("train", arguments, "Train", SETUP, columns, rows)


if __name__ == "__main__":
    main()
