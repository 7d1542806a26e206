import csv
import json
import shutil

import pytest

from mlkernels.__main__ import main
from mlkernels.recipes import load_classifier, load_data, save_thresholds, score
from tests.recipes.datasets import write_tagged_images


@pytest.fixture
def model(tagger_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tagged_images(tmp_path / "data")
    return shutil.copytree(tagger_directory, tmp_path / "model")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_evaluate_scores_every_image_or_the_validation_split(model, tmp_path, capsys):
    classifier, original_files = load_classifier(model), read_files(model)
    images = load_data("data", hold_out=False).train
    logits = classifier.predict(images.paths).logit(1e-7)
    expected = score(logits, images.labels, classifier.thresholds)

    assert main(["evaluate", "model", "data"]) == 0
    results = json.loads((tmp_path / "runs/evaluate/results.json").read_bytes())
    assert {key: results["metrics"][key] for key in expected} == pytest.approx(expected)
    assert [row["support"] for row in results["classes"]] == [28] * 3
    assert "light blue" in capsys.readouterr().out

    write_tagged_images(tmp_path / "val", image_count=8)
    assert main(["evaluate", "model", "data", "--val", "val", "--precision", "0.9"]) == 0
    assert json.loads((tmp_path / "runs/evaluate/results.json").read_bytes())["image_count"] == 8
    assert "Too few positives to assure 90% precision (it takes 22): " in capsys.readouterr().out
    assert read_files(model) == original_files


def test_save_changes_only_the_thresholds(model, tmp_path):
    original_files = read_files(model)
    assert main(["evaluate", "model", "data", "--precision", "0.95", "--save", "--out", "."]) == 0
    rows = json.loads((tmp_path / "results.json").read_bytes())["classes"]
    classifier, files = load_classifier(model), read_files(model)
    expected = {row["name"]: row["threshold"] for row in rows}
    assert dict(zip(classifier.class_names, classifier.thresholds, strict=True)) == expected
    old, new = (json.loads(contents.pop("config.json")) for contents in (original_files, files))
    assert [key for key in old if old[key] != new[key]] == ["thresholds"]
    assert files == original_files


def test_failed_save_keeps_the_model(model, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    expected = read_files(model)
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="No space"):
        save_thresholds(model, {"grün": 0.25})
    assert read_files(model) == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate model data --save", "--save needs --precision"),
        ("evaluate model data --precision 95", "such as 0.95, got 95"),
        ("evaluate model.onnx data --precision 0.9 --save", "local model directory"),
        ("audit data --out data/labels.csv", "exists; --overwrite"),
        ("audit data --out suspects", "must end in .csv"),
    ],
)
@pytest.mark.usefixtures("model")
def test_invalid_option_is_reported(command, message, capsys):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err


def test_audit_finds_flipped_labels_and_its_file_corrects_them(tmp_path, backbone_options):
    labels_path = write_tagged_images(tmp_path / "data")
    val_path = write_tagged_images(tmp_path / "val", image_count=8)
    expected = load_data(labels_path, val_path)
    labels_path.write_text(
        labels_path.read_text("utf-8").replace("\n7.png,1", "\n7.png,0"), "utf-8"
    )
    val_path.write_text(val_path.read_text("utf-8").replace("0.png,0,0", "0.png,0,1"), "utf-8")
    path = tmp_path / "data" / "suspects.csv"
    options = [*backbone_options[:-2], "--folds", "2", "--batch-size", "8", "--out", str(path)]
    assert main(["audit", str(labels_path), "--val", str(val_path), *options]) == 0

    header, *rows = csv.reader(path.read_text("utf-8").splitlines())
    assert header == ["path", "class", "label", "probability"]
    assert sorted(row[:3] for row in rows[:2]) == [
        [str(tmp_path / "data" / "7.png"), "'=red", "0"],
        [str(tmp_path / "val" / "0.png"), "grün", "1"],
    ]
    assert path.with_suffix(".html").read_text("utf-8").count("<img") == len(rows)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *([*row[:2], 1 - int(row[2])] for row in rows[:2])])
    actual = load_data(tmp_path / "data", val_path, corrections=path)
    assert actual.train.targets.equal(expected.train.targets)
    assert actual.val.targets.equal(expected.val.targets)
