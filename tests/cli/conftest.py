import pytest
import torch
from safetensors.torch import save_file

from mlkernels.__main__ import main
from tests.recipes.datasets import write_tagged_images
from tests.recipes.samples import BACKBONE


@pytest.fixture(scope="session")
def backbone_options(tmp_path_factory):
    """The arguments that select a tiny backbone without a download."""
    path = tmp_path_factory.mktemp("backbone") / "weights.safetensors"
    torch.manual_seed(0)
    save_file(BACKBONE.create().state_dict(), path)
    options = ["--backbone", BACKBONE.name, "--weights", str(path)]
    return [*options, "--image-size", "64", "--device", "cpu", "--max-folds", "1"]


@pytest.fixture(scope="session")
def tagger_directory(tmp_path_factory, backbone_options):
    """The output of `mlkernels train` on multi-label data."""
    directory = tmp_path_factory.mktemp("tagger")
    data = write_tagged_images(directory / "data")
    options = [*backbone_options, "--batch-size", "8", "--lr", "0.01"]
    assert main(["train", str(data), "--out", str(directory / "model"), *options]) == 0
    return directory / "model"
