"""A head whose classes are split across ranks trains and predicts as in one process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

from examples.class_sharding import create_batch
from mlkernels import AsymmetricLoss, from_pretrained, sharding
from tests.sharding import scenarios

pytestmark = pytest.mark.xdist_group("sharding")

EXAMPLE_STEP_COUNT = 4


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharding")
    command = [sys.executable, "-m", scenarios.__name__, directory, str(EXAMPLE_STEP_COUNT)]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=600)
    return directory


@pytest.mark.parametrize(
    ("world_size", "name"),
    [(size, check.__name__) for size, checks in scenarios.SCENARIOS.items() for check in checks],
)
def test_scenario(output_directory, world_size, name):
    for rank in range(world_size):
        errors = json.loads((output_directory / f"{world_size}-{rank}.json").read_text())
        if error := errors.get(name, "an earlier scenario failed"):
            pytest.fail(f"rank {rank}: {error}", pytrace=False)


def test_example_trains_to_the_weights_of_one_process(output_directory):
    expected = from_pretrained(output_directory / "example-0").train()
    optimizer = torch.optim.AdamW(expected.parameters(), 2e-3, eps=1e-6)
    for step in range(EXAMPLE_STEP_COUNT):
        images, positives = create_batch(step)
        AsymmetricLoss()(expected(images), positives=positives).backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    actual = from_pretrained(output_directory / f"example-{EXAMPLE_STEP_COUNT}")
    assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)


def test_split_param_groups_keeps_options_and_names():
    layer = nn.Linear(2, 2)
    groups = sharding.split_param_groups([{"params": layer.named_parameters(), "lr": 0.5}])
    (group,) = torch.optim.SGD(groups, lr=1.0).param_groups
    assert (group["lr"], group["param_names"]) == (0.5, ["weight", "bias"])


@pytest.mark.gpu
@pytest.mark.parametrize("process_group_backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_one_rank_on_nccl(process_group_backend, tmp_path):
    dist.init_process_group(process_group_backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cuda", (1,))
        scenarios.check_gradients(mesh, tmp_path)
        scenarios.check_cross_entropy(mesh, tmp_path)
        scenarios.check_topk(mesh, tmp_path)
        scenarios.check_training_and_saving(mesh, tmp_path)
    finally:
        dist.destroy_process_group()
