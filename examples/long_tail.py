"""Fine-tune a backbone with ACE's experts and mixup on long-tailed class directories.

python examples/long_tail.py DATA    # DATA/train/<class>/*.jpg and DATA/val/<class>/*.jpg
"""

import argparse

import torch
from torch.utils.data import DataLoader
from torchvision.transforms.v2 import MixUp

import mlkernels
from mlkernels.recipes import Backbone, class_scores, load_data, predict, preprocessing_for
from mlkernels.recipes.shots import shot_accuracy
from mlkernels.viz.frequency import accuracy_by_frequency


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--size", type=int, help="the image size in pixels; by default the backbone's"
    )
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--plot", default="class_frequency.png")
    arguments = parser.parse_args(argv)

    data = load_data(arguments.data)
    counts = data.train.class_counts()
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = Backbone(arguments.backbone, arguments.size, arguments.pretrained).create()
    model = mlkernels.add_experts(model, counts, num_experts=3).to(device)

    preprocessing, mixup = preprocessing_for(model), MixUp(alpha=0.2, num_classes=len(counts))
    loader = DataLoader(data.train.dataset(preprocessing.augmented(mirror=True)), 128, shuffle=True)
    optimizer = torch.optim.SGD(model.param_groups(arguments.lr), momentum=0.9, weight_decay=5e-4)
    rates = [group["lr"] for group in optimizer.param_groups]  # One rate would override them all.
    steps = arguments.epochs * len(loader)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, steps)
    for _ in range(arguments.epochs):
        for images, labels in loader:
            images, soft_targets = mixup(images.to(device), labels.to(device))
            optimizer.zero_grad()
            model(images, labels=soft_targets).loss.backward()
            optimizer.step()
            schedule.step()

    logits = predict(mlkernels.for_inference(model), data.val.dataset(preprocessing))
    for group, accuracy in shot_accuracy(logits, data.val.targets, counts).items():
        print(f"{group}: {accuracy:.1f}")
    figure = accuracy_by_frequency({"ACE": class_scores(logits, data.val.targets)}, counts)
    figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
