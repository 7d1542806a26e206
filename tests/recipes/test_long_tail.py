import io
import json
import math

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from mlkernels.recipes import Settings, compare, get_recipe, load_classifier, load_data
from mlkernels.recipes.shots import shot_accuracy
from mlkernels.viz.frequency import accuracy_by_frequency
from tests.recipes.samples import BACKBONE, COLORS, write_class_directories


def test_shot_group_boundaries():
    counts = [19, 101, 20, 100, 3]
    targets = torch.tensor([0, 0, 0, 0, 1, 2, 2, 3])  # Class 4 does not occur.
    logits = F.one_hot(torch.tensor([0, 1, 1, 1, 1, 2, 2, 0]), 5).float()
    expected = {"many-shot": 100, "medium-shot": 50, "few-shot": 25}
    assert shot_accuracy(logits, targets, counts) == expected
    assert math.isnan(shot_accuracy(logits, targets, [500] * 5)["few-shot"])
    with pytest.raises(ValueError, match="N = 5"):
        shot_accuracy(logits, targets, counts[:4])


def test_plot_pairs_each_class_with_its_count():
    figure = accuracy_by_frequency({r"_a $\b$": [90, 10, math.nan, 40]}, [300, 0, 7, 25])
    figure.savefig(io.BytesIO())  # Invalid mathtext would raise here.
    (axes,) = figure.axes
    assert axes.lines[0].get_xydata().tolist() == [[0, 10], [25, 40], [300, 90]]
    assert len(axes.get_legend().texts) == 1
    with pytest.raises(ValueError, match="for 2 classes"):
        accuracy_by_frequency({"a": [1, 2, 3]}, [4, 5])


def test_compare_counts_the_classes_and_reports_shots(tmp_path):
    for name, count in zip(COLORS, (6, 21, 9), strict=True):
        write_class_directories(tmp_path / "data" / "train", count, [name])
    write_class_directories(tmp_path / "data" / "val", 2)
    data = load_data(tmp_path / "data")
    recipes = [get_recipe("linear"), get_recipe("ace", embed_dim=16)]
    settings = Settings(epochs=12, batch_size=12, lr=0.03, max_folds=1)
    directory = compare(data, BACKBONE, recipes, settings, out=tmp_path / "run").directory

    heads = json.loads((directory / "results.json").read_bytes())["heads"]
    assert heads["ace"]["metrics"]["few-shot"] == 100
    assert heads["linear"]["metrics"]["many-shot"] is None
    assert Image.open(directory / "class_frequency.png").format == "PNG"
    saved = load_classifier(directory / "ace")
    assert sorted(saved.model.get_classifier().class_counts) == [6, 9, 21]
    assert saved.predict(data.val.paths).argmax(1).tolist() == data.val.targets.tolist()
