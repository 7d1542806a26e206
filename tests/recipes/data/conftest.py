import itertools

import pytest

from tests.recipes.samples import write_image


@pytest.fixture
def write_files(tmp_path):
    """Write a distinct image at each of `image_paths`, and the files `texts`, {path: text}."""
    seeds = itertools.count()

    def write(*image_paths, texts=None):
        for path in image_paths:
            write_image(tmp_path / path, (128, 128, 128), next(seeds))
        for path, text in (texts or {}).items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path

    return write


@pytest.fixture
def get_labels(tmp_path):
    """Map the relative path of each image of the given splits to its sorted label names."""

    def get(*splits):
        return {
            path.relative_to(tmp_path).as_posix(): sorted(
                images.class_names[index] for index in (images.sparse_labels[row] == 1).nonzero()
            )
            for images in splits
            for row, path in enumerate(images.paths)
        }

    return get
