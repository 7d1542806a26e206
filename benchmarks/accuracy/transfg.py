"""TransFG beside a plain ViT on Grocery, with every block fine-tuned, on a GPU if there is one.

It needs torch and timm alone. The table is rewritten after each run.
"""

import multiprocessing
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor

from benchmarks.accuracy.results import (
    RESULTS_DIRECTORY,
    VIT_TINY,
    build_parser,
    load_table,
    save_table,
)
from mlkernels import TransFG

HEAD_LR, BACKBONE_LR, WEIGHT_DECAY = 3e-3, 2e-4, 0.05
STORED_SIZE = 160  # The shorter side of Grocery's images.
HIGH_NORM_FRACTION = 0.05
DEFAULTS = {"image_size": 224, "images_per_class": 0, "epochs": 6, "batch_size": 64, "seeds": 3}
COLUMNS = ["Model", "Top-1", "High-norm parts, pretrained", "Fine-tuned"]


class RandomPartsTransFG(TransFG):
    """The control for rollout: each attention head selects a random patch."""

    def _select_patches(self, rollout):
        return super()._select_patches(torch.rand_like(rollout, dtype=torch.float32))


def build_overlapping_vit(vit, num_classes):
    """Return a plain ViT at stride 12, which is a TransFG that selects every patch."""
    side = (vit.patch_embed.img_size[0] - 16) // 12 + 1
    return TransFG(vit, num_classes, selection="top_k", num_parts=side**2)


# By row label: a function of (vit, num_classes). Labels that start with "TransFG" use its loss.
VARIANTS = {
    "Plain ViT": lambda vit, num_classes: vit,
    "Plain ViT, stride 12": build_overlapping_vit,
    "TransFG": TransFG,
    "TransFG, top 12": lambda *args: TransFG(*args, selection="top_k", num_parts=12),
    "TransFG, random parts": RandomPartsTransFG,
}


@cache
def load_split(directory, images_per_class, device):
    """Return uint8 images [n, 3, 160, 160] and labels [n]. `images_per_class=0` takes all."""
    dataset, counts, indices = ImageFolder(directory), Counter(), []
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
    for index in order.tolist():
        counts[dataset.targets[index]] += 1
        if not images_per_class or counts[dataset.targets[index]] <= images_per_class:
            indices.append(index)
    images = [pil_to_tensor(dataset[i][0].resize((STORED_SIZE, STORED_SIZE))) for i in indices]
    return torch.stack(images).to(device), torch.tensor(dataset.targets, device=device)[indices]


def preprocess_images(images, size, augment=False):
    """Resize and normalize. `augment` crops 70% to 100% of each side, and flips horizontally."""
    transform = torch.eye(2, 3, device=images.device).repeat(len(images), 1, 1)
    if augment:
        scale, x, y, flip = torch.rand(4, len(images), device=images.device)
        scale = 0.7 + 0.3 * scale
        transform[:, 0, 0], transform[:, 1, 1] = torch.where(flip < 0.5, -scale, scale), scale
        transform[:, 0, 2], transform[:, 1, 2] = ((2 * t - 1) * (1 - scale) for t in (x, y))
    grid = F.affine_grid(transform, [len(images), 3, size, size], align_corners=False)
    return F.grid_sample(images / 127.5 - 1, grid, padding_mode="border", align_corners=False)


def enable_autocast(device):
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


@torch.no_grad()
def measure_high_norm_percent(model, pixels):
    """Return the percentage of selected patches that are in their image's top 5% by token norm."""
    with enable_autocast(pixels.device):
        tokens, rollout, _ = model.eval()._encode_images(pixels)
    norms = tokens[:, model.stem.num_prefix_tokens :].float().norm(dim=2)
    is_high_norm = norms > norms.quantile(1 - HIGH_NORM_FRACTION, dim=1, keepdim=True)
    return 100 * is_high_norm.gather(1, model._select_patches(rollout)).float().mean().item()


def train_model(model, images, labels, has_own_loss, arguments):
    head = set(model.head.parameters())
    groups = [{"params": list(model.head.parameters())}]
    groups.append({"params": [p for p in model.parameters() if p not in head]})
    optimizer = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
    batch_count = -(-len(images) // arguments.batch_size)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [HEAD_LR, BACKBONE_LR], arguments.epochs * batch_count, pct_start=0.2
    )
    model.train()
    for _ in range(arguments.epochs):
        for batch in torch.randperm(len(images), device=images.device).tensor_split(batch_count):
            pixels = preprocess_images(images[batch], arguments.image_size, augment=True)
            with enable_autocast(images.device):
                if has_own_loss:
                    loss = model(pixels, labels=labels[batch]).loss
                else:
                    loss = F.cross_entropy(model(pixels), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()


def run_variant(label, seed, arguments):
    """Return the numeric cells of one row, for one seed."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    size = arguments.image_size
    train = load_split(arguments.data / "grocery/train", arguments.images_per_class, device)
    val_images, val_labels = load_split(arguments.data / "grocery/val", 0, device)
    num_classes = int(train[1].max()) + 1
    torch.manual_seed(seed)
    overlay = {"file": str(arguments.weights), "custom_load": False} if arguments.weights else {}
    vit = timm.create_model(
        VIT_TINY, True, pretrained_cfg_overlay=overlay, img_size=size, num_classes=num_classes
    )
    model = VARIANTS[label](vit, num_classes).to(device)
    is_transfg, sample = label.startswith("TransFG"), preprocess_images(val_images[:64], size)

    before = measure_high_norm_percent(model, sample) if is_transfg else None
    train_model(model, *train, is_transfg, arguments)
    after = measure_high_norm_percent(model, sample) if is_transfg else None
    predictions = []
    for images in val_images.split(arguments.batch_size):
        pixels = preprocess_images(images, size)
        with torch.no_grad(), enable_autocast(device):
            predictions.append(model.eval()(pixels).argmax(1))
    return 100 * (torch.cat(predictions) == val_labels).float().mean().item(), before, after


def get_stored_image_size():
    """Return the image size behind the committed table."""
    match = re.search(r"--image-size (\d+)", load_table(RESULTS_DIRECTORY / "transfg.json").command)
    return int(match[1]) if match else DEFAULTS["image_size"]


def save_runs(runs, arguments):
    rows = [
        [label, *(None if None in cells else list(cells) for cells in zip(*results, strict=True))]
        for label, results in runs.items()
        if results
    ]
    limit = arguments.images_per_class
    setup = (
        f"Grocery{f', up to {limit} training images a class' if limit else ''}, ViT-Ti at "
        f"{arguments.image_size} px, every block fine-tuned for {arguments.epochs} epochs, "
        f"untuned. A part is high-norm if its token is in its image's top "
        f"{HIGH_NORM_FRACTION:.0%} by norm."
    )
    values = {name: getattr(arguments, name) for name in DEFAULTS}
    options = (f"--{n.replace('_', '-')} {v}" for n, v in values.items() if v != DEFAULTS[n])
    save_table("transfg", arguments, "TransFG", setup, COLUMNS, rows, " ".join(options))


def main(argv=None):
    parser = build_parser(__doc__)
    for name, default in DEFAULTS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    parser.add_argument("--weights", type=Path, help=f"a local checkpoint of {VIT_TINY}")
    parser.add_argument("--workers", type=int, default=1, help="runs that share the device")
    arguments = parser.parse_args(argv)
    runs = {label: [] for label in VARIANTS}
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        labels = {
            pool.submit(run_variant, label, seed, arguments): label
            for seed in range(arguments.seeds)
            for label in VARIANTS
        }
        for future in as_completed(labels):
            print(labels[future], future.exception() or future.result(), flush=True)
            if not future.exception():
                runs[labels[future]].append(future.result())
                save_runs(runs, arguments)
    for future in labels:
        future.result()  # A failure is raised only now, so that the other runs are saved.


if __name__ == "__main__":
    main()
