"""Train a head whose classes are split across ranks, then predict in a single process.

torchrun --standalone --nproc-per-node 2 -m examples.class_sharding
"""

import os

import timm
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from examples.squares import create_dataset
from mlkernels import (
    AsymmetricLoss,
    FusedMLDecoder,
    from_pretrained,
    replace_head,
    save_pretrained,
    shard_classes,
    sharding,
)

CLASS_COUNT, GLOBAL_BATCH_SIZE = 10_000, 16
COLOR_CLASSES = torch.tensor([7, 4_321, 9_999])  # The other classes never occur.


def create_batch(seed, rank=0, world_size=1):
    """Return one rank's part of a global batch: images, and the class indices of each."""
    tensors = create_dataset(GLOBAL_BATCH_SIZE, seed).tensors
    images, labels = (tensor[rank::world_size] for tensor in tensors)
    return images, [COLOR_CLASSES[row.bool()].tolist() for row in labels]


def train(device, output_directory, step_count):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))

    def build_head(in_features):  # On the meta device, so that a rank allocates only its rows.
        sizes = {"embed_dim": 64, "ffn_dim": 128, "num_groups": 15, "dropout": 0.0}
        return shard_classes(FusedMLDecoder(in_features, CLASS_COUNT, **sizes, device="meta"), mesh)

    torch.manual_seed(0)
    backbone = timm.create_model("test_vit", img_size=32, depth=2).to(device)
    model = sharding.apply_ddp(replace_head(backbone, head=build_head))
    groups = sharding.split_param_groups(model.parameters())
    optimizer, criterion = torch.optim.AdamW(groups, 2e-3, eps=1e-6, fused=True), AsymmetricLoss()
    for step in range(step_count):
        images, positives = create_batch(step, dist.get_rank(), dist.get_world_size())
        criterion(model(images.to(device)), positives=positives).backward()
        sharding.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    save_pretrained(model.module, output_directory, overwrite=True)  # On every rank.


def print_accuracy(model_directory):
    model = from_pretrained(model_directory)
    images, positives = create_batch(seed=10**6)
    logits, indices = model.get_classifier().topk(model.spatial_features(images), k=3)
    predictions = [
        sorted(row[mask].tolist()) for row, mask in zip(indices, logits > 0, strict=True)
    ]
    correct_count = sum(map(list.__eq__, predictions, positives))
    print(f"accuracy {correct_count / len(images):.2f}")


def main(output_directory="runs/class_sharding", step_count=150):
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo")
    train(device, output_directory, step_count)
    dist.destroy_process_group()
    if os.environ["RANK"] == "0":
        print_accuracy(output_directory)


if __name__ == "__main__":
    main()
