import shutil

import pytest
from torch.testing import assert_close

from mlkernels import from_class_names
from mlkernels.__main__ import main
from mlkernels.recipes import load_classifier
from tests.recipes.samples import write_class_directories, write_image

DESCRIPTIONS = {"cat": "cat", "traffic light": "traffic light", "n17": "a television"}


@pytest.fixture
def create_model(siglip_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--backbone", str(siglip_directory), "--out", "model", "--device", "cpu"]
    return lambda *arguments: main(["create", *options, *arguments])


@pytest.mark.parametrize("multi_label", [True, False])
def test_created_model_predicts_and_exports(
    create_model, siglip_directory, tmp_path, multi_label, capsys
):
    path = tmp_path / "classes.txt"  # As Notepad saves it.
    path.write_bytes(b"\xef\xbb\xbfcat\r\n\r\ntraffic light \r\nn17 = a television\r\n")
    if multi_label:
        assert create_model("--classes", "cat, traffic light,n17=a television,") == 0
    else:
        assert create_model("--classes-file", str(path), "--single-label") == 0
    assert "uncalibrated" in capsys.readouterr().out

    classifier, image = load_classifier(tmp_path / "model"), write_image(tmp_path / "a.png")
    assert list(classifier.class_names) == list(DESCRIPTIONS)
    assert classifier.preprocessing.reduced_decoding
    model = from_class_names(list(DESCRIPTIONS.values()), siglip_directory, multi_label=multi_label)
    logits = model(classifier.pixels(image)[None]).logits[0].detach()
    assert_close(classifier.predict(image), logits.sigmoid() if multi_label else logits.softmax(0))
    assert main(["predict", "model", "a.png"]) == 0
    if multi_label:
        assert main(["export", "model"]) == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "at least one class"),
        (b"cat\ncat=a kitten", "'cat' is given more than once"),
        (b"cat=\n", "Expected NAME or NAME=DESCRIPTION, got 'cat='"),
        (b"cat, dog\n", "one class on each line"),
        ("cat\ndog".encode("utf-16"), "as UTF-8 text"),
        ("cat\n狐".encode(), "cannot embed 1 of the names: ['狐']"),
    ],
)
def test_invalid_classes_file_error_message(create_model, tmp_path, capsys, content, message):
    (tmp_path / "classes.txt").write_bytes(content)
    assert create_model("--classes-file", "classes.txt") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "model").exists()


def test_model_card_names_a_hub_backbone_and_its_license(
    create_model, siglip_directory, tmp_path, monkeypatch
):
    repository, commit = tmp_path / "models--owner--tiny", "0" * 40
    snapshot = shutil.copytree(siglip_directory, repository / "snapshots" / commit)
    (snapshot / "README.md").write_text("---\nlicense: mit\n---\n")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert create_model("--classes", "cat", "--backbone", "owner/tiny") == 0
    card = (tmp_path / "model" / "README.md").read_text()
    assert "license: mit" in card
    assert "`owner/tiny`" in card


def test_train_needs_one_image_for_each_class(create_model, siglip_directory, tmp_path, capsys):
    write_class_directories(tmp_path / "data", 1, ["cat", "dog"])
    assert create_model("--classes", "cat, dog", "--single-label") == 0
    for index, options in enumerate([("--from", "model"), ("--backbone", str(siglip_directory))]):
        assert main(["train", "data", *options, "--out", f"trained-{index}"]) == 0
        assert list(load_classifier(tmp_path / f"trained-{index}").task.class_counts) == [1, 1]
    assert "not calibrated" in capsys.readouterr().err


def test_existing_model_is_kept(create_model, tmp_path, capsys):
    assert create_model("--classes", "cat") == 0
    assert create_model("--classes", "dog") == 2
    assert "--overwrite" in capsys.readouterr().err
    assert list(load_classifier(tmp_path / "model").class_names) == ["cat"]
