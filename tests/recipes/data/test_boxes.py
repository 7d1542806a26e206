"""The Pascal VOC and YOLO readers, and bounding boxes in every format."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from mlkernels.recipes import InputError, load_data, read_image
from mlkernels.recipes.data import load_boxes

# In a 16 x 12 image, each of these is the box (4, 3, 12, 6).
BOX = torch.tensor([[4.0, 3, 12, 6]])
YOLO_BOX = "0.5 0.375 0.5 0.25"
VOC_BOX = "<bndbox><xmin>5</xmin><ymin>4</ymin><xmax>12</xmax><ymax>6</ymax></bndbox>"


def format_voc(*names, file_name="renamed.png"):
    objects = "".join(
        f"<object><name>{name}</name><part><name>hand</name></part>{VOC_BOX}</object>"
        for name in names
    )
    return f"<annotation><filename>{file_name}</filename>{objects}</annotation>"


def format_coco(bbox, names=("cat", "dog"), file_name="0.png", **size):
    document = {
        "images": [{"id": 0, "file_name": file_name, **size}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": names.index("dog"), "bbox": bbox}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
    }
    return json.dumps(document)


def test_voc_devkit(write_files, get_labels):
    texts = {
        "Annotations/0.xml": format_voc("dog", "cat", "dog"),
        "Annotations/1.xml": format_voc(),
        "Annotations/2.xml": format_voc("dog"),
        "ImageSets/Main/train.txt": "0\r\n1\r\n",
        "ImageSets/Main/val.txt": "2\n",
    }
    images = [f"{name}/{i}.png" for name in ("JPEGImages", "SegmentationClass") for i in range(3)]
    root = write_files(
        *(f"VOC2007/{path}" for path in images),
        texts={f"VOC2007/{path}": text for path, text in texts.items()},
    )
    data = load_data(root)
    assert list(get_labels(data.train).values()) == [["cat", "dog"], []]
    assert get_labels(data.val) == {"VOC2007/JPEGImages/2.png": ["dog"]}
    train, val = load_boxes(root)
    assert [target["labels"].tolist() for target in train.targets] == [[1, 0, 1], []]
    assert train.targets[1]["boxes"].shape == (0, 4)
    assert_close(val.targets[0]["boxes"], BOX)


def test_voc_files_beside_images(write_files, get_labels):
    texts = {"train/0.xml": format_voc("a", "b"), "valid/x.xml": format_voc("b", file_name="0.png")}
    data = load_data(write_files("train/0.png", "valid/0.png", texts=texts))
    assert get_labels(data.train, data.val) == {"train/0.png": ["a", "b"], "valid/0.png": ["b"]}


@pytest.mark.parametrize(
    ("config", "images", "labels"),
    [
        ("path: /old/set\ntrain: images/train\nval: images/val", "images/{}", "labels/{}"),
        ("train: ../train/images\nval: ../val/images\ntest:", "{}/images", "{}/labels"),
        ("train: [train.txt]\nval: val.txt", "images/{}", "labels/{}"),
        (None, "images/{}", "labels/{}"),
        (None, "{}", "{}"),
    ],
)
def test_yolo_layouts(write_files, get_labels, config, images, labels):
    paths = [f"{images.format(split)}/{i}.png" for split in ("train", "val") for i in range(2)]
    texts = {
        f"{labels.format('train')}/0.txt": f"1 {YOLO_BOX}\r\n\r\n",
        f"{labels.format('val')}/1.txt": "0 0.25 0.25 0.75 0.25 0.5 0.5",
        "train.txt": "\n".join(paths[:2]),
        "val.txt": "\n".join(paths[2:]),
    }
    if config:
        texts["data.yaml"] = config + "\nnames: {0: no, 1: traffic light}"
    else:
        texts["classes.txt"] = "no\ntraffic light\n"
    root = write_files(*paths, texts=texts)
    data = load_data(root)
    assert get_labels(data.train) == {paths[0]: ["traffic light"], paths[1]: []}
    assert get_labels(data.val) == {paths[2]: [], paths[3]: ["no"]}
    train, val = load_boxes(root)
    assert_close(train.targets[0]["boxes"], BOX)
    assert_close(val.targets[1]["boxes"], BOX)
    assert val.targets[1]["area"].tolist() == [24]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"labels/0.txt": f"0 {YOLO_BOX}"}, "YOLO label files but no class names"),
        ({"images/0.txt": f"0 {YOLO_BOX}"}, "YOLO label files but no class names"),
        ({"labels/0.txt": f"2 {YOLO_BOX}", "a.yaml": "names: [a]"}, "line 1: class id 2"),
        ({"labels/0.txt": "0 8 4 8 3", "a.yaml": "names: [a]"}, "fractions of the image size"),
        ({"a.yaml": "names: [a]\ntrain: train/images"}, "train/images, which does not exist"),
        ({"labels/0.txt": f"2 {YOLO_BOX}", "a.yaml": "nc: 1\rnames: [a]\r"}, "class id 2"),
        ({"labels/0.txt": f"0 {YOLO_BOX}", "classes.txt": ""}, "lists no class names"),
        ({"a.yaml": "names: [a"}, "not valid YAML"),
        # Which of the two errors it gets depends on the process's recursion limit.
        ({"a.yaml": "names: " + "[" * 600 + "]" * 600}, "not valid YAML|a list of strings"),
        ({"a.yaml": "nc: 99999999999"}, "exceeds the maximum"),
        ({"a.json": format_coco(None)}, 'must have a "bbox"'),
        ({"Annotations/0.xml": "<annotation><object>"}, "not valid XML"),
        ({"Annotations/0.xml": format_voc("")}, "without a <name>"),
        ({"a.json": format_coco([1, 2])}, 'must have a "bbox"'),
        ({"a.json": format_coco([1, 2, -3, 4])}, "negative or non-finite size"),
        ({"a.json": format_coco([1, 2, 3, 4], width=12, height=16)}, "rotated after annotation"),
        ({"a.csv": "id,label\n0,a"}, "has no boxes"),
    ],
)
def test_malformed_annotations_raise(write_files, texts, message):
    with pytest.raises(InputError, match=message):
        load_boxes(write_files("images/0.png", texts=texts))


def test_coco_boxes_are_renumbered_and_rescaled(write_files):
    texts = {
        "train.json": format_coco([4, 3, 8, 3], file_name="train\\0.png"),
        "val.json": format_coco([8, 6, 16, 6], ("dog", "cat"), width=32, height=24),
    }
    train, val = load_boxes(write_files("train/0.png", "val/0.png", texts=texts))
    assert_close(val.targets, train.targets)
    assert val.image_sizes == [(12, 16)]
    assert val.to_coco()["annotations"] == [
        {"id": 1, "image_id": 0, "category_id": 1, "bbox": [4, 3, 8, 3], "iscrowd": 0, "area": 24}
    ]


@pytest.mark.parametrize("frame", ["stored", "upright"])
@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_follow_the_exif_orientation(tmp_path, orientation, suffix, frame):
    pixels = np.zeros((12, 16), np.uint8)
    pixels[1:4, 2:7] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(tmp_path / f"0.{suffix}", exif=exif)
    upright = read_image(tmp_path / f"0.{suffix}")
    annotated = upright if frame == "upright" else Image.fromarray(pixels)
    left, top, right, bottom = annotated.getbbox()
    size = {"width": annotated.width, "height": annotated.height}
    text = format_coco([left, top, right - left, bottom - top], file_name=f"0.{suffix}", **size)
    (tmp_path / "a.json").write_text(text)
    # Orientations up to 4 keep the size, so the file cannot show which frame it uses.
    train, _ = load_boxes(tmp_path, box_frame=frame if orientation <= 4 else None)
    assert_close(train.targets[0]["boxes"], torch.tensor([upright.getbbox()]).float())
    assert train.image_sizes == [(upright.height, upright.width)]


def test_yolo_class_count_without_names(write_files):
    texts = {"labels/0.txt": f"1 {YOLO_BOX}", "data.yaml": "nc: 2"}
    assert load_boxes(write_files("images/0.png", texts=texts))[0].class_names == ["0", "1"]


@pytest.mark.parametrize("keypoints", ["0.1 0.1 2", "0.1 0.1 2 0 0 0"])
def test_yolo_keypoints_are_not_a_polygon(write_files, keypoints):
    texts = {"labels/0.txt": f"0 {YOLO_BOX} {keypoints}", "classes.txt": "a"}
    train, _ = load_boxes(write_files("images/0.png", texts=texts))
    assert_close(train.targets[0]["boxes"], BOX)


@pytest.mark.parametrize("key", ["names", "train", "path"])
def test_yaml_aliases_are_not_expanded(write_files, key):
    lines = ["a0: &a0 [x]", *(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 10}]" for i in range(5))]
    lines += [f"{k}: {'*a5' if k == key else '[.]'}" for k in ("names", "train", "path")]
    with pytest.raises(InputError, match=f"{key} must be [a-z ,]+$"):
        load_data(write_files(texts={"data.yaml": "\n".join(lines)}))


def test_camera_trap_background_image_has_no_boxes(write_files):
    document = json.loads(format_coco(None, names=("dog",)).replace("dog", "empty"))
    train, _ = load_boxes(write_files("0.png", texts={"a.json": json.dumps(document)}))
    assert train.targets[0]["boxes"].shape == (0, 4)
