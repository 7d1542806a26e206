"""`add_experts` against the plain model, both fine-tuned with mixup on long-tailed data."""

import torch
import torch.nn.functional as F
from torchvision.transforms.v2 import MixUp

from benchmarks.accuracy.results import RESNET_18, parse_arguments, save_table
from mlkernels import add_experts
from mlkernels.recipes import (
    Backbone,
    fit,
    get_recipe,
    load_data,
    predict,
    preprocessing_for,
    score,
)
from mlkernels.recipes.shots import shot_accuracy

BACKBONE, EPOCHS, BATCH_SIZE = Backbone(RESNET_18, 64), 3, 128
SETUP = "ResNet-18 fine-tuned on CIFAR-LT with mixup: 64 px, three epochs, one seed, untuned."


def train_model(data, has_experts):
    """Return the validation logits of one run."""
    torch.manual_seed(0)
    task, recipe, model = data.task, get_recipe("ace"), BACKBONE.create()
    preprocessing, mixup = preprocessing_for(model), MixUp(alpha=0.2, num_classes=task.num_classes)
    if has_experts:
        groups = add_experts(model, task.class_counts).param_groups(recipe.lr)
    else:
        model.reset_classifier(task.num_classes)
        groups = [{"params": model.parameters(), "lr": recipe.lr}]
    model.to(memory_format=torch.channels_last)

    def compute_loss(model, images, targets):
        images, targets = mixup(images, targets)
        if has_experts:
            return model(images, labels=targets).loss
        return F.cross_entropy(model(images), targets)

    dataset, optimizer = (
        data.train.dataset(preprocessing.augmented(mirror=True)),
        recipe.optimizer(groups),
    )
    fit(model, dataset, compute_loss, optimizer, epochs=EPOCHS, batch_size=BATCH_SIZE)
    return predict(model, data.val.dataset(preprocessing), batch_size=BATCH_SIZE)


def main(argv=None):
    arguments, rows = parse_arguments(__doc__, argv), []
    data = load_data(arguments.data / "cifar100-lt")
    for name, has_experts in (("Plain", False), ("`add_experts`", True)):
        logits, targets = train_model(data, has_experts), data.val.targets
        shots = shot_accuracy(logits, targets, data.task.class_counts)
        rows.append([name, score(logits, targets)["top-1"], *shots.values()])
    columns = ["Model", "Top-1", "Many", "Medium", "Few"]
    save_table("experts", arguments, "Fine-tuned experts", SETUP, columns, rows)


if __name__ == "__main__":
    main()
