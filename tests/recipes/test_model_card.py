import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from mlkernels.recipes import load_classifier

STORED_DIRECTORY = Path(__file__).parents[1] / "integration" / "stored"


@pytest.fixture(scope="module")
def classifier():
    training = {"metrics": {"mAP": 91.66}, "metrics_source": "400 validation images"}
    classifier = load_classifier(STORED_DIRECTORY / "classifier-2" / "blend")
    task = replace(classifier.task, class_names=["<b>\n```", "grün"])
    return replace(classifier, task=task, metadata={"training": training, "file": "/home/a/b.pt"})


def test_card_describes_the_model(classifier, tmp_path, monkeypatch):
    classifier.save(tmp_path / "model")
    card = ModelCard.load(tmp_path / "model" / "README.md")
    assert (card.data.license, card.data.pipeline_tag) == ("apache-2.0", "image-classification")
    assert "test_vit.r160_in1k" in card.text
    assert "400 validation images" in card.text
    assert "| mAP | 91.7 |" in card.text
    assert '"size": [32, 32]' in card.text
    assert '```text\n"<b>\\n```"\n"grün"\n```' in card.text
    assert str(tmp_path) not in card.content
    assert "/home" not in card.content

    monkeypatch.chdir(tmp_path)
    shutil.copy(STORED_DIRECTORY / "classifier-1" / "image.png", "photo.jpg")
    exec(card.text.split("```python")[1].split("```")[0].replace("MODEL", "model"))


@pytest.mark.parametrize(
    "edit", [lambda t: t + b"Mine.", lambda t: t.replace(b"91.7", b"92"), lambda _: b"\xff"]
)
def test_only_an_unedited_card_is_replaced(classifier, tmp_path, edit):
    path = tmp_path / "README.md"
    replace(classifier, metadata={}).save(tmp_path)
    classifier.save(tmp_path, overwrite=True)
    assert b"91.7" in path.read_bytes()
    path.write_bytes(expected := edit(path.read_bytes()))
    classifier.save(tmp_path, overwrite=True)
    assert path.read_bytes() == expected
