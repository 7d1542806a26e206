import csv
import errno
import io
import json
import os
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from mlkernels.__main__ import main
from mlkernels.recipes import Prediction, load_data
from mlkernels.recipes.inference.writers import CsvWriter, SidecarWriter
from tests.recipes.datasets import CHANNEL_NAMES, write_channel_image

EXPECTED = {"=a.png": ["=red"], "b.png": ["grün", "light blue"], "nested/c.png": []}


@pytest.fixture
def run_predict(tagger_directory, tmp_path, monkeypatch, capsys):
    """Runs the command in a directory of the `EXPECTED` images: (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    for name, labels in EXPECTED.items():
        write_channel_image(tmp_path / name, labels, seed=100)

    def run(*arguments):
        capsys.readouterr()
        return main(["predict", str(tagger_directory), *arguments]), *capsys.readouterr()

    return run


def test_jsonl(run_predict):
    status, output, _ = run_predict(".", "--format", "jsonl", "--batch-size", "2")
    records = list(map(json.loads, output.splitlines()))
    assert status == 0
    assert {record["path"]: sorted(record["labels"]) for record in records} == EXPECTED
    assert all(record["scores"].keys() == set(CHANNEL_NAMES) for record in records)


def test_table_and_threshold(run_predict):
    assert run_predict("=a.png")[1].startswith("=a.png  =red ")
    assert run_predict("=a.png", "--threshold", "0")[1].count(",") == 2


def test_csv_cells_are_not_formulas(run_predict):
    (row,) = csv.DictReader(io.StringIO(run_predict("=a.png", "--format", "csv")[1]))
    assert (row["path"], row["labels"]) == ("'=a.png", "'=red")
    assert float(row["'=red"]) > float(row["grün"])


def test_sidecars_are_read_back_and_not_overwritten(run_predict, tmp_path):
    (tmp_path / "b.txt").write_text("original")
    status, _, errors = run_predict(".", "--format", "txt")
    assert (status, (tmp_path / "b.txt").read_text()) == (1, "original")
    assert "b.txt exists" in errors

    assert run_predict(".", "--format", "txt", "--overwrite")[0] == 0
    images = load_data(tmp_path, tmp_path, data_format="sidecars").train
    actual = {
        path.relative_to(tmp_path).as_posix(): sorted(images.class_names[c] for c in row.nonzero())
        for path, row in zip(images.paths, images.targets, strict=True)
    }
    assert actual == EXPECTED


def test_sidecar_with_the_image_suffix_is_not_shadowed(run_predict, tmp_path):
    (tmp_path / "b.png.txt").write_text("original")
    assert run_predict("b.png", "--format", "txt")[0] == 1
    assert run_predict("b.png", "--format", "txt", "--overwrite")[0] == 0
    assert [path.name for path in tmp_path.glob("*.txt")] == ["b.png.txt"]
    assert "grün" in (tmp_path / "b.png.txt").read_text("utf-8")


def test_csv_labels_that_contain_commas_are_quoted():
    stream, names = io.StringIO(), ["tench, Tinca tinca", "cat"]
    CsvWriter(stream, names).write(Prediction("a.png", names, np.ones(2), [0, 1]))
    (row,) = csv.DictReader(io.StringIO(stream.getvalue()))
    assert next(csv.reader([row["labels"]], skipinitialspace=True)) == names


def test_images_with_the_same_stem_do_not_share_a_sidecar(run_predict, tmp_path):
    write_channel_image(tmp_path / "b.bmp", ["=red"])
    status, _, errors = run_predict("b.bmp", "b.png", "--format", "txt", "--overwrite")
    assert (status, (tmp_path / "b.txt").read_text().strip()) == (1, "=red")
    assert "labels of b.bmp" in errors


def test_unreadable_paths_are_reported_and_skipped(run_predict, tmp_path):
    (tmp_path / "a.png").write_text("not an image")
    (tmp_path / "empty").mkdir()
    status, output, errors = run_predict("a.png", "absent.png", "empty", "b.png")
    assert (status, len(output.splitlines())) == (1, 1)
    assert all(text in errors for text in ("a.png", "absent.png", "empty", "3 paths failed"))


def test_path_that_is_not_utf8_round_trips(run_predict, tmp_path):
    name = os.fsdecode(b"caf\xe9\x1b.png")
    (tmp_path / "b.png").rename(tmp_path / name)
    assert json.loads(run_predict(name, "--format", "jsonl")[1])["path"] == name
    assert run_predict(name)[1].startswith(r"caf\udce9\x1b.png")


def test_attention_plots_are_not_inputs_or_overwritten(run_predict, tmp_path):
    (tmp_path / "=a.png").unlink()
    for _ in range(2):
        assert len(run_predict(".", "--attention", "plots")[1].splitlines()) == 2
    plots = sorted((tmp_path / "plots").glob("*.png"))
    assert [path.name for path in plots] == ["b-2.attention.png", "b.attention.png"]
    assert Image.open(plots[0]).format == "PNG"


def test_image_like_files_are_named(run_predict, tmp_path):
    for name in ("b.CR2", "b.heic", "notes.pdf"):
        (tmp_path / name).write_bytes((tmp_path / "b.png").read_bytes()[:40])
    status, _, errors = run_predict(".", "--format", "txt")
    assert status == 1
    assert all(text in errors for text in ("b.CR2", "b.heic", "2 paths failed"))
    assert "grün" in (tmp_path / "b.txt").read_text("utf-8")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_interrupted_write_keeps_the_previous_state(run_predict, tmp_path, monkeypatch, error):
    (tmp_path / "b.txt").write_text("original")
    expected_paths = set(tmp_path.rglob("*"))
    monkeypatch.setattr(os, "fsync", Mock(side_effect=error))
    assert run_predict("b.png", "=a.png", "--format", "txt", "--overwrite")[0] in (1, 130)
    assert (tmp_path / "b.txt").read_text() == "original"
    assert set(tmp_path.rglob("*")) == expected_paths


def test_overwrite_keeps_links_and_permissions(run_predict, tmp_path):
    (tmp_path / "target").touch(0o600)
    (tmp_path / "b.txt").symlink_to("target")
    assert run_predict("b.png", "--format", "txt", "--overwrite")[0] == 0
    assert "grün" in (tmp_path / "target").read_text("utf-8")
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o600


def test_skip_existing_resumes_without_decoding(run_predict, tmp_path):
    (tmp_path / "b.txt").write_text("original")
    (tmp_path / "b.png").write_text("not an image")
    assert run_predict(".", "nested", "--format", "txt", "--skip-existing")[0] == 0
    actual = [(tmp_path / name).read_text().strip() for name in ("=a.txt", "b.txt", "nested/c.txt")]
    assert actual == ["=red", "original", ""]


def test_skip_existing_still_reports_a_shared_sidecar(run_predict, tmp_path):
    write_channel_image(tmp_path / "b.bmp", ["=red"])
    for _ in range(2):
        status, _, errors = run_predict(".", "--format", "txt", "--skip-existing")
        assert (status, "labels of b.bmp" in errors) == (1, True)


def test_ambiguous_bit_depth_needs_the_option(run_predict, tmp_path):
    Image.new("I;16", (8, 8), 200 << 4).save(tmp_path / "scan.png")
    status, _, errors = run_predict("scan.png")
    assert (status, "--bit-depth" in errors) == (1, True)
    output = run_predict("scan.png", "--bit-depth", "12", "--format", "jsonl")[1]
    assert set(json.loads(output)["labels"]) == set(CHANNEL_NAMES)


def test_unreadable_directory_does_not_end_the_run(run_predict, tmp_path, monkeypatch):
    def scan_directory(path, scan=os.scandir):
        if str(path).endswith("locked"):  # Permission bits do not restrict root.
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scan(path)

    (tmp_path / "locked").mkdir()
    monkeypatch.setattr(os, "scandir", scan_directory)
    status, output, errors = run_predict(".")
    assert (status, len(output.splitlines()), "locked" in errors) == (1, len(EXPECTED), True)


def test_model_may_be_a_hub_id(run_predict, tagger_directory, monkeypatch, capsys):
    expected = run_predict("b.png")[1]
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda _, name, **options: tagger_directory / name
    )
    assert main(["predict", "owner/tagger", "b.png"]) == 0
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize("labels", [[";p", "|_|"], ["a;b"], ["red hat"], ['5" disk', "a, b"]])
def test_train_reads_sidecars_back_unchanged(tmp_path, labels):
    writer = SidecarWriter(labels)
    for index in range(2):
        path = write_channel_image(tmp_path / f"{index}.png", [], index)
        writer.write(Prediction(path, labels, np.ones(len(labels)), [*range(len(labels))]))
    images = load_data(tmp_path, tmp_path, multi_label=True, min_class_count=1).train
    assert dict(zip(images.class_names, images.class_counts(), strict=True)) == dict.fromkeys(
        labels, 2
    )
