"""The COCO reader, and the resolution of image names."""

import json

import pytest

from mlkernels.recipes import InputError, load_data
from tests.recipes.samples import create_coco, write_coco

LABELS = [[1, 7, 7], [], [90], [7], [1]]
TARGETS = [[1, 1, 0], [0, 0, 0], [0, 0, 1], [0, 1, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    ("file", "train_images", "val_images", "val_name"),
    [
        ("{}.json", "train", "val", "val"),
        ("{}.json", "images", "val_images", "val"),
        ("annotations/instances_{}2017.json", "train2017", "val2017", "val"),
        ("annotations/instances_{}2017.json", "images/train2017", "images/val2017", "val"),
        ("annotations/instances_{}.json", "images/train", "images/Test", "Test"),
        ("{}/_annotations.coco.json", "train", "valid", "valid"),
    ],
)
def test_layouts(tmp_path, file, train_images, val_images, val_name):
    # The validation file numbers its categories differently, and lacks one.
    val_document = create_coco([["5"], [0]], {5: "käfer", 0: "cat"})
    train_path = tmp_path / file.format("train")
    write_coco(train_path, create_coco(LABELS), tmp_path / train_images, "utf-8-sig")
    write_coco(tmp_path / file.format(val_name), val_document, tmp_path / val_images)
    data = load_data(tmp_path)
    assert data.task.class_names == ["cat", "dog", "käfer"]
    assert data.train.targets.tolist() == TARGETS
    assert data.val.targets.tolist() == [[0, 0, 1], [1, 0, 0]]
    assert data.train.paths[1] == tmp_path / train_images / "1.png"
    assert data.val.paths[1] == tmp_path / val_images / "1.png"


def test_validation_labels_on_training_files_raise(tmp_path):
    write_coco(tmp_path / "train.json", create_coco(LABELS), tmp_path / "images")
    write_coco(tmp_path / "val.json", create_coco([[90], [1]]), tmp_path / "holdout")
    with pytest.raises(InputError, match="--val-images"):
        load_data(tmp_path)
    data = load_data(tmp_path, val_images=tmp_path / "holdout")
    assert data.val.paths[0] == tmp_path / "holdout" / "0.png"


def test_images_in_another_directory(tmp_path):
    path = write_coco(tmp_path / "a/labels.json", create_coco(LABELS * 4), tmp_path / "b/c/d")
    with pytest.raises(InputError, match=r"20 of the 20 images .*: 0\.png.*--images"):
        load_data(path)
    for directory in ("b/c/d", "b"):
        data = load_data(path, images=tmp_path / directory)
        assert (len(data.train), len(data.val)) == (16, 4)


def test_equally_likely_image_directories_raise(tmp_path):
    for directory in ("day", "night"):
        path = write_coco(tmp_path / "labels.json", create_coco(LABELS), tmp_path / directory)
    with pytest.raises(InputError, match=r"matches both .*day.* and .*night"):
        load_data(path)


@pytest.mark.parametrize(
    "template",
    ["/data/upload/1/{}.png", "../../media/{}.png", "C:\\export\\{}.png", "{}", "{}.PNG"],
)
def test_exporter_paths(tmp_path, template):
    document = create_coco(LABELS)
    path = write_coco(tmp_path / "result.json", document, tmp_path / "images")
    for index, image in enumerate(document["images"]):
        image["file_name"] = template.format(index)
    path.write_text(json.dumps(document))
    assert list(load_data(path, path).train.paths) == sorted((tmp_path / "images").iterdir())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/0.png", "b/0.png"], "both resolve to"),
        (["0.png", "9.png"], "1 of the 2 images .*: 9.png"),
        (["0", "1"], "'1' in .* matches both"),
    ],
)
def test_unresolvable_names_raise(write_files, names, message):
    document = create_coco([[1], [7]])
    for image, name in zip(document["images"], names, strict=True):
        image["file_name"] = name
    root = write_files("0.png", "1.png", "1.jpg", texts={"labels.json": json.dumps(document)})
    with pytest.raises(InputError, match=message):
        load_data(root)


def test_missing_image_is_not_taken_from_another_data_set(tmp_path):
    for name in ("train_a", "train_b"):
        write_coco(tmp_path / name / "labels.json", create_coco(LABELS * 4), tmp_path / name)
    (tmp_path / "train_a/0.png").unlink()
    with pytest.raises(InputError, match=r"1 of the \d+ images .*: 0.png"):
        load_data(tmp_path / "train_a/labels.json")


def test_cvat_export(tmp_path):
    path = tmp_path / "export/annotations/instances_default.json"
    write_coco(path, create_coco(LABELS * 4), tmp_path / "export/images/default")
    assert load_data(tmp_path).task.class_names == ["cat", "dog", "käfer"]


def test_categories_with_one_name_stay_separate(tmp_path):
    document = create_coco([[1], [2]], {1: "crane", 2: "crane"})
    path = write_coco(tmp_path / "a.json", document, tmp_path)
    assert load_data(path, path).task.class_names == ["crane (1)", "crane (2)"]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda d: json.dumps(d)[:-9], "labels.json is not valid JSON: .* line 1"),
        (lambda d: "[]", 'no "images"'),
        (lambda d: json.dumps(d | {"annotations": []}), 'no "annotations"'),
        (lambda d: json.dumps(d | {"categories": [{"id": 1}]}), r'categories\[0\] has no "name"'),
        (lambda d: json.dumps(d | {"annotations": [{"image_id": 1}]}), 'no "category_id"'),
        (lambda d: json.dumps(d | {"images": d["images"][1:]}), "refers to image 10"),
        (lambda d: json.dumps(d | {"categories": d["categories"][:1]}), "refers to category 7"),
        (lambda d: json.dumps(d | {"images": d["images"] * 2}), "more than once"),
    ],
)
def test_malformed_file_raises(tmp_path, corrupt, message):
    (tmp_path / "labels.json").write_text(corrupt(create_coco(LABELS)))
    with pytest.raises(InputError, match=message):
        load_data(tmp_path)
