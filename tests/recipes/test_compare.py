import json
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch.testing import assert_close

from mlkernels.interop.pretrained import from_pretrained
from mlkernels.recipes import (
    Data,
    Experiment,
    InputError,
    Settings,
    compare,
    get_recipe,
    load_classifier,
    load_data,
)
from mlkernels.recipes.heads.linear import Linear
from mlkernels.recipes.training import trainer
from tests.recipes.datasets import rotate_labels
from tests.recipes.samples import BACKBONE, COLORS, write_class_directories

DECODER = get_recipe("ml-decoder", embed_dim=16, num_heads=2, ffn_dim=16)
ONE_EPOCH = Settings(epochs=1, batch_size=8, lr=1e-2, max_folds=1)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return load_data(write_class_directories(tmp_path_factory.mktemp("data")))


@pytest.fixture(scope="module")
def report(data, tmp_path_factory):
    recipes = [get_recipe("linear"), get_recipe("stock"), DECODER]
    out = tmp_path_factory.mktemp("runs") / "run"
    return compare(data, BACKBONE, recipes, Settings(epochs=8, batch_size=8, max_folds=1), out=out)


def test_heads_learn_and_results_are_saved(report):
    heads = json.loads((report.directory / "results.json").read_bytes())["heads"]
    assert list(heads) == ["linear", "stock", "ml-decoder"]
    for head in heads.values():
        assert head["metrics"]["top-1"] == 100
        assert head["lr_scores"][str(head["lr"])] == max(head["lr_scores"].values())
        assert len(head["lr_scores"]) >= 3
    assert heads["linear"]["parameters"] == (64 + 1) * 3
    assert Image.open(report.directory / "results.png").format == "PNG"
    assert list(report.directory.parent.iterdir()) == [report.directory]  # No feature cache.


@pytest.mark.parametrize("name", ["linear", "stock", "ml-decoder"])
def test_saved_model_reproduces_validation_logits(report, data, name):
    classifier = load_classifier(report.directory / name)
    expected = report.results[name].logits.softmax(1)
    assert classifier.class_names == data.task.class_names
    assert_close(classifier.predict(data.val.paths, batch_size=4), expected)
    assert_close(classifier.predict(Image.open(data.val.paths[0])), expected[0])
    model = from_pretrained(report.directory / name)
    assert_close(model(classifier.pixels(data.val.paths[0])[None])[0].softmax(0), expected[0])


def test_saved_model_reproduces_logits_in_new_process(report, data):
    script = (
        "import sys; from mlkernels.recipes import load_classifier;"
        "print(load_classifier(sys.argv[1]).predict(sys.argv[2:]).tolist())"
    )
    command = [sys.executable, "-c", script, report.directory / "ml-decoder", *data.val.paths]
    actual = torch.tensor(json.loads(subprocess.check_output(command)))
    assert_close(actual, report.results["ml-decoder"].logits.softmax(1))


def test_loading_run_directory_raises(report):
    with pytest.raises(InputError, match="one head's directory"):
        load_classifier(report.directory)


def test_lr_search_ignores_validation_set(report, data, tmp_path):
    mislabeled = Data(data.train, rotate_labels(data.val))
    experiment = Experiment(mislabeled, BACKBONE, report.experiment.settings, tmp_path)
    result = experiment.run(get_recipe("linear"))
    assert result.lr_scores == report.results["linear"].lr_scores
    assert result.metrics["top-1"] == 0


def test_finetuning_trains_the_backbone(report, data, tmp_path):
    tuned = compare(
        data, BACKBONE, [DECODER], replace(ONE_EPOCH, finetune=True), out=tmp_path / "run"
    )
    loaded = load_classifier(tuned.directory / "ml-decoder")
    frozen = report.results["ml-decoder"].classifier.model
    assert 0 < (loaded.model.stem[0].weight - frozen.stem[0].weight).abs().max() < 1e-3
    assert_close(loaded.predict(data.val.paths), tuned.results["ml-decoder"].logits.softmax(1))


@dataclass(frozen=True)
class Extended(Linear):
    def metrics(self, logits, targets, task):
        return {"classes": task.num_classes}

    def plots(self, logits, targets, task):
        return {"+".join(logits): Figure()}


def test_recipe_metrics_and_plots_cover_every_head(data, tmp_path):
    report = compare(
        data, BACKBONE, [get_recipe("linear"), Extended()], ONE_EPOCH, out=tmp_path / "a"
    )
    assert report.results["linear"].metrics["classes"] == 3
    assert (report.directory / f"linear+{Extended().name}.png").exists()


def test_existing_output_directory_is_not_overwritten(data, tmp_path):
    (tmp_path / "run").mkdir()
    report = compare(data, BACKBONE, [get_recipe("linear")], ONE_EPOCH, out=tmp_path / "run")
    assert report.directory == tmp_path / "run-2"
    assert list((tmp_path / "run").iterdir()) == []


def test_interrupted_run_keeps_finished_heads(data, tmp_path):
    class Interrupted(Linear):
        def loss(self, model, inputs, targets):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compare(
            data, BACKBONE, [get_recipe("linear"), Interrupted()], ONE_EPOCH, out=tmp_path / "run"
        )
    assert load_classifier(tmp_path / "run" / "linear").task == data.task


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (type("A", (Linear,), {"single_label": False})(), "does not support single-label"),
        (type("B", (Linear,), {"needs_finetuning": True})(), "add --finetune"),
        (get_recipe("ml-decoder", embed_dim=30), "ml-decoder on test_convnext: .*30"),
    ],
)
def test_unsupported_head_raises_before_training(data, tmp_path, recipe, message):
    with pytest.raises(InputError, match=message):
        compare(data, BACKBONE, [get_recipe("linear"), recipe], ONE_EPOCH, out=tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("head", "expected"), [("linear", 75), ("ace", 100 / 3)])
def test_ace_is_tuned_for_balanced_accuracy(head, expected, tmp_path, monkeypatch):
    """The majority class is correct for 6 of 8 held-out images, and for 1 of 3 classes."""
    for name, count in zip(COLORS, (30, 5, 5), strict=True):
        write_class_directories(tmp_path / "data" / "train", count, [name])
    write_class_directories(tmp_path / "data" / "val", 1)
    data = load_data(tmp_path / "data")
    counts = torch.tensor(data.task.class_counts).float()
    monkeypatch.setattr(trainer, "predict", lambda _, rows, **__: counts.expand(len(rows), -1))
    result = Experiment(data, BACKBONE, replace(ONE_EPOCH, lr=None), tmp_path).run(get_recipe(head))
    assert result.lr_scores[result.lr] == pytest.approx(expected)
