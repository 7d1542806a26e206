"""Sparse labels, duplicate detection and the held-out split."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mlkernels.recipes.data import (
    LabelledImages,
    SparseLabels,
    iter_class_blocks,
    split,
    split_folds,
)
from mlkernels.recipes.data.duplicates import find_duplicate_groups


def create_dense_labels(minimum=-1):
    return torch.randint(minimum, 2, (9, 5), generator=torch.Generator().manual_seed(0)).char()


def store_with_unknown_default(dense):
    pairs = (dense >= 0).nonzero(as_tuple=True)
    return SparseLabels.from_pairs(*pairs, tuple(dense.shape), dense[pairs], default=-1)


@pytest.mark.parametrize(
    "index",
    [
        *[0, -1, torch.tensor(2), [3, 3, -2], [], slice(1, None, 2), torch.arange(9) % 2 == 0],
        *[np.s_[:, 1:3], np.s_[:, 4], np.s_[[5, 1], 2:], np.s_[2:4, [3, 0]], np.s_[1, 2]],
    ],
    ids=str,
)
def test_indexing_matches_a_dense_tensor(index):
    complete, partial = create_dense_labels(0).bool(), create_dense_labels()
    assert_close(SparseLabels.from_dense(complete)[index], complete[index])
    assert_close(SparseLabels.from_dense(partial)[index], partial[index])
    assert_close(store_with_unknown_default(partial)[index], partial[index])


def test_concatenated_rows_keep_their_defaults():
    dense = create_dense_labels()
    labels = SparseLabels.from_dense(dense[:4]).concatenate(store_with_unknown_default(dense[4:]))
    assert_close(torch.cat([block for _, block in iter_class_blocks(labels, 18)], 1), dense)
    for label in (1, 0, -1):
        assert labels.count(label).tolist() == (dense == label).sum(0).tolist()


def test_repeated_pair_takes_its_largest_label():
    rows, values = [0] * 300 + [1, 1], [1] * 299 + [0, -1, 0]
    labels = SparseLabels.from_pairs(rows, [0] * 302, (3, 1), values, default=-1)
    assert labels[:, 0].tolist() == [1, 0, -1]


def test_with_classes_marks_missing_classes_as_unknown():
    images = LabelledImages(["0.png", "1.png"], torch.tensor([[1, 0], [-1, 1]]), ["a", "b"])
    actual = images.with_classes(["b", "c", "a", "d"], missing=-1).targets
    assert actual.tolist() == [[0, -1, 1, -1], [1, -1, -1, -1]]


@pytest.mark.parametrize("default", [0, -1])
def test_no_operation_densifies_the_labels(default):
    # A dense matrix of this shape would take 100 GB.
    image_count, num_classes = 100_000, 1_000_000
    rows = np.arange(image_count)
    labels = SparseLabels.from_pairs(rows, rows % 10, (image_count, num_classes), default=default)
    train_indices, val_indices = split(labels)
    assert (len(train_indices), len(val_indices)) == (80_000, 20_000)
    assert (labels.select(val_indices)[:2] == 1).sum() == 2
    assert (labels[:, :2] == 1).sum() == 20_000


@pytest.mark.parametrize("multi_label", [False, True])
def test_with_classes_and_concatenate(multi_label):
    images = LabelledImages(["0.png", "1.png"], torch.tensor([1, 0]), ["a", "b"])
    images = (images.to_multi_label() if multi_label else images).with_classes(["b", "c", "a"])
    combined = images.concatenate(images.subset([1]))
    assert [path.name for path in combined.paths] == ["0.png", "1.png", "1.png"]
    expected = torch.tensor([0, 2, 2])
    assert_close(combined.targets, torch.eye(3).bool()[expected] if multi_label else expected)


def test_digest_depends_on_contents_and_labels_only(write_files):
    root = write_files(texts={"a": "x", "copy": "x", "b": "y"})

    def compute_digest(name, label):
        return LabelledImages([root / name], torch.tensor([label]), ["p", "q"]).compute_digest()

    assert compute_digest("a", 0) == compute_digest("copy", 0)
    assert len({compute_digest("a", 0), compute_digest("a", 1), compute_digest("b", 0)}) == 3


def test_duplicate_groups(write_files):
    prefix = "x" * 10_000
    contents = ["a", prefix + "a", "b", prefix + "b", "a", "aa", prefix + "b", ""]
    root = write_files(texts={str(index): text for index, text in enumerate(contents)})
    groups = find_duplicate_groups([str(root / str(index)) for index in range(len(contents))])
    assert groups.tolist() == [contents.index(text) for text in contents]


def test_split_samples_small_classes_and_keeps_singletons():
    targets = torch.cat([torch.arange(50).repeat(2), torch.arange(50, 60)])
    train_indices, val_indices = split(targets)
    assert sorted(train_indices + val_indices) == list(range(110))
    assert len(val_indices) == 20
    assert targets[train_indices].unique().tolist() == list(range(60))


@pytest.mark.parametrize("seed", range(10))
def test_split_keeps_identical_files_together(write_files, seed):
    rng = np.random.default_rng(seed)
    contents = rng.integers(25, size=40)
    root = write_files(texts={str(index): str(value) for index, value in enumerate(contents)})
    labels = torch.tensor(rng.random((40, 6)) < 0.3 if seed % 2 else rng.integers(6, size=40))
    images = LabelledImages([root / str(index) for index in range(40)], labels, list("abcdef"))
    train_indices, val_indices = split(images, 0.4, seed)
    assert sorted(train_indices + val_indices) == list(range(40))
    assert val_indices
    assert set(contents[train_indices]).isdisjoint(contents[val_indices])


@pytest.mark.parametrize("unique_tag_count", [200, 190, 100, 10])
def test_unique_tags_do_not_block_the_split(unique_tag_count):
    common = torch.eye(4)[torch.arange(200) % 4]
    labels = torch.cat([common, torch.eye(200)[:, :unique_tag_count]], 1)
    train_indices, val_indices = split(labels)
    assert 30 <= len(val_indices) <= 40
    assert common[val_indices].sum(0).min() >= 5
    if unique_tag_count == 10:
        assert labels[train_indices].sum(0).min() >= 1


def test_folds_are_stratified_and_keep_identical_files_together(write_files):
    root = write_files(texts={str(index): str(index // 2) for index in range(36)})
    labels = torch.arange(36) // 12
    images = LabelledImages([root / str(index) for index in range(36)], labels, list("abc"))
    folds = split_folds(images, 3)
    assert sorted(index for _, val_indices in folds for index in val_indices) == list(range(36))
    for train_indices, val_indices in folds:
        assert labels[val_indices].bincount().tolist() == [4, 4, 4]
        assert {i // 2 for i in train_indices} == set(range(18)) - {i // 2 for i in val_indices}
