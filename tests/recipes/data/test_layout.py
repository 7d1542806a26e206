"""Detection of formats and splits, and the class-directory reader."""

import argparse
import json
import logging
import os
import shutil
import unicodedata

import pytest

from mlkernels.recipes import InputError, check_images, load_data
from mlkernels.recipes.data import (
    add_data_arguments,
    get_given_data_options,
    iter_image_files,
    mark_output_directory,
    open_data,
)
from tests.recipes.samples import create_coco


def list_images(*directories, count=3):
    return [f"{directory}/{index}.png" for directory in directories for index in range(count)]


def test_class_directories_get_a_seeded_split(write_files, get_labels):
    root = write_files(*list_images("b", "a", count=10))
    data = load_data(root)
    assert (data.task.class_names, data.task.multi_label) == (["a", "b"], False)
    assert (data.task.class_counts, data.val.class_counts()) == ([8, 8], [2, 2])
    assert data.val_is_held_out
    labels = get_labels(data.train, data.val)
    assert labels == {path: [path[0]] for path in list_images("a", "b", count=10)}
    assert load_data(root).val.paths == data.val.paths != load_data(root, seed=1).val.paths


def test_unrelated_files_are_skipped_with_a_warning(write_files, get_labels, caplog):
    images = ["train/a/0.png", "train/a/nested/фото.JPG", "train/b/0.png", "Valid/b/0.png"]
    unrelated_files = [
        "a/Thumbs.db",
        "a/._0.png",
        "labels.json",
        ".DS_Store",
        "empty/.keep",
        "../README.md",
    ]
    root = write_files(
        *(f"wrapper/{path}" for path in [*images, "train/unsorted.png"]),
        "cover.png",
        texts={f"wrapper/train/{path}": "unrelated" for path in unrelated_files},
    )
    data = load_data(root)
    assert list(get_labels(data.train).values()) == [["a"], ["a"], ["b"]]
    assert get_labels(data.val) == {"wrapper/Valid/b/0.png": ["b"]}
    for text in ["cover.png and 1 more .png files", "README.md", "a/Thumbs.db", "labels.json"]:
        assert text in caplog.text
        assert text in data.summarize()
    assert "no validation image: a" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        ["bus", "train"],
        ["bullet_train", "cat", "test_tube"],
        [".22 caliber", "9 mm"],
        ["images", "labels", "text"],
    ],
)
def test_unusual_class_names(write_files, names):
    root = write_files(*list_images(*names, ".ipynb_checkpoints", "__MACOSX/bus"))
    assert load_data(root).task.class_names == names


@pytest.mark.parametrize(
    ("train", "val", "other"),
    [
        ("training_set", "test_set", "single_prediction"),
        ("train_images", "val_images", "test_images"),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred"),
        ("TrainSet", "dev", "extra"),
        ("images/train2017", "images/val2017", "images/unlabeled2017"),
    ],
)
def test_split_directories(write_files, train, val, other):
    root = write_files(*list_images(f"{train}/a", f"{train}/b", f"{val}/b", other))
    data = load_data(root)
    assert (data.task.class_names, data.val_is_held_out) == (["a", "b"], False)
    assert (data.train.class_counts(), data.val.class_counts()) == ([3, 3], [0, 3])


@pytest.mark.parametrize("directory", ["test", "test/test", "test/unknown", "unlabelled"])
def test_unlabeled_directory_is_not_used(write_files, caplog, directory):
    data = load_data(write_files(*list_images("train/a", "train/b", directory, count=5)))
    assert (data.task.class_names, len(data.train), len(data.val)) == (["a", "b"], 8, 2)
    assert f"Not read: {directory.split('/')[0]}/ (5 files)" in caplog.text


@pytest.mark.parametrize(
    ("directories", "class_names"),
    [
        (["bus", "car", "train/2023", "train/2024"], ["bus", "car", "train"]),
        (["train", "test"], ["test", "train"]),
        (["images", "masks"], ["images", "masks"]),
    ],
)
def test_ambiguous_directories_need_data_format(write_files, directories, class_names):
    root = write_files(*list_images(*directories))
    with pytest.raises(InputError, match="--data-format class-directories"):
        load_data(root)
    assert load_data(root, data_format="class-directories").task.class_names == class_names


@pytest.mark.parametrize("data_format", ["sidecars", "table"])
def test_class_directories_with_other_labels_need_data_format(write_files, data_format):
    images = list_images("a", "b")
    texts = {
        "sidecars": {path.replace(".png", ".txt"): "x, y" for path in images},
        "table": {"list.csv": "path,tags\n" + "".join(f'{path},"x, y"\n' for path in images)},
    }
    root = write_files(*images, texts=texts[data_format])
    with pytest.raises(InputError, match="--data-format"):
        load_data(root)
    assert load_data(root, data_format=data_format).task.class_names == ["x", "y"]
    assert load_data(root, data_format="class-directories").task.class_names == ["a", "b"]


def test_two_annotation_formats_need_data_format(write_files):
    texts = {"a.json": json.dumps(create_coco([[1]] * 3)), "a.csv": "image,tags\n0.png,x"}
    with pytest.raises(InputError, match=r"as coco .* and as table .*--data-format"):
        load_data(write_files(*list_images("images"), texts=texts))


@pytest.mark.parametrize("prefix", ["", "train/"])
@pytest.mark.parametrize(
    "text", ["class,count\na,3", "id,name\n0,a", "a\nb", "path,labels,a,b\na/0.png,b,0.1,0.9"]
)
def test_unrelated_table_is_ignored(write_files, prefix, text):
    root = write_files(*list_images(f"{prefix}a", f"{prefix}b"), texts={"other.csv": text})
    assert load_data(root).data_format == "class-directories"


def test_output_directories_are_not_classes(write_files):
    outputs = ["runs/compare/results.png", "attention/0.png"]
    root = write_files(*list_images("a", "b"), *outputs, texts={"runs/compare/results.json": "{}"})
    mark_output_directory(root / "attention")
    assert load_data(root).task.class_names == ["a", "b"]
    assert list(iter_image_files(root)) == [root / path for path in list_images("a", "b")]


def test_symbolic_link_cycle_is_followed_once(write_files):
    root = write_files(*list_images("a", "b"))
    (root / "a" / "loop").symlink_to(root / "a")
    assert len(list(iter_image_files(root))) == 6


def test_class_names_match_across_unicode_normalization(write_files):
    decomposed = unicodedata.normalize("NFD", "grün")
    data = load_data(write_files(*list_images("train/grün", "train/red", f"val/{decomposed}")))
    assert (data.task.class_names, data.val.class_counts()) == (["grün", "red"], [3, 0])


def test_class_name_that_is_not_utf8_raises(write_files):
    root = write_files(*list_images("a", os.fsdecode(b"gr\xfcn")))
    with pytest.raises(InputError, match="not valid UTF-8"):
        load_data(root)


@pytest.mark.parametrize(
    ("directories", "options", "message"),
    [
        ([], {}, "contains no labels"),
        (["a"], {}, r"at least 2 classes; .* contains \['a'\]"),
        (["a", "b"], {}, "too few distinct labeled images"),
        (["train/a", "train/b", "val/c"], {}, "the training set lacks: c"),
        (["train/a", "train/b", "val/a", "valid/a"], {}, "Cannot choose among"),
        (["a", "b"], {"label_columns": "x"}, "--label-column applies to the formats table"),
        (["a", "b"], {"data_format": "csv"}, "data_format must be one of"),
        (["a", "b"], {"data_format": "coco"}, "contains no coco annotation file"),
    ],
)
def test_unusable_directories_raise(write_files, directories, options, message):
    with pytest.raises(InputError, match=message):
        load_data(write_files(*list_images(*directories, count=1)), **options)


@pytest.mark.parametrize("directory", [".", "images"])
@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels.jsonl", "", "labels.jsonl has no rows"),
        ("Annotations/0.xml", "<a/>", "0.xml is not a directory of Pascal VOC"),
        ("train.json", '{"0.png": ["cat"]}', "train.json is not COCO JSON"),
        ("data.yaml", "names: [a]".encode("utf-16"), "data.yaml is not UTF-8"),
        ("labels.xlsx", "PK", "labels.xlsx is a spreadsheet"),
    ],
)
def test_unrecognized_annotation_file_error_message(write_files, directory, name, text, message):
    with pytest.raises(InputError, match=message):
        load_data(write_files(f"{directory}/0.png", texts={name: text}))


@pytest.mark.parametrize("corrupt_name", ["train.json", "val.json"])
def test_corrupt_coco_split_is_not_skipped(write_files, corrupt_name):
    texts = dict.fromkeys(["train.json", "val.json"], json.dumps(create_coco([[1]] * 6)))
    root = write_files(*list_images("images", count=6), texts=texts | {corrupt_name: "{"})
    with pytest.raises(InputError, match=f"{corrupt_name} is not valid JSON"):
        load_data(root)


def test_duplicate_images_in_two_classes(write_files, get_labels, caplog):
    root = write_files(*list_images("cat", count=10))
    shutil.copytree(root / "cat", root / "outdoor")
    data = load_data(root)
    assert not {path.name for path in data.train.paths} & {path.name for path in data.val.paths}
    assert "Identical images with different labels" in caplog.text
    data = load_data(root, multi_label=True)
    assert list(get_labels(data.train, data.val).values()) == [["cat", "outdoor"]] * 10


def test_overlap_between_given_splits_is_reported(write_files, caplog):
    root = write_files(*list_images("train/a", "train/b", "val/a"))
    shutil.copy(root / "train/a/0.png", root / "val/a/copy.png")
    assert len(load_data(root).val) == 4
    assert "1 of 4 validation images are also training images" in caplog.text


def test_check_images_lists_every_unreadable_image(write_files):
    root = write_files(*list_images("a", "b"), texts={"a/empty.jpg": ""})
    (root / "b/1.png").write_bytes((root / "b/1.png").read_bytes()[:200])
    with pytest.raises(InputError) as error:
        check_images(load_data(root))
    assert "empty.jpg" in str(error.value)
    assert "1.png" in str(error.value)


def test_open_data_logs_a_summary_and_removes_the_extracted_files(write_files, caplog):
    root = write_files(*list_images("data/a", "data/b", count=5))
    archive = shutil.make_archive(root / "photos", "zip", root / "data")
    parser = argparse.ArgumentParser()
    add_data_arguments(parser)
    arguments = parser.parse_args(["--multi-label"])
    assert get_given_data_options(arguments) == ["--multi-label"]
    with caplog.at_level(logging.INFO), open_data(archive, arguments) as data:
        assert data.train.paths[0].is_file()
    assert not data.train.paths[0].exists()
    for text in ["class-directories, multi-label", "2 ('a', 'b')", "8 images", "2 images"]:
        assert text in caplog.text


def test_malformed_table_beside_class_directories_raises(write_files):
    root = write_files(*list_images("a", "b"))
    (root / "labels.csv").write_text("image,label\na/0.png,cat\na/1.png,cat,dog\nb/0.png,dog\n")
    with pytest.raises(InputError, match=r"labels\.csv.*--data-format"):
        load_data(root)
    assert load_data(root, data_format="class-directories").task.class_names == ["a", "b"]


def test_only_class_of_a_split_is_not_a_wrapper(write_files):
    root = write_files(*list_images("train/a", "train/b", "val/b/2020"))
    assert load_data(root).val.class_counts() == [0, 3]


def test_single_class_beside_an_unrelated_file(write_files):
    root = write_files(*list_images("zebra"), texts={"info.json": "{}"})
    assert load_data(root, min_class_count=1).task.class_names == ["zebra"]


def test_table_of_ids_takes_precedence_over_numbered_directories(write_files):
    images = ["images/part_1/0.png", "images/part_2/1.png"]
    root = write_files(*images, texts={"labels.csv": "id,label\n0,a\n1,b"})
    assert load_data(root, hold_out=False).task.class_names == ["a", "b"]
