"""A linear head and ACE on long-tailed data, each without and with logit adjustment."""

from benchmarks.accuracy.results import parse_arguments, save_table
from benchmarks.accuracy.train import HEADINGS, run_case
from mlkernels.recipes.shots import shot_accuracy

SETUP = (
    "CIFAR-LT, frozen ResNet-18 at 96 px: top-1 of classes with over 100, 20 to 100 and under 20 "
    "training images."
)


def main(argv=None):
    arguments, rows = parse_arguments(__doc__, argv), []
    data, result = run_case("CIFAR-LT, ResNet-18, 96 px", arguments)
    for name in ("linear", "ace"):
        logits = result.val_logits[name]
        adjusted = result.blends[name].combine_logits(result.val_logits)
        for suffix, values in (("", logits), (", adjusted", adjusted)):
            scores = shot_accuracy(values, data.val.targets, data.task.class_counts)
            rows.append([HEADINGS[name] + suffix, *scores.values()])
    save_table("long_tail", arguments, "Long tail", SETUP, ["Head", "Many", "Medium", "Few"], rows)


if __name__ == "__main__":
    main()
