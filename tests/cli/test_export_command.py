import json

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mlkernels.__main__ import main
from mlkernels.recipes import (
    Classifier,
    InputError,
    Preprocessing,
    Task,
    load_classifier,
    read_image,
)
from mlkernels.recipes.inference.export import export_onnx


def test_onnx_file_alone_reproduces_predictions(tagger_directory, tmp_path, capsys):
    arguments = ["export", str(tagger_directory), "--out", str(tmp_path / "model.onnx")]
    assert main(arguments) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    config = json.loads(metadata["preprocessing"])
    preprocessing = Preprocessing(config["size"], config["mean"], config["std"])
    paths = sorted((tagger_directory.parent / "data").glob("*.png"))[:5]
    pixels = torch.stack([preprocessing(read_image(path)) for path in paths])
    (actual,) = session.run(["probabilities"], {"pixels": pixels.numpy()})
    classifier = load_classifier(tagger_directory)
    assert_close(torch.from_numpy(actual), classifier.predict(paths))
    assert json.loads(metadata["class_names"]) == classifier.class_names
    assert json.loads(metadata["thresholds"]) == classifier.thresholds

    assert main(arguments) == 2
    assert "--overwrite" in capsys.readouterr().err


class ExportMismatch(nn.Module):
    def forward(self, x):
        return x.flatten(1) + torch.compiler.is_compiling()


def test_export_that_disagrees_writes_nothing(tmp_path):
    task, preprocessing = Task(["a", "b", "c"], [1] * 3, True), Preprocessing((1, 1), [0], [1])
    with pytest.raises(InputError, match="differ from PyTorch"):
        export_onnx(Classifier(ExportMismatch(), task, preprocessing), tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []
