import os
import shutil
import subprocess
import sys

import pytest
from filelock import FileLock
from safetensors.torch import load_file
from torch.testing import assert_close

from mlkernels.__main__ import main
from mlkernels.interop.pretrained import from_pretrained
from mlkernels.recipes import load_classifier
from mlkernels.recipes.training import loop
from tests.recipes.datasets import CHANNEL_NAMES, write_channel_image, write_tagged_images
from tests.recipes.samples import write_class_directories

MODEL_FILES = ["README.md", "config.json", "model.safetensors"]


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture
def arguments(tmp_path, backbone_options):
    data = write_class_directories(tmp_path / "data", 5)
    options = ["--epochs", "2", "--batch-size", "4", "--lr", "0.01", *backbone_options]
    return ["train", str(data), *options, "--out"]


def test_model_directory_is_the_only_output(tagger_directory):
    assert list_names(tagger_directory) == MODEL_FILES
    model = from_pretrained(tagger_directory)
    assert sorted(model.class_names) == sorted(CHANNEL_NAMES)
    assert len(model.thresholds) == 3
    assert sum(model.metadata["task"]["class_counts"]) == 3 * 28  # Held-out images included.


def test_interrupted_run_resumes_to_the_same_weights(tmp_path, arguments, monkeypatch, capsys):
    steps, max_steps, train_step = [], None, loop.train_step

    def count_step(*args):
        if len(steps) == max_steps:
            raise KeyboardInterrupt
        steps.append(None)
        return train_step(*args)

    monkeypatch.setattr(loop, "train_step", count_step)
    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    assert main([*arguments, str(tmp_path / "expected")]) == 0
    step_count, max_steps = len(steps), 9  # In the second head's trial.
    steps.clear()
    assert main([*arguments, str(tmp_path / "actual")]) == 130
    assert list_names(tmp_path / "actual") == ["mlkernels-resume"]
    max_steps = None
    assert main([*arguments, str(tmp_path / "actual")]) == 0

    assert len(steps) == step_count
    assert "Resuming from" in capsys.readouterr().err
    actual, expected = (
        load_file(tmp_path / n / "model.safetensors") for n in ("actual", "expected")
    )
    assert_close(actual, expected, rtol=0, atol=0)
    assert list_names(tmp_path / "actual") == MODEL_FILES


def test_two_processes_train_the_same_model_as_one(tmp_path, arguments):
    arguments[1] = shutil.make_archive(tmp_path / "archive", "zip", arguments[1])
    arguments[-1:] = ["--head", "linear", "--out"]
    assert main([*arguments, str(tmp_path / "one")]) == 0
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--standalone", "-m", "mlkernels"]
    command = [sys.executable, "-m", *torchrun, *arguments, tmp_path / "two"]
    assert subprocess.check_output(command, text=True).count("top-1") == 1
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("one", "two")))
    assert list_names(tmp_path / "two") == MODEL_FILES


def test_from_adds_a_class_in_place(tmp_path, backbone_options):
    model, options = str(tmp_path / "model"), ["--batch-size", "8", "--lr", "0.03"]
    old_data = write_tagged_images(tmp_path / "old", CHANNEL_NAMES[:2])
    assert main(["train", str(old_data), "--out", model, *backbone_options, *options]) == 0
    image = write_channel_image(tmp_path / "image.png", ["grün", "light blue"])
    before = load_classifier(model)

    new_data = write_tagged_images(tmp_path / "new", CHANNEL_NAMES[1:])
    options += [
        "--from",
        model,
        "--out",
        model,
        "--overwrite",
        "--device",
        "cpu",
        "--max-folds",
        "1",
    ]
    assert main(["train", str(new_data), *options]) == 0
    after = load_classifier(model)
    assert_close(after.predict(image)[:2], before.predict(image))
    assert after.thresholds[:2] == before.thresholds
    assert sorted(next(after.tag([image])).labels) == ["grün", "light blue"]


def test_from_reads_empty_labels_as_negatives(tagger_directory, tmp_path, capsys):
    rows = ["image,label"]
    for index in range(10):
        write_channel_image(tmp_path / f"{index}.png", CHANNEL_NAMES[: index % 2], index)
        rows.append(f"{index}.png,{'fox' * (index % 2)}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    options = ["--from", str(tagger_directory), "--out", str(tmp_path / "model"), "--lr", "0.01"]
    assert (
        main(
            ["train", str(tmp_path / "labels.csv"), *options, "--device", "cpu", "--max-folds", "1"]
        )
        == 0
    )
    assert load_classifier(tmp_path / "model").task.class_counts[-1] == 5
    assert "Skipped" not in capsys.readouterr().err


def test_existing_model_is_kept_without_overwrite(tagger_directory, arguments, capsys):
    expected = (tagger_directory / "config.json").read_bytes()
    assert main([*arguments, str(tagger_directory)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert (tagger_directory / "config.json").read_bytes() == expected


def test_concurrent_run_with_the_same_output_raises(tmp_path, arguments, capsys):
    with FileLock(tmp_path / "model" / "mlkernels-resume" / "lock"):
        assert main([*arguments, str(tmp_path / "model")]) == 2
    assert "Another run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("model --head ctran", "ctran does not support single-label"),
        ("model --set ml-decoder.dropout=0", "--set needs --head"),
        ("model --from other", "--backbone cannot be combined with --from"),
        ("model --update", "--update needs --from"),
        ("model --mirror", "--mirror needs --finetune"),
        ("file.txt", "is a file"),
        ("file.txt/model", "Cannot write to"),
        (os.fsdecode(b"caf\xe9"), "not UTF-8"),
    ],
    ids=range(8),
)
def test_input_error_leaves_no_file(tmp_path, arguments, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file.txt").touch()
    assert main([*arguments, *options.split()]) == 2
    assert message in capsys.readouterr().err
    assert list_names(tmp_path) == ["data", "file.txt"]
