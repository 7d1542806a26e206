"""Every file, column and shard is read or listed, and every image name finds its own file."""

import json
import shutil

import pytest

from mlkernels.recipes import InputError, load_data

IMAGES = ["0.png", "1.png", "2.png"]


def read_all(path, **options):
    return load_data(path, hold_out=False, **options)


def test_unread_files_columns_and_rows_are_listed(write_files):
    text = "image,label,source,split\n0.png,a,web,train\n1.png,b,web,val\n2.png,b,web,test"
    images = [f"images/{name}" for name in [*IMAGES, "extra.png"]]
    root = write_files(*images, "masks/0.png", "masks/1.png", texts={"a.csv": text, "b.cr2": ""})
    assert read_all(root).unread == [
        "columns 'source' of a.csv",
        "the test rows of a.csv",
        "images/2.png and 1 more .png files",
        "masks/ (2 files)",
        "b.cr2",
    ]
    assert read_all(root / "a.csv").unread[2:] == [f"{root}/images/2.png and 1 more .png files"]


@pytest.mark.parametrize("suffix", [".txt", ".caption", ".png.txt"])
def test_unread_sidecar_of_an_image_in_use_raises(write_files, suffix):
    texts = {"a.csv": "image,label\n0.png,a\n1.png,b\n2.png,b", f"1{suffix}": "c"}
    root = write_files(*IMAGES, texts=texts)
    with pytest.raises(InputError, match=f"1{suffix}.*--data-format"):
        read_all(root)
    assert read_all(root, data_format="table").unread == [f"1{suffix}"]
    assert read_all(root, data_format="sidecars").task.class_names == ["c"]


def test_two_sidecars_of_one_image_need_a_suffix(write_files):
    root = write_files("0.png", texts={"0.txt": "a", "0.caption": "b"})
    with pytest.raises(InputError, match="--sidecar-suffix"):
        read_all(root)
    assert read_all(root, sidecar_suffix=".caption").task.class_names == ["b"]


def test_second_table_of_training_labels_raises(write_files):
    texts = dict.fromkeys(["train.csv", "more_labels.csv"], "image,label\n0.png,a")
    with pytest.raises(InputError, match="Cannot choose among"):
        read_all(write_files("0.png", texts=texts))


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("image,Tag,Tag 2\n0.png,a,b\n1.png,c,", "Tag..Tag 2", [["a", "b"], ["c"]]),
        ("image,category,a,b\n0.png,c,1,1\n1.png,d,0,0", "a..b", [["a", "b"], []]),
    ],
)
def test_other_label_columns_need_an_option(write_files, get_labels, text, columns, expected):
    root = write_files(*IMAGES[:2], texts={"a.csv": text})
    with pytest.raises(InputError, match="--label-column"):
        read_all(root)
    assert list(get_labels(read_all(root, label_columns=columns).train).values()) == expected


def test_predictions_for_the_test_split_are_not_its_labels(write_files):
    texts = {
        "train/labels.csv": "image,label\n0.png,a\n1.png,b",
        "test/predictions.csv": "path,labels,a,b\n0.png,a,0.9,0.1\n1.png,b,0.1,0.9",
    }
    images = [f"{split}/{name}" for split in ("train", "test") for name in IMAGES[:2]]
    data = read_all(write_files(*images, texts=texts))
    assert (len(data.val), data.unread) == (0, ["test/ (3 files)"])


@pytest.mark.parametrize(
    "template", ["data/{}-{:05}-of-00003-1a2b", "default/{}/{:04}", "default/partial-{}/{:04}"]
)
def test_parquet_shards_are_all_read_or_reported(write_files, template):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    root = write_files(*IMAGES)
    for index, name in enumerate(IMAGES):
        table = pyarrow.table({"image": [{"bytes": (root / name).read_bytes()}], "label": [index]})
        for split in ("train", "validation"):
            path = root / "hub" / f"{template.format(split, index)}.parquet"
            path.parent.mkdir(parents=True, exist_ok=True)
            parquet.write_table(table, path)
    archive = shutil.make_archive(root / "hub", "zip", root / "hub")
    data = read_all(archive)
    assert data.train.targets.tolist() == data.val.targets.tolist() == [0, 1, 2]
    assert data.unread == []
    expected = f"{archive}/{template.format('train', 0)}.parquet/row-3"
    assert data.get_display_path(data.train.paths[2]) == expected
    (root / "hub" / f"{template.format('train', 1)}.parquet").unlink()
    with pytest.raises(InputError, match="lacks the shards 00001"):
        read_all(root / "hub")


@pytest.mark.parametrize(
    ("names", "paths"),
    [
        (["0", "1", "2"], ["part_1/0.png", "part_1/1.png", "part_2/images/2.png"]),
        (["7", "12.0"], ["images/007.png", "images/012.png"]),
        (["a/0.png", "b/0.png"], ["images/a/0.png", "images/b/0.png"]),
        (["/data/upload/1/0a1b2c3d-my%20cat.png"], ["my cat.png"]),
    ],
)
def test_images_are_found(write_files, get_labels, names, paths):
    text = "image_id,label\n" + "".join(f"{name},c{i}\n" for i, name in enumerate(names))
    data = read_all(write_files(*paths, texts={"labels.csv": text}))
    assert get_labels(data.train) == {path: [f"c{index}"] for index, path in enumerate(paths)}


@pytest.mark.parametrize(
    ("names", "paths"),
    [
        (["0.png", "1.png"], ["train/0.png", "test/0.png", "test/1.png"]),
        (["0", "1"], ["images/0.png", "masks/0.png", "masks/1.png"]),
        (["cat/0.png", "cat/1.png"], ["cat/0.png", "dog/1.png"]),
    ],
)
def test_other_file_with_the_name_of_a_missing_image_is_not_used(write_files, names, paths):
    root = write_files(*paths, texts={"train.csv": f"image,label\n{names[0]},a\n{names[1]},b"})
    with pytest.raises(InputError, match=f"1 of the 2 images .*: {names[1]}"):
        read_all(root / "train.csv")


@pytest.mark.parametrize("is_minimal", [False, True])
def test_label_studio_json(write_files, get_labels, is_minimal):
    expected = {"0.png": ["a", "b"], "1.png": ["b"]}
    tasks = []
    for name, choices in expected.items():
        result = {"from_name": "choice", "value": {"choices": choices}}
        task = {"id": 1, "data": {"image": name}, "annotations": [{"result": [result]}]}
        choice = choices[0] if len(choices) == 1 else {"choices": choices}
        tasks.append(
            {"id": 1, "image": name, "annotator": 1, "choice": choice} if is_minimal else task
        )
    root = write_files(*expected, texts={"project-1.json": json.dumps(tasks)})
    for path in (root, root / "project-1.json"):
        assert get_labels(read_all(path).train) == expected
