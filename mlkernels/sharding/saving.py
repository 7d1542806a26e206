"""The collective steps of `save_pretrained`, for a model with a sharded head or under FSDP2."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mlkernels.sharding.training import get_sharded_parameters
from mlkernels.utils.collectives import get_shard_slices, is_dtensor, validate_on_all_ranks

ARRIVAL_TIMEOUT = timedelta(minutes=2)


class SaveContext:
    """The steps of saving that depend on where the weights are: here, all in this process."""

    is_writer = True

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def run[Result](self, function: Callable[[], Result]) -> Result:
        """Return `function()`, which does not communicate."""
        return function()

    def get_state_dict(self) -> dict[str, Tensor]:
        """Return the model's `state_dict` as plain tensors."""
        return self.model.state_dict()


class DistributedSaveContext(SaveContext):
    """All ranks call `save_pretrained`, and rank 0 writes."""

    def __init__(self, model: nn.Module, device_type: str) -> None:
        from torch.distributed.device_mesh import DeviceMesh

        super().__init__(model)
        world: Any = dist.group.WORLD
        _wait_for_all_ranks(world.get_group_store())
        self.is_writer, self._mesh = dist.get_rank() == 0, DeviceMesh.from_group(world, device_type)

    def run[Result](self, function: Callable[[], Result]) -> Result:
        """Return `function()` once it has finished on all ranks, or raise on all of them."""
        results = []

        def call_function() -> tuple[tuple[()], dict[str, Any]]:
            results.append(function())
            return (), {}

        validate_on_all_ranks("save_pretrained", self._mesh, call_function)
        return results[0]

    def get_state_dict(self) -> dict[str, Tensor]:
        """Gather the DTensors into host memory; the class weights only on rank 0."""
        class_weights = get_sharded_parameters(self.model)
        state: dict[str, Any] = self.model.state_dict()
        for key, tensor in self.model.state_dict(keep_vars=True).items():
            if tensor in class_weights:
                state[key] = _gather_on_rank_zero(state[key])
            elif is_dtensor(tensor):
                state[key] = state[key].full_tensor().cpu()
        return state


def create_save_context(model: nn.Module) -> SaveContext:
    """Return the context for `model`. If it has a DTensor, all ranks must call this."""
    # Unlike `parameters()`, this shows the DTensors of an FSDP2 module that is still unsharded.
    sharded = next(filter(is_dtensor, model.state_dict(keep_vars=True).values()), None)
    if sharded is None:
        return SaveContext(model)
    return DistributedSaveContext(model, sharded.device_mesh.device_type)


@contextmanager
def enable_fsdp_hooks(model: Any, method: str) -> Iterator[None]:
    """Let a method other than `forward` gather the parameters, if `model` is under FSDP2."""
    if not (hasattr(model, "unshard") and hasattr(model, method)):
        yield
        return
    from torch.distributed.fsdp import register_fsdp_forward_method

    register_fsdp_forward_method(model, method)
    try:
        yield
    finally:
        delattr(model, method)
        model.reshard()


def _wait_for_all_ranks(store: Any) -> None:
    """Raise on rank 0 if it saves alone, where a collective would block or pair with another."""
    keys = [f"mlkernels/save_pretrained/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], "")
    if dist.get_rank() != 0:
        return
    try:
        store.wait(keys, ARRIVAL_TIMEOUT)
    except RuntimeError as error:
        raise RuntimeError(
            "the model is sharded, so every rank must call save_pretrained, but the others did "
            f"not within {ARRIVAL_TIMEOUT.total_seconds():g} seconds"
        ) from error
    for key in keys:
        store.delete_key(key)


def _gather_on_rank_zero(tensor: Any) -> Tensor:
    """Return a `Shard(0)` DTensor in host memory, one shard at a time; on other ranks, meta."""
    local, rank = tensor.to_local().contiguous(), dist.get_rank()
    full = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta" if rank else "cpu")
    if rank != 0:
        dist.send(local, 0)
        return full
    buffer = local.clone()
    for source, rows in enumerate(get_shard_slices(len(full), dist.get_world_size())):
        shard = buffer[: rows.stop - rows.start]
        if source != 0:
            dist.recv(shard, source)
        full[rows] = shard
    return full
