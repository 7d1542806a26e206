import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from mlkernels.recipes import InputError, LabelledImages, Preprocessing, evaluate_classifier
from mlkernels.recipes.inference.predictor import Predictor
from tests.recipes.samples import write_image

pytestmark = pytest.mark.usefixtures("small_blocks")
MARKUP = '</td><script>alert("x")</script>'


class ColorPredictor(Predictor):
    """Its probabilities are the image's mean red, green and blue."""

    worker_batch_size = None

    def __init__(self, multi_label):
        preprocessing = Preprocessing((4, 4), [0.0] * 3, [1.0] * 3)
        super().__init__([MARKUP, "green", "blue"], multi_label, preprocessing, [0.5] * 3)

    def compute_probabilities(self, images):
        colors = np.mean(images, (1, 2), np.float32) / 255
        return colors if self.multi_label else colors / colors.sum(1, keepdims=True)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """20 red images, the first the brightest, then 20 green and 20 blue ones."""
    directory = tmp_path_factory.mktemp("images")
    colors = [40 + np.eye(3)[i // 20] * (180 - 4 * (i % 20)) for i in range(60)]
    return [write_image(directory / f"<b>&{i}.png", color) for i, color in enumerate(colors)]


@pytest.fixture
def tagged_images(paths):
    """Three red images are labeled green, one green label is unknown, and blue is not named."""
    labels = torch.zeros(60, 3, dtype=torch.int8)
    labels[[0, 1, 2, *range(20, 40)], 0], labels[3:20, 2], labels[50, 1] = 1, 1, 1
    labels[39, 0] = -1
    return LabelledImages(paths, labels, ["green", "other", MARKUP])


def test_multi_label_classes_are_matched_by_name(tagged_images):
    evaluation = evaluate_classifier(ColorPredictor(True), tagged_images)
    assert [
        (c.name, c.support, c.true_positives, c.false_positives) for c in evaluation.classes
    ] == [
        (MARKUP, 17, 17, 3),
        ("green", 22, 19, 0),
        ("blue", 0, 0, 0),
    ]
    assert evaluation.metrics["micro-F1"] == pytest.approx(100 * 72 / 78)
    assert evaluation.mistakes.confusions == [("green", MARKUP, 3)]
    false_positives = evaluation.mistakes.details[MARKUP].false_positives
    assert [example.image_index for example in false_positives] == [0, 1, 2]
    assert re.search(r"model lacks.*: other\..*: blue\.", " ".join(evaluation.notes))


def test_single_label_images_of_other_classes_are_listed(paths):
    labels = torch.tensor([2] * 15 + [0] * 25 + [1] * 20)
    images = LabelledImages(paths, labels, ["green", "other", MARKUP])
    evaluation = evaluate_classifier(ColorPredictor(False), images)
    assert evaluation.metrics["top-1"] == pytest.approx(100 * 35 / 40)
    assert evaluation.metrics["class mean"] == pytest.approx(90)
    assert evaluation.mistakes.confusions == [("green", MARKUP, 5)]
    assert "with their 20 images: other." in evaluation.notes[0]


def test_mismatched_data_raises(paths, tagged_images):
    with pytest.raises(InputError, match=r"single-label, but .*39\.png has 0 labels"):
        evaluate_classifier(ColorPredictor(False), tagged_images)
    with pytest.raises(InputError, match=r"precision=0\.9 needs a multi-label model"):
        evaluate_classifier(ColorPredictor(False), tagged_images, precision=0.9)
    images = LabelledImages(paths, torch.zeros(60, dtype=torch.int64), ["Green"])
    with pytest.raises(InputError, match="green, blue; the data has Green"):
        evaluate_classifier(ColorPredictor(True), images)


def test_files_are_strict_json_and_a_self_contained_page(tagged_images, tmp_path):
    evaluation = evaluate_classifier(ColorPredictor(True), tagged_images, precision=0.8)
    for _ in range(2):  # The second call replaces the files.
        evaluation.save(tmp_path)
    results = json.loads((tmp_path / "results.json").read_bytes(), parse_constant=pytest.fail)
    assert results["metrics"] == evaluation.metrics
    assert results["classes"][-1]["average_precision"] is None
    assert results["precision_fit"]["too_many_errors"] == [MARKUP]

    page = Page(tmp_path / "report.html")
    assert MARKUP in page.texts
    assert any("<b>&0.png" in text for text in page.texts)
    assert [tag for tag, _ in page.tags].count("script") == 1
    urls = [url for _, values in page.tags for key, url in values.items() if key in ("src", "href")]
    assert {url[:7] for url in urls} == {"#class-", "data:im"}


@pytest.mark.parametrize("name", ["results.json", "report.html"])
def test_file_of_another_program_is_kept(tagged_images, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="never replaced"):
        evaluate_classifier(ColorPredictor(True), tagged_images).save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]
