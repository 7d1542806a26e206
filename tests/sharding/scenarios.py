"""What the ranks of test_sharding.py run. Each scenario compares with one unsharded process.

The ranks are forked by torchrun's launcher after the imports, which therefore run only once.
"""

import json
import sys
import traceback
from copy import deepcopy
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import timm
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.testing import assert_close

from examples import class_sharding
from mlkernels import (
    AsymmetricLoss,
    CTranHead,
    FusedMLDecoder,
    LinearHead,
    add_classes,
    from_pretrained,
    replace_head,
    save_pretrained,
    shard_classes,
    sharding,
)
from mlkernels.sharding import heads, saving

CHANNEL_COUNT, CLASS_COUNT, BATCH_SIZE = 6, 23, 6
SIZES = {"embed_dim": 8, "num_heads": 2, "ffn_dim": 8, "dropout": 0.0}
# On three ranks the classes are split 8, 8, 7: groups straddle two ranks, or all three.
HEADS = {
    "linear": partial(LinearHead, num_classes=CLASS_COUNT),
    **{
        f"group_size_{size}": partial(
            FusedMLDecoder, num_classes=CLASS_COUNT, group_size=size, learn_queries=True, **SIZES
        )
        for size in (1, 4, 5, 20)
    },
}
# On two or three ranks, the last has no positive label.
POSITIVES = [[0, 22, 7], [8], [15, 16, 16, 11, 12], [3], [], []]
BATCH_BOUNDS = {1: [0, 6], 2: [0, 4, 6], 3: [0, 1, 4, 6]}
TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}


def get_rows(bounds=None):
    bounds = bounds or BATCH_BOUNDS[dist.get_world_size()]
    return slice(*bounds[dist.get_rank() :][:2])


def gather_full(tensors):
    return {
        name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        for name, tensor in tensors.items()
    }


def get_gradients(model):
    named = getattr(model, "module", model).named_parameters()
    return gather_full({name: parameter.grad for name, parameter in named})


def create_models(mesh, name="group_size_5"):
    """Return a model, a copy with a sharded head, and the global batch."""
    torch.manual_seed(0)
    expected = nn.Sequential(nn.Linear(3, CHANNEL_COUNT), HEADS[name](CHANNEL_COUNT))
    nn.init.normal_(expected[1].bias)
    actual = deepcopy(expected.to(mesh.device_type))
    assert shard_classes(actual[1], mesh) is actual[1]
    return expected, actual, torch.randn(BATCH_SIZE, 4, 3).to(mesh.device_type)


def apply_fsdp(model, mesh, **options):
    ignored = sharding.get_sharded_parameters(model)
    for module in (*getattr(model, "blocks", []), model):
        fully_shard(module, mesh=mesh, ignored_params=ignored, **options)
    return model


def run_steps(model, optimizer, x, positives, clip_grad_norm_, step_count=2):
    norms = []
    for _ in range(step_count):
        AsymmetricLoss()(model(x), positives=positives).backward()
        norms.append(clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        optimizer.zero_grad()
    return norms


def create_optimizer(model):
    groups = sharding.split_param_groups(model.parameters())
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-3, fused=True)


def check_gradients(mesh, directory):
    for name in HEADS:
        # In the second case the first rank has no image.
        for bounds in (None, [0, *[0, 2, 6][-mesh.size() :]]):
            expected, actual, x = create_models(mesh, name)
            rows, model = get_rows(bounds), sharding.apply_ddp(actual)
            logits, expected_logits = model(x[rows]), expected(x)
            assert logits.placements == (Shard(1),)
            assert_close(logits.to_local(), expected_logits.chunk(mesh.size(), 1)[dist.get_rank()])
            loss = AsymmetricLoss()(logits, positives=POSITIVES[rows])
            expected_loss = AsymmetricLoss()(expected_logits, positives=POSITIVES)
            (loss + expected_loss).backward()
            assert_close(loss, expected_loss)
            assert_close(get_gradients(model), get_gradients(expected), **TOLERANCES)


def check_mask_and_checkpointing(mesh, directory):
    expected, actual, _ = create_models(mesh)
    x, rows = torch.randn(BATCH_SIZE, 4, CHANNEL_COUNT), get_rows()
    mask = torch.arange(4) <= torch.arange(BATCH_SIZE)[:, None]
    actual[1].set_grad_checkpointing()
    head = sharding.apply_ddp(actual[1])
    AsymmetricLoss()(head(x[rows], mask[rows]), positives=POSITIVES[rows]).backward()
    AsymmetricLoss()(expected[1](x, mask), positives=POSITIVES).backward()
    assert_close(get_gradients(head), get_gradients(expected[1]), **TOLERANCES)


def check_loss_options(mesh, directory):
    torch.manual_seed(0)
    logits, rows = torch.randn(BATCH_SIZE, CLASS_COUNT, requires_grad=True), get_rows()
    partial_targets, weight = torch.randint(-1, 2, logits.shape), torch.rand(CLASS_COUNT)
    for reduction in ("batchmean", "sum", "mean", "none"):
        for targets, options in [
            (partial_targets, {"ignore_index": -1, "weight": weight, "pos_weight": 2.0}),
            (partial_targets > 0, {"pos_weight": weight, "smoothing": 0.1}),
            (torch.rand(logits.shape).bfloat16(), {}),
        ]:
            criterion = AsymmetricLoss(reduction=reduction, **options)
            sharded = distribute_tensor(logits.detach(), mesh, [Shard(1)]).requires_grad_()
            results = []
            for inputs in ((sharded, targets[rows]), (logits, targets)):
                loss = criterion(*inputs)
                (grad,) = torch.autograd.grad(loss, inputs[0], torch.ones_like(loss))
                results.append(gather_full({"loss": loss, "grad": grad}))
            assert_close(*results)


def check_cross_entropy(mesh, directory):
    for name in ("linear", "group_size_5"):
        expected, actual, x = create_models(mesh, name)
        labels, rows = torch.tensor([0, 7, 8, 22, -100, 16], device=x.device), get_rows()
        model = sharding.apply_ddp(actual)
        with loss_parallel():
            logits = model(x[rows])
            loss = F.cross_entropy(logits, sharding.gather_labels(labels[rows], logits))
            loss.backward()
        expected_loss = F.cross_entropy(expected(x), labels)
        expected_loss.backward()
        assert_close(loss.to_local(), expected_loss)
        assert_close(get_gradients(model), get_gradients(expected), **TOLERANCES)


def check_topk(mesh, directory):
    for name in HEADS:
        expected, actual, x = create_models(mesh, name)
        features, rows = expected[0](x), get_rows()
        for k in (1, 9, CLASS_COUNT):
            expected_result = expected[1](features)[rows].topk(k)
            assert_close(actual[1].topk(features[rows], k), expected_result)


def check_mixed_precision(mesh, directory):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for name in ("linear", "group_size_5"):
        for uses_autocast in (True, False):
            expected, actual, x = create_models(mesh, name)
            wrap = partial(apply_fsdp, mesh=mesh, mp_policy=policy)
            model, rows = (sharding.apply_ddp if uses_autocast else wrap)(actual), get_rows()
            with torch.autocast(mesh.device_type, torch.bfloat16, enabled=uses_autocast):
                logits = model(x[rows])
                AsymmetricLoss()(logits, positives=POSITIVES[rows]).backward()
            assert (logits.dtype, actual[1].weight.grad.dtype) == (torch.bfloat16, torch.float32)
            AsymmetricLoss()(expected(x), positives=POSITIVES).backward()
            grads, expected_grads = (
                nn.utils.parameters_to_vector(get_gradients(m).values()) for m in (model, expected)
            )
            assert (grads - expected_grads).norm() < 0.05 * expected_grads.norm()


def check_grad_scaler(mesh, directory):
    """One optimizer for each kind of tensor. An overflow in one shard skips all shards."""
    _, model, x = create_models(mesh)
    scaler, rows, ddp = torch.amp.GradScaler(mesh.device_type, 8), get_rows(), sharding.apply_ddp
    groups, wrapped = sharding.split_param_groups(model.parameters()), ddp(model)
    optimizers = [torch.optim.SGD([group], lr=0.1) for group in groups]
    for has_overflow in (False, True):
        weight = model[1].weight.full_tensor().clone()
        scaler.scale(AsymmetricLoss()(wrapped(x[rows]), positives=POSITIVES[rows])).backward()
        if has_overflow and dist.get_rank() == 0:
            model[1].weight.grad.to_local()[0] = torch.inf
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        assert torch.equal(model[1].weight.full_tensor(), weight) == has_overflow
    assert scaler.get_scale() == 4


def check_clipping_norms(mesh, directory):
    expected, actual, x = create_models(mesh)
    model, rows = sharding.apply_ddp(actual), get_rows()
    AsymmetricLoss()(model(x[rows]), positives=POSITIVES[rows]).backward()
    AsymmetricLoss()(expected(x), positives=POSITIVES).backward()
    for max_norm, norm_type in [(1.0, 1), (1e-3, torch.inf)]:
        assert_close(
            sharding.clip_grad_norm_(model.parameters(), max_norm, norm_type),
            nn.utils.clip_grad_norm_(expected.parameters(), max_norm, norm_type),
        )


def check_training_and_saving(mesh, directory):
    for strategy, wrap in [("ddp", sharding.apply_ddp), ("fsdp", partial(apply_fsdp, mesh=mesh))]:
        torch.manual_seed(0)
        backbone = timm.create_model("test_vit", img_size=16, patch_size=8, depth=1)
        expected = replace_head(backbone, head=HEADS["group_size_5"]).to(mesh.device_type)
        actual, x = deepcopy(expected), torch.randn(BATCH_SIZE, 3, 16, 16).to(mesh.device_type)
        shard_classes(actual.head, mesh)
        model, rows, path = wrap(actual), get_rows(), directory / f"{strategy}-{mesh.size()}"
        optimizer, expected_optimizer = create_optimizer(model), create_optimizer(expected)
        for _ in range(2):  # Training continues after a save.
            assert_close(
                run_steps(model, optimizer, x[rows], POSITIVES[rows], sharding.clip_grad_norm_),
                run_steps(expected, expected_optimizer, x, POSITIVES, nn.utils.clip_grad_norm_),
                **TOLERANCES,
            )
            save_pretrained(actual, path, overwrite=True)
            loaded = from_pretrained(path, device=mesh.device_type)
            assert type(loaded.head) is FusedMLDecoder
            assert_close(loaded.state_dict(), expected.state_dict(), **TOLERANCES)


def check_torchvision_under_fsdp(mesh, directory):
    torch.manual_seed(0)
    backbone = torchvision.models.VisionTransformer(16, 8, 1, 2, 8, 8)
    expected, x = replace_head(backbone, head=HEADS["linear"]), torch.randn(BATCH_SIZE, 3, 16, 16)
    actual = deepcopy(expected)
    shard_classes(actual.get_classifier(), mesh)
    assert_close(apply_fsdp(actual, mesh)(x[get_rows()]).full_tensor(), expected(x))


def check_resuming(mesh, directory):
    """Three ranks write a checkpoint after two steps, and two ranks continue from it."""
    expected, actual, x = create_models(mesh)
    model, rows = sharding.apply_ddp(actual), get_rows()
    optimizer, is_resumed = create_optimizer(model), mesh.size() == 2
    if is_resumed:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=directory / "checkpoint")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    run_steps(model, optimizer, x[rows], POSITIVES[rows], sharding.clip_grad_norm_)
    if not is_resumed:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=directory / "checkpoint")
    clip, step_count = nn.utils.clip_grad_norm_, 4 if is_resumed else 2
    run_steps(expected, create_optimizer(expected), x, POSITIVES, clip, step_count)
    assert_close(gather_full(actual.state_dict()), expected.state_dict(), **TOLERANCES)


def check_initialization(mesh, directory):
    for name in ("linear", "group_size_5"):
        torch.manual_seed(0)
        with mock.patch.object(heads, "_ROWS_PER_SEED", 5):
            head = shard_classes(HEADS[name](8, device="meta"), mesh)
        weight, path = head.weight.full_tensor(), directory / f"initial-{name}"
        assert head.weight.to_local().untyped_storage().nbytes() < weight.nbytes * 0.6
        assert len(weight.unique(dim=0)) == CLASS_COUNT
        assert 0.9 < weight.abs().max() * 8**0.5 <= 1
        if mesh.size() == 3:
            save_pretrained(head, path)
        assert_close(gather_full(head.state_dict()), from_pretrained(path).state_dict())

        torch.manual_seed(dist.get_rank())  # Rank 0's values are used, as under DDP.
        head = shard_classes(HEADS[name](8), mesh)
        torch.manual_seed(0)
        assert_close(head.weight.full_tensor(), HEADS[name](8).weight)
        head.load_state_dict(from_pretrained(path).state_dict())
        assert_close(deepcopy(head).weight.full_tensor(), weight)


def check_errors(mesh, directory):
    """Only rank 1 makes each mistake. Every rank raises, and the next call works."""
    _, model, _ = create_models(mesh)
    head, x, is_faulty = model[1], torch.randn(2, 4, CHANNEL_COUNT), dist.get_rank() == 1
    logits, criterion, path = head(x), AsymmetricLoss(), directory / f"errors-{mesh.size()}"
    targets, labels = torch.zeros(2, CLASS_COUNT), torch.tensor([0, 1])
    for call, valid, invalid, message in [
        (head, x, x[..., :5], "expected a map"),
        (lambda mask: head(x, mask), None, torch.ones(2, 3, dtype=torch.bool), "mask must be"),
        (lambda call: call(x), head, torch.no_grad()(head), "requires_grad=False"),
        (lambda call: call(x), head, partial(head.topk, k=1), "calls head.topk"),
        (partial(head.topk, x), 2, 3, "k=3"),
        (partial(head.topk, x), 2, 24, "at most the class count"),
        (lambda ids: criterion(logits, positives=ids), [[], []], [[23], []], "from -1 to 22"),
        (lambda ids: criterion(logits, positives=ids), [[], []], [[]], "its own images"),
        (partial(criterion, logits), targets, targets + 2, "from 0 to 1"),
        (partial(criterion, logits), targets, targets.bool(), "targets=torch.bool"),
        (partial(criterion, logits), targets, targets[:, :8], r"must be \[B, 23\]"),
        (partial(sharding.gather_labels, logits=logits), labels, labels + 22, "from 0 to 22"),
        (partial(sharding.gather_labels, logits=logits), labels, labels.float(), "class indices"),
        (lambda count: shard_classes(LinearHead(4, count), mesh), 30, 31, "num_classes=31"),
        (lambda names: save_pretrained(head, path, class_names=names), None, ["a"], "1 entries"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            call(invalid if is_faulty else valid)

    save_pretrained(head, path)
    reversed_mesh = mock.Mock(DeviceMesh, mesh=mesh.mesh.flip(0))
    for call, message in [
        (lambda: criterion(logits, targets[: [1, 3, 2][dist.get_rank()]]), "its own images"),
        (lambda: save_pretrained(head, path), "overwrite=True"),
        (lambda: shard_classes(LinearHead(4, mesh.size() - 1), mesh), "without a class"),
        (lambda: shard_classes(CTranHead(8, 9), mesh), "got CTranHead"),
        (lambda: shard_classes(head, mesh), "got ShardedMLDecoder"),
        (lambda: shard_classes(LinearHead(4, 9), reversed_mesh), "of all ranks"),
        (lambda: add_classes(model, 1), "before shard_classes"),
        (head.for_inference, "before shard_classes"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError, OSError), match=message):
            call()
    if dist.get_rank() == 0:
        with (
            mock.patch.object(saving, "ARRIVAL_TIMEOUT", timedelta(seconds=0.1)),
            pytest.raises(RuntimeError, match="every rank must call save_pretrained"),
        ):
            save_pretrained(head, path, overwrite=True)
    dist.barrier()


SCENARIOS = {
    3: [
        check_gradients,
        check_mask_and_checkpointing,
        check_loss_options,
        check_cross_entropy,
        check_topk,
        check_clipping_norms,
        check_resuming,
        check_initialization,
        check_errors,
    ],
    2: [
        check_resuming,
        check_initialization,
        check_mixed_precision,
        check_grad_scaler,
        check_training_and_saving,
        check_torchvision_under_fsdp,
    ],
}


def run_scenarios(directory):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    mesh, errors = init_device_mesh("cpu", (dist.get_world_size(),)), {}
    for scenario in SCENARIOS[mesh.size()]:
        try:
            scenario(mesh, directory)
            errors[scenario.__name__] = None
        except (Exception, pytest.fail.Exception):
            errors[scenario.__name__] = traceback.format_exc()
            break  # The ranks may be at different collectives.
    (directory / f"{mesh.size()}-{dist.get_rank()}.json").write_text(json.dumps(errors))
    dist.destroy_process_group()


def launch_ranks(world_size, function, *args):
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=world_size,
        run_id="sharding",
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        start_method="fork",
        max_restarts=0,
    )
    elastic_launch(config, function)(*args)


def main(directory, example_step_count):
    torch.set_num_threads(1)
    for world_size in SCENARIOS:
        launch_ranks(world_size, run_scenarios, directory)
    for step_count in (0, example_step_count):
        launch_ranks(2, class_sharding.main, directory / f"example-{step_count}", step_count)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
