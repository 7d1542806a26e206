"""Positive, negative and unknown labels, from files to `LabelledImages`."""

import argparse
import json

import pytest

from mlkernels.recipes import InputError, load_data
from mlkernels.recipes.data import add_data_arguments, open_data
from tests.recipes.samples import create_coco

IMAGES = ["0.png", "1.png"]


@pytest.fixture
def read_targets(write_files):
    def read(text, name="labels.csv", **options):
        path = write_files(*IMAGES, texts={name: text}) / name
        return load_data(path, hold_out=False, multi_label=True, **options).train.targets.tolist()

    return read


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        (["1,-1,-1", "-1,1,1"], {}, [[1, 0, 0], [0, 1, 1]]),
        (["1,-1,-1", "0,1,1"], {"unknown_labels": "-1"}, [[1, -1, -1], [0, 1, 1]]),
        (["1,,", "0,,1"], {"unknown_labels": ""}, [[1, -1, -1], [0, -1, 1]]),
        (["1,0,-1", "0,0,1"], {"unknown_labels": "0"}, [[1, -1, 0], [-1, -1, 1]]),
        (["yes,U,no", "?,no,yes"], {"unknown_labels": ["u", "?"]}, [[1, -1, 0], [-1, 0, 1]]),
        (
            ["1.0,,-1.0", "0.0,1.0,"],
            {"unknown_labels": "-1", "negative_labels": ""},
            [[1, 0, -1], [0, 1, 0]],
        ),
    ],
)
@pytest.mark.parametrize("delimiter", [",", ";"])
def test_values_of_binary_columns(read_targets, rows, options, expected, delimiter):
    text = f"image,a,b,c\n0.png,{rows[0]}\n1.png,{rows[1]}".replace(",", delimiter)
    assert read_targets(text, **options) == expected


@pytest.mark.parametrize(
    ("cell", "value"), [("", "''"), ("-1", "-1"), ("NA", "NA"), ("0.5", "0.5")]
)
def test_ambiguous_value_raises_with_both_options(read_targets, cell, value):
    message = f"line 3: column 'b' .*--unknown-label {value} .*--negative-label {value} "
    with pytest.raises(InputError, match=message):
        read_targets(f"image,a,b\n0.png,1,0\n1.png,0,{cell}", label_columns="a..b")


@pytest.mark.parametrize(
    "cells", [("[1, 0, 1]", "[0, 0, 1]"), ("[1. 0. 1.]", "[0. 0. 1.]"), ("1 0 1", "0 0 1")]
)
def test_multi_hot_vectors(read_targets, cells):
    text = f'image,labels\n0.png,"{cells[0]}"\n1.png,"{cells[1]}"'
    assert read_targets(text) == [[1, 0, 1], [0, 0, 1]]


def test_multi_hot_vectors_with_nulls(read_targets):
    text = '{"image": "0.png", "labels": [1, null, 0]}\n{"image": "1.png", "labels": [0, 1, 0]}'
    assert read_targets(text, "labels.jsonl", unknown_labels="") == [[1, -1, 0], [0, 1, 0]]


def test_unknown_cell_of_a_name_column_skips_its_image(read_targets, caplog):
    assert read_targets("image,tags\n0.png,?\n1.png,a", unknown_labels="?") == [[1]]
    assert "empty or unknown: 0.png" in caplog.text


def test_open_images(write_files, read_targets):
    text = "ImageID,Source,LabelName,Confidence\n0,human,/m/a,1\n0,human,/m/b,0\n1,machine,/m/b,0.8"
    assert read_targets(text) == [[1, 0], [-1, 1]]
    assert read_targets(text, negative_labels="") == [[1, 0], [0, 1]]
    root = write_files(texts={"oidv7-class-descriptions.csv": "/m/a,Zebra\n/m/b,Apple\n/m/c,Car"})
    data = load_data(root, hold_out=False)
    assert data.task.class_names == ["Apple", "Zebra"]
    assert "1 labels (25%) are unknown" in data.summarize()
    with pytest.raises(InputError, match=r"line 4: column 'Confidence' has 0\.2"):
        read_targets(text.replace("0.8", "0.2"))


def test_training_without_negative_labels_raises(write_files):
    text = "ImageID,LabelName,Confidence\n0,a,1\n1,b,1"
    with pytest.raises(InputError, match=r"only positive and unknown.*--negative-label ''"):
        load_data(write_files(*IMAGES, texts={"boxes.csv": text}))


def test_lvis(read_targets):
    document = create_coco([[1], [7]])
    for image, negatives in zip(document["images"], [[90], []], strict=True):
        image["coco_url"] = f"http://example.org/train2017/{image.pop('file_name')}"
        image["neg_category_ids"] = negatives
    text = json.dumps(document)
    assert read_targets(text, "lvis.json") == [[1, -1, 0], [-1, 1, -1]]
    assert read_targets(text, "lvis.json", negative_labels="") == [[1, 0, 0], [0, 1, 0]]


def test_column_that_one_split_lacks_is_unknown(write_files):
    texts = {"train.csv": "image,a,b\n0.png,1,1", "val.csv": "image,c,a\n1.png,1,0"}
    data = load_data(write_files(*IMAGES, texts=texts), hold_out=False)
    assert data.task.class_names == ["a", "b", "c"]
    assert (data.train.targets.tolist(), data.val.targets.tolist()) == ([[1, 1, -1]], [[0, -1, 1]])


def test_command_line_options(write_files):
    root = write_files(*IMAGES, texts={"labels.csv": "image,a,b\n0.png,1,-1\n1.png,0,"})
    parser = argparse.ArgumentParser()
    add_data_arguments(parser)
    arguments = parser.parse_args(["--unknown-label", "-1", "--unknown-label", ""])
    with open_data(root, arguments, hold_out=False) as data:
        assert data.train.targets.tolist() == [[1, -1], [0, -1]]
        assert len(data.val) == 0


@pytest.mark.parametrize(
    ("cell", "message"),
    [("[1, 0]", "vectors of length 3"), ("[0.5, 0, 1]", "has 0.5"), ("[]", "is empty")],
)
def test_malformed_vector_raises(read_targets, cell, message):
    with pytest.raises(InputError, match=message):
        read_targets(f'image,labels\n0.png,"[1, 0, 1]"\n0.png,"[1, 0, 0]"\n1.png,"{cell}"')
