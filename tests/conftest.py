"""Fixtures for all tests. Kernels run on the GPU if there is one, else in Triton's interpreter."""

import gc
import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import.

from devtools import DEVICE, ON_GPU
from mlkernels.backends import onednn
from mlkernels.backends.selection import BACKEND_ENV_VAR
from tests.harness import BACKEND_VARIANTS, backend_context, force_onednn

SHARED_DIRECTORY = Path(os.environ.get("MLKERNELS_SHARED", Path(__file__).parents[2] / "shared"))

torch.backends.cudnn.allow_tf32 = False  # The tolerances assume IEEE float32 convolutions.


def pytest_collection_modifyitems(config, items):
    """Deselect the `compiles` tests in a process that interprets Triton kernels."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("compiles")])
        items[:] = [item for item in items if not item.get_closest_marker("compiles")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("requires a GPU")
    uses_bfloat16 = hasattr(item, "callspec") and "bfloat16" in item.callspec.id
    if uses_bfloat16 and ON_GPU and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU does not support bfloat16")


@pytest.fixture(scope="session", autouse=True)
def ignore_user_tuning_tables(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MLKERNELS_TUNING_DIR", str(tmp_path_factory.mktemp("tuning")))
        yield


@pytest.fixture(autouse=True)
def reset_global_state(monkeypatch):
    """Seed torch, and take the default code paths of most CPUs regardless of this machine."""
    monkeypatch.delenv(BACKEND_ENV_VAR, raising=False)
    monkeypatch.setattr(onednn, "PREFER_ONEDNN", False)
    torch.manual_seed(0)


@pytest.fixture
def collect_garbage():
    """Free the test's tensors, which Triton's interpreter leaves in reference cycles.

    A process with a mapping larger than physical memory cannot fork, even if no page was written.
    """
    yield
    gc.collect()


@pytest.fixture
def prefer_onednn():
    """Take the oneDNN code paths, regardless of the CPU and the matmul size."""
    with force_onednn():
        yield


@pytest.fixture(params=BACKEND_VARIANTS)
def backend(request):
    """Run the test under each backend, and return the backend's name."""
    with backend_context(request.param) as name:
        yield name


@pytest.fixture(scope="session")
def shared():
    """The directory of golden files and data sets, which is not part of the repository."""
    if not SHARED_DIRECTORY.is_dir():
        fail_or_skip = pytest.fail if os.environ.get("MLKERNELS_REQUIRE_SHARED") else pytest.skip
        fail_or_skip(f"{SHARED_DIRECTORY} does not exist; set MLKERNELS_SHARED")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def siglip_directory(tmp_path_factory):
    """A tiny SigLIP with its tokenizer and image processor."""
    from tests.harness.siglip import write_siglip

    return write_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture
def golden(shared):
    """`golden(name)` loads the results of a paper's own implementation onto the test device."""
    from safetensors.torch import load_file

    return lambda name: load_file(shared / "golden" / f"{name}.safetensors", device=DEVICE.type)
