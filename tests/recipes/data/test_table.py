"""The table and sidecar readers."""

import io
import json
from pathlib import Path

import numpy as np
import pytest

from mlkernels.recipes import InputError, check_images, load_data
from mlkernels.recipes.inference.writers import STREAM_WRITERS, Prediction

IMAGES = [f"images/{index}.png" for index in range(3)]
EXPECTED = dict(zip(IMAGES, [["car", "traffic light"], [], ["car"]], strict=True))


@pytest.fixture
def read_table(write_files, get_labels):
    """Load one table as both splits, and return its labels and whether they are multi-label."""

    def read(text, name="table.csv", **options):
        path = write_files(*IMAGES, texts={name: text}) / name
        data = load_data(path, path, **options)
        return get_labels(data.train), data.task.multi_label

    return read


@pytest.mark.parametrize(
    "text",
    [
        'image,labels\n0.png,"car, traffic light"\n1.png,\n2.png,car\n',
        'image_name,tags\n0,"car,traffic light"\n1,N/A\n2,car',
        "\ufeffLabels, 2024\r\n\r\nFile Name;Tags;\r\n"
        "0.png;car,traffic light;\r\n;;\r\n1.png\r\n2.png;car",
        "sep=;\npath\tlabels\nimages\\0.png\tcar|traffic light\n./images/1.png\t\n2.png\tcar",
        ",id,labels\n0,0,\"['car', 'traffic light']\"\n1,1,[]\n2,2,['car']",
        "id,labels\n0,['car' 'traffic light']\n1,[]\n2,['car']",
        "filename,width,class,xmin\n"
        "0.png,9,car,3\n1.png,9,,\n0.png,9,traffic light,4\n2.png,9,car,5",
        "ImageID,LabelName,Confidence\n0,car,1\n0,traffic light,1\n1,car,0\n2,car,1",
        "filename, car, traffic light\n0.png, 1, 1\n1.png, 0, 0\n2.png, 1, 0",
        "id,file,car,traffic light\n7,0.png,TRUE,1.0\n8,1.png,False,0.0\n9,2.png,yes,no",
        "id,car,traffic\xa0light,notes\n0,1.0E+00,1,blurry\n1,0,0,\n2,1,0,",
        "image,car,traffic light\n0.png,x,x\n1.png,,\n2.png,x,",
    ],
)
def test_delimited_layouts(read_table, text):
    assert read_table(text) == (EXPECTED, True)


def test_json_lines(write_files, get_labels):
    records = [{"file_name": path[7:], "labels": labels} for path, labels in EXPECTED.items()]
    text = "\n\n".join(map(json.dumps, records))
    root = write_files(*IMAGES, texts={"images/metadata.jsonl": text})
    assert get_labels(load_data(root, root).train) == EXPECTED


def test_parquet(write_files, get_labels):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    root = write_files(*IMAGES)
    table = pyarrow.table({"path": IMAGES, "labels": list(EXPECTED.values())})
    parquet.write_table(table, root / "table.parquet")
    assert get_labels(load_data(root, root).train) == EXPECTED


def test_hugging_face_parquet_shards_with_embedded_images(write_files):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    root = write_files(*IMAGES, texts={"hub/data/.keep": ""})
    features = {"label": {"_type": "ClassLabel", "names": ["dog", "cat"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    names = ["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"]
    for name, image, label in zip(names, IMAGES, [0, 1, 0], strict=True):
        columns = {"image": [{"bytes": (root / image).read_bytes(), "path": "a"}], "label": [label]}
        table = pyarrow.table(columns, metadata=metadata)
        parquet.write_table(table, root / f"hub/data/{name}.parquet")
    data = load_data(root / "hub")
    check_images(data)
    assert data.task.class_names == ["cat", "dog"]
    assert (data.train.targets.tolist(), data.val.targets.tolist()) == ([1, 0], [1])
    assert data.train.paths[1].read_bytes() == (root / IMAGES[1]).read_bytes()


@pytest.mark.parametrize(
    "text",
    [
        "id,breed\n0,traffic light\n1,car\n2,car",
        "id,labels,source\n0,traffic light,web\n1,car,web\n2,car,scan",
        "id,car,traffic light\n0,0,1\n1,1,0\n2,1,0",
    ],
)
def test_one_label_for_each_image_is_single_label(read_table, text):
    expected = dict(zip(IMAGES, [["traffic light"], ["car"], ["car"]], strict=True))
    assert read_table(text) == (expected, False)
    assert read_table(text, multi_label=True) == (expected, True)


def test_only_column_is_a_class_unless_it_is_named_like_a_label(read_table):
    rows = "\n0,1\n1,0"
    assert read_table("id,light blue" + rows) == ({IMAGES[0]: ["light blue"], IMAGES[1]: []}, True)
    assert read_table("id,label" + rows) == ({IMAGES[0]: ["1"], IMAGES[1]: ["0"]}, False)


def test_empty_single_label_is_skipped_with_a_warning(read_table, caplog):
    labels, _ = read_table("id,label\n0,a\n1,\n2,b")
    assert labels == {IMAGES[0]: ["a"], IMAGES[2]: ["b"]}
    assert "their label is empty" in caplog.text


@pytest.mark.parametrize(
    ("column", "cells", "separator", "expected"),
    [
        ("tags", ["a b", "a", "b"], None, ["a", "b"]),
        ("tags", ["a b", "c", "c"], None, ["a b"]),
        ("label", ["tench, Tinca tinca", "c", "c"], None, ["tench, Tinca tinca"]),
        ("tags", ["a b", "c", "c"], "none", ["a b"]),
        ("labels", ["a b", "c", "c"], None, ["a b"]),
        ("labels", ["a b", "a", "b"], "space", ["a", "b"]),
        ("label", ["tench, Tinca tinca", "c", "c"], "none", ["tench, Tinca tinca"]),
        ("labels", ["a, b|c", "c", "c"], "|", ["a, b", "c"]),
        ("tags", [";), |_|", "c", "c"], None, [";)", "|_|"]),
    ],
)
def test_label_separator(read_table, column, cells, separator, expected):
    text = f"id,{column}\n" + "".join(f'{index},"{cell}"\n' for index, cell in enumerate(cells))
    assert read_table(text, label_separator=separator)[0][IMAGES[0]] == expected


def test_validation_table_uses_the_training_separator(write_files, get_labels):
    texts = {"train.csv": 'id,tags\n0,"car,traffic light"', "val.csv": "id,tags\n1,traffic light"}
    data = load_data(write_files(*IMAGES, texts=texts))
    assert get_labels(data.val) == {IMAGES[1]: ["traffic light"]}


def test_rare_validation_tag_is_ignored_with_a_warning(write_files, get_labels, caplog):
    texts = {"train.csv": "id,tags\n0,a\n0,b", "val.csv": 'id,tags\n1,"a,b,rare"'}
    assert get_labels(load_data(write_files(*IMAGES, texts=texts)).val) == {IMAGES[1]: ["a", "b"]}
    assert "only validation images have them: rare" in caplog.text
    with pytest.raises(InputError, match="the training set lacks: A, B"):
        load_data(write_files(texts={"val.csv": "id,tags\n1,A\n1,B"}))


def test_table_of_ids_is_found_in_its_directory(write_files):
    text = "id,breed\n" + "".join(f"{index},{'ab'[index % 2]}\n" for index in range(6))
    images = [f"{'train' if index < 6 else 'test'}/{index}.png" for index in range(9)]
    data = load_data(write_files(*images, texts={"labels.csv": text}))
    assert {path.parent.name for path in [*data.train.paths, *data.val.paths]} == {"train"}


def test_column_options(read_table):
    text = "scan,age,car,traffic light,sex\n0,31,1,1,0\n1,52,0,0,1\n2,47,1,0,1"
    for label_columns in ("car..traffic light", ["car", "traffic light"]):
        assert read_table(text, image_column="scan", label_columns=label_columns)[0] == EXPECTED


@pytest.mark.parametrize(
    ("column", "values"), [("split", ["train", "valid", "train"]), ("is_valid", [0, True, False])]
)
def test_split_column(write_files, get_labels, column, values):
    text = f"id,tags,{column}\n" + "".join(f"{i},a,{value}\n" for i, value in enumerate(values))
    data = load_data(write_files(*IMAGES, texts={"all.csv": text}))
    assert (list(get_labels(data.train)), list(get_labels(data.val))) == (IMAGES[::2], [IMAGES[1]])


def test_kaggle_layout_ignores_the_unlabeled_test_set(write_files):
    images = [f"{split}-jpg/{index}.jpg" for split in ("train", "test") for index in range(5)]
    rows = "".join(f"{index},a b\n" for index in range(5))
    texts = {"train_v2.csv": f"id,tags\n{rows}", "sample_submission.csv": f"id,tags\n{rows}"}
    data = load_data(write_files(*images, texts=texts | {"test.csv": "id\n0\n1\n"}))
    assert {path.parent.name for path in [*data.train.paths, *data.val.paths]} == {"train-jpg"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n0,\x1ba", "control character"),
        ("0.png,a\n1.png,b", "no header row"),
        ("scan,label\n0,a", "--image-column"),
        ("id,color,shape\n0,red,round", "--label-column"),
        ("id,a,b,c\n0,1,0,u\n1,0,1,0", "'c' is not 0/1: line 2 has 'u'.*--unknown-label"),
        ("id,a,b\n0,1,0\n1,0,1\n2,1,1\nTotal,2,2", "'a' is not 0/1: line 5 has '2'"),
        ("id,a,b\n0,1,0\n1,,1", "line 3: column 'a' is empty"),
        ("id,a,a\n0,1,0", "several label columns named a"),
        ("id,labels\n0,a\n1,a,b", "line 3: expected 2 cells, got 3"),
        ('id,labels\n0,"a\n1,b\n', "unexpected end of data"),
        ("id,labels\n,a", "line 2: expected an image name"),
        ("id,labels\n0,a b\n1,a\n2,b", "--label-separator space"),
        ("id,tags\n0,a b\n1,a\n2,a", "--label-separator space: 2 classes"),
        ("id,tags,split\n0,a,train\n1,a,later", "expected train, val or test"),
        ("id,labels\n0,grün".encode("cp1252"), "not UTF-8"),
    ],
)
def test_ambiguous_or_malformed_table_raises(read_table, text, message):
    with pytest.raises(InputError, match=message):
        read_table(text)


@pytest.mark.parametrize(
    "text", ["car, traffic light", "\ufeffcar\r\ntraffic light\r\n", "car; traffic light;"]
)
def test_sidecars(write_files, get_labels, caplog, text):
    texts = {"images/0.txt": text, "images/1.txt": "", "images/2.png.txt": "car"}
    root = write_files(*IMAGES, "images/3.png", texts=texts)
    assert get_labels(load_data(root, root).train) == EXPECTED
    assert "no sidecar" in caplog.text


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["NA", "EU", "NA;EU"], [["NA"], ["EU"], ["EU", "NA"]]),
        (["NA", "a", "a"], [[], ["a"], ["a"]]),
    ],
)
def test_na_is_a_class_only_if_a_list_has_it(read_table, cells, expected):
    text = "id,tags\n" + "".join(f"{index},{cell}\n" for index, cell in enumerate(cells))
    assert list(read_table(text)[0].values()) == expected


def test_long_cell(read_table):
    assert len(read_table("id,label,mask\n0,a,\n1,b," + "1 2 " * 40_000)[0]) == 2


@pytest.mark.parametrize("writer_name", ["csv", "jsonl"])
def test_predictions_round_trip(read_table, writer_name):
    names = ["+ve", "'=x", "red hat", "a, b", "a;b", "NA", "[1]", "label"]
    for expected in (
        [names[:4], [], names[4:]],
        [[name] for name in names[::2][:3]],
        [["NA"], ["[1]"], []],
    ):
        stream = io.StringIO()
        writer = STREAM_WRITERS[writer_name](stream, names)
        for path, labels in zip(IMAGES, expected, strict=True):
            indices = list(map(names.index, labels))
            writer.write(Prediction(Path(path), names, np.full(len(names), 0.25), indices))
        actual, _ = read_table(stream.getvalue(), f"predictions.{writer_name}")
        assert list(actual.values()) == list(map(sorted, expected))


def test_rare_class_that_is_named_like_metadata_is_read(write_files):
    root = write_files(*IMAGES, texts={"a.csv": "id,fig,date,notes\n0,1,0,\n1,0,0,"})
    assert load_data(root, hold_out=False).task.class_names == ["fig", "date"]


def test_nearly_equal_class_names_are_reported(read_table, caplog):
    read_table("id,label\n0,cat\n1,Cat.\n2,dog")
    assert "nearly the same name: Cat., cat" in caplog.text
