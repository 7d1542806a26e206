"""Model directories that earlier releases wrote load and predict as they did then.

The files in stored/classifier-1/ and stored/classifier-2/ are never rewritten.
"""

import json
from pathlib import Path

import pytest

from mlkernels.recipes import load_classifier

FORMAT_1 = Path(__file__).with_name("stored") / "classifier-1"
FORMAT_2 = FORMAT_1.with_name("classifier-2")
IMAGE = FORMAT_1 / "image.png"
EXPECTED_1 = json.loads((FORMAT_1 / "expected.json").read_bytes())
EXPECTED_2 = json.loads((FORMAT_2 / "expected.json").read_bytes())


@pytest.mark.parametrize("head", EXPECTED_1)
def test_format_1_directory_predicts_the_same(head):
    classifier = load_classifier(FORMAT_1 / head)
    actual = dict(zip(classifier.class_names, classifier.predict(IMAGE).tolist(), strict=True))
    assert actual == pytest.approx(EXPECTED_1[head], abs=1e-5)


@pytest.mark.parametrize("name", EXPECTED_2)
def test_format_2_directory_predicts_the_same(name):
    (actual,) = load_classifier(FORMAT_2 / name).tag([IMAGE])
    assert actual.labels == EXPECTED_2[name]["labels"]
    assert dict(actual.scores) == pytest.approx(EXPECTED_2[name]["scores"], abs=1e-5)
