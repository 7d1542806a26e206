import shutil

import pytest

from mlkernels.recipes import InputError, load_data
from tests.recipes.samples import create_coco, write_class_directories, write_coco


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_corrected(tmp_path, source, *rows):
    (tmp_path / "edits.csv").write_text("\n".join(["path,class,label", *rows]), "utf-8")
    return load_data(source, corrections="edits.csv", hold_out=False).train


def test_multi_label_rows_override_labels_in_a_zip(tmp_path):
    write_coco(tmp_path / "d/labels.json", create_coco([[1], [1, 7], []]), tmp_path / "d")
    shutil.make_archive("d", "zip", "d")
    rows = "d.zip/0.png,cat,0", "d.zip/0.png,käfer,1", "d.zip/1.png,dog,-1", "other.png,cat,1"
    expected = [[0, 0, 1], [1, -1, 0], [0, 0, 0]]
    assert load_corrected(tmp_path, "d.zip", *rows).targets.tolist() == expected


def test_single_label_rows_move_or_drop_images(tmp_path):
    write_class_directories(tmp_path / "d", 2, ["red", "grün"])
    rows = "d/red/0.png,grün,1", "d/red/1.png,grün,0", "d/grün/0.png,grün,0"
    images = load_corrected(tmp_path, "d", *rows)
    actual = {
        f"{path.parent.name}/{path.stem}": images.class_names[label]
        for path, label in zip(images.paths, images.targets, strict=True)
    }
    assert actual == {"red/0": "grün", "red/1": "red", "grün/1": "grün"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["d/red/0.png,Red,1"], "class 'Red'"),
        (["d/red/0.png,red,"], "line 2: label must be"),
        (["d/red/0.png,red,1", "d/red/0.png,red,0"], "line 3: an earlier row"),
        (["d/red/0.png,red,1", "d/red/0.png,grün,1"], "several classes"),
        (["red/0.png,red,1"], "not in the data"),
    ],
)
def test_invalid_row_raises(tmp_path, rows, message):
    write_class_directories(tmp_path / "d", 1, ["red", "grün"])
    with pytest.raises(InputError, match=message):
        load_corrected(tmp_path, "d", *rows)
