"""Tuning tables, and the selections that follow from them."""

from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from mlkernels import explain, use_backend
from mlkernels.backends import selection, tuning, tuning_table
from mlkernels.backends.tuning_table import BackendEntry, ConfigEntry, Entry, TuningTable

GPU, GPU_NAME, SIZES = torch.device("cuda"), "Test GPU/80GB", (64, 100)
X = SimpleNamespace(device=GPU, dtype=torch.bfloat16)


class Config(NamedTuple):
    block: int


CANDIDATES = [Config(16), Config(32), Config(64)]


@pytest.fixture
def install_table(mock_gpu, monkeypatch, tmp_path):
    """`install_table(*entries)` writes a table for an emulated H100."""
    mock_gpu("sm_90", name=GPU_NAME)
    monkeypatch.setenv(tuning_table.TUNING_DIR_ENV_VAR, str(tmp_path / "user"))

    def install(*entries, gpu=GPU_NAME):
        table = TuningTable(gpu, {"triton": "3.6"})
        for entry in entries:
            (table.configs if isinstance(entry, ConfigEntry) else table.backends).append(entry)
        table.save(tuning_table.get_user_table_path(gpu))
        tuning.reload_table()

    tuning.reload_table()
    yield install
    tuning.reload_table()


def make_ranking_entry(*ranking, sizes=SIZES, errors=None):
    return BackendEntry("group_linear", "half", sizes, list(ranking), {}, errors or {})


def configure(block, sizes=SIZES):
    return ConfigEntry("kernel", "half", sizes, {"block": block})


def select_backend(sizes=SIZES, dtype=torch.bfloat16):
    request = selection.get_requested_backend()
    return selection.select_backend("group_linear", request, GPU, dtype, None, sizes)


def select_block(sizes=SIZES):
    return tuning.select_config("kernel", X, sizes, CANDIDATES).block


def test_table_overrides_the_defaults(install_table):
    assert (select_backend(), select_block()) == ("triton", 16)
    assert "No tuning table" in explain(GPU)
    install_table(make_ranking_entry("torch", "triton"), configure(32))
    assert (select_backend(), select_block()) == ("torch", 32)
    assert "group_linear: torch (tuning table)\n    not triton: torch was measured" in explain(GPU)
    install_table(make_ranking_entry("cuda", "triton", "torch"), configure(64))
    assert (select_backend(), select_block()) == ("cuda", 64)
    assert "group_linear: cuda (tuning table)" in explain(GPU)
    assert select_backend(dtype=torch.float32) == "triton"
    with use_backend("triton"):
        assert select_backend() == "triton"


@pytest.mark.parametrize(
    ("sizes", "backend", "block"),
    [
        ((48, 200), "torch", 32),
        ((6, 100), "triton", 64),
        ((1, 100), "triton", 64),
        ((64, 401), "triton", 16),
        ((64,), "triton", 16),
        ((), "torch", 32),
    ],
)
def test_nearest_entry_applies(install_table, sizes, backend, block):
    small = (4, 100)
    install_table(
        make_ranking_entry("torch"),
        make_ranking_entry("triton", sizes=small),
        configure(32),
        configure(64, small),
    )
    assert (select_backend(sizes), select_block(sizes)) == (backend, block)


def test_backend_that_failed_is_skipped_at_every_size(install_table):
    install_table(
        make_ranking_entry("triton"),
        make_ranking_entry("cuda", sizes=(1, 1), errors={"triton": "wrong result"}),
    )
    assert {select_backend(sizes) for sizes in (SIZES, (), (10**6, 1))} == {"cuda"}
    assert "not triton: it failed in `mlkernels tune`: wrong result" in explain(GPU)


def test_unavailable_fastest_backend_yields_to_the_next(install_table, mock_gpu):
    mock_gpu("sm_90", cuda="no nvcc", name=GPU_NAME)
    install_table(make_ranking_entry("cuda", "triton", "torch"))
    assert select_backend() == "triton"


def test_table_of_another_gpu_or_version_is_ignored(install_table, monkeypatch):
    install_table(make_ranking_entry("torch"), gpu="Another GPU")
    assert select_backend() == "triton"
    install_table(make_ranking_entry("torch"))
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert select_backend() == "triton"


def test_configuration_that_is_not_a_candidate_is_ignored(install_table):
    install_table(configure(4096))
    assert select_block() == 16


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format": 2}', b"\xff\xfe{"])
def test_invalid_table_warns_and_is_ignored(install_table, content):
    install_table(make_ranking_entry("torch"))
    tuning_table.get_user_table_path(GPU_NAME).write_bytes(content)
    with pytest.warns(UserWarning, match="is not a valid tuning table"):
        assert select_backend() == "triton"


def test_candidates_are_recorded_and_forced(install_table):
    install_table(configure(32))
    generation, problem = tuning.state.generation, Entry("kernel", "half", SIZES)
    with tuning.record_lookups() as lookups, tuning.force_candidates(9):
        assert select_block() == 64
    assert lookups.kernels == {problem: tuple(CANDIDATES)}
    with tuning.force_candidates({problem: 2}):
        assert (select_block(), select_block((64, 99))) == (64, 16)
    assert select_block() == 32
    assert tuning.state.generation == generation + 6
