"""The training and evaluation loops."""

import math
import time
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Subset

from mlkernels.recipes import distributed
from mlkernels.recipes.backbone import call_model
from mlkernels.recipes.progress import track_progress
from mlkernels.recipes.training.checkpoint import load_checkpoint, save_checkpoint
from mlkernels.recipes.training.settings import Settings

LossFunction = Callable[[nn.Module, Tensor, Tensor], Tensor]
"""Maps (model, inputs, targets) to the mean loss of the batch."""

_WARMUP_FRACTION = 0.2
_CHECKPOINT_INTERVAL_SECONDS = 60
_LOG_INTERVAL_STEPS = 20


def fit(
    model: nn.Module,
    examples: Dataset[Any],
    loss: LossFunction,
    optimizer: Optimizer,
    *,
    epochs: int = Settings.epochs,
    batch_size: int = Settings.batch_size,
    seed: int = Settings.seed,
    workers: int = Settings.workers,
    description: str | None = "Training",
    checkpoint_path: Path | None = None,
) -> list[float]:
    """Train `model` on its device, with a linear warmup and a cosine decay.

    Args:
        model: The module to train in place.
        examples: Pairs of (input, target).
        loss: `loss(model, inputs, targets)` returns the mean loss of a batch.
        optimizer: Its learning rates are the peaks, reached after a fifth of the steps.
        epochs: Passes over `examples`.
        batch_size: The maximum batch size. Under torchrun, the sum over all processes.
        seed: Seeds the batch order.
        workers: `DataLoader` worker processes.
        description: The progress bar's label, or None for no bar.
        checkpoint_path: A file that is written every minute and at the end. If it exists,
            training resumes from it, so it must belong to a call with the same arguments.

    Returns:
        The loss of each step.
    """
    batches, weights = _build_batches(len(cast(Sized, examples)), epochs, batch_size, seed)
    peak_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
    losses = torch.zeros(len(batches), device=get_device(model))
    start = 0
    if checkpoint_path and distributed.run_on_rank_zero(checkpoint_path.exists):
        start = load_checkpoint(checkpoint_path, model, optimizer, losses)

    # With its own generator the loader leaves the global one, which a checkpoint restores, alone.
    loader_seed = hash((seed, start, distributed.get_rank())) % 2**63
    loader = DataLoader(
        examples,
        batch_sampler=batches[start:],
        num_workers=workers,
        generator=torch.Generator().manual_seed(loader_seed),
    )
    replica = DistributedDataParallel(model) if distributed.is_distributed() else model
    replica.train()

    bar, checkpoint_time = track_progress(loader, description), time.monotonic()
    for step, (inputs, targets) in enumerate(bar, start):
        for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
            group["lr"] = peak_lr * _compute_lr_factor(step, len(batches))
        losses[step] = train_step(replica, inputs, targets, loss, optimizer, weights[step])
        if step % _LOG_INTERVAL_STEPS == 0:  # Reading the loss synchronizes with the device.
            bar.set_postfix(loss=losses[step].item(), refresh=False)
        is_due = time.monotonic() - checkpoint_time >= _CHECKPOINT_INTERVAL_SECONDS
        if checkpoint_path and (is_due or step + 1 == len(batches)):
            save_checkpoint(checkpoint_path, model, optimizer, losses[: step + 1])
            checkpoint_time = time.monotonic()

    if distributed.is_distributed():
        for buffer in model.buffers():  # Each rank has its own last batch-norm statistics.
            torch.distributed.broadcast(buffer, src=0)
    return torch.stack(distributed.all_gather(losses.cpu())).mean(0).tolist()


def train_step(
    model: nn.Module,
    inputs: Tensor,
    targets: Tensor,
    loss: LossFunction,
    optimizer: Optimizer,
    weight: float = 1.0,
) -> Tensor:
    """Run one optimizer step, under bfloat16 autocast on a GPU that supports it.

    Args:
        model: The module to update.
        inputs: A batch `[B, ...]`, on any device.
        targets: Its targets `[B, ...]`, on any device.
        loss: `loss(model, inputs, targets)` returns the mean loss of the batch.
        optimizer: Holds the parameters of `model`.
        weight: A factor on the loss.

    Returns:
        The weighted loss, a detached scalar on the model's device.
    """
    device = get_device(model)
    with distributed.create_autocast(device):
        value = loss(model, inputs.to(device), targets.to(device)) * weight
    optimizer.zero_grad()
    torch.autograd.backward(value)
    optimizer.step()
    return value.detach()


@torch.no_grad()
def predict(
    model: nn.Module,
    examples: Dataset[Any],
    *,
    batch_size: int = Settings.batch_size,
    workers: int = Settings.workers,
    description: str | None = None,
) -> Tensor:
    """Compute the logits of every example. Leaves `model` in eval mode.

    Args:
        model: Maps a batch of inputs to logits `[B, N]`.
        examples: `n` pairs of (input, target). Under torchrun each rank computes a shard.
        batch_size: Examples in one forward pass.
        workers: `DataLoader` worker processes.
        description: The progress bar's label, or None for no bar.

    Returns:
        float32 logits `[n, N]` on the CPU, on every rank.
    """
    model.eval()
    device = get_device(model)
    shard = Subset(examples, distributed.get_shard(len(cast(Sized, examples))))
    loader = DataLoader(shard, batch_size, num_workers=workers)
    logits = torch.empty(0, dtype=torch.float32, device="cpu")
    for index, (inputs, _) in enumerate(track_progress(loader, description)):
        batch = call_model(model, inputs.to(device))
        if index == 0:  # Concatenating the batches would double the peak memory.
            logits = logits.new_empty(len(shard), *batch.shape[1:])
        logits[index * batch_size : (index + 1) * batch_size] = batch
    return torch.cat(distributed.all_gather(logits)) if distributed.is_distributed() else logits


def get_device(model: nn.Module) -> torch.device:
    """Return the device of the first parameter of `model`."""
    return next(model.parameters()).device


def _build_batches(
    example_count: int, epochs: int, batch_size: int, seed: int
) -> tuple[list[list[int]], list[float]]:
    """Return this rank's shard of each batch, and the weights that make DDP's mean the batch's."""
    generator = torch.Generator().manual_seed(seed)
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    shards, weights = [], []
    for _ in range(epochs):
        order = torch.randperm(example_count, generator=generator)
        # Nearly equal batch sizes: a small last batch would distort batch-norm statistics.
        for batch in order.tensor_split(math.ceil(example_count / batch_size)):
            shard = batch[rank::world_size].tolist()
            weights.append(len(shard) * world_size / len(batch))
            shards.append(shard or batch[:1].tolist())  # Every rank must run every step.
    return shards, weights


def _compute_lr_factor(step: int, step_count: int) -> float:
    warmup_steps = math.ceil(_WARMUP_FRACTION * step_count)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    decay_progress = (step + 1 - warmup_steps) / (step_count + 1 - warmup_steps)
    return (1 + math.cos(math.pi * decay_progress)) / 2
