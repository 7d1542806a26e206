import pytest

from mlkernels.recipes.evaluation import blocks, logit_file


@pytest.fixture
def small_blocks(monkeypatch):
    """Split even small inputs into several blocks and tiles, and store the tiles on disk."""
    monkeypatch.setattr(blocks, "BLOCK_NUMEL", 150)
    monkeypatch.setattr(logit_file, "_TILE_NUMEL", 60)
    monkeypatch.setattr(logit_file, "_MAX_MEMORY_BYTES", 100)
