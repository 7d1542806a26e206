import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

from examples.onnx_serving import Tagger
from mlkernels.__main__ import main
from mlkernels.recipes import (
    Classifier,
    InputError,
    Preprocessing,
    Task,
    load_classifier,
    load_data,
    load_predictor,
)
from mlkernels.recipes.inference import quantization
from mlkernels.recipes.inference.export import export_onnx
from tests.recipes.samples import COLORS, write_class_directories


@pytest.fixture(scope="module")
def onnx_path(tagger_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    assert main(["export", str(tagger_directory), "--out", str(path)]) == 0
    return path


@pytest.fixture
def run_quantize(tagger_directory, onnx_path, tmp_path, monkeypatch, capsys):
    """Runs `export --quantize` on a copy of the model, reusing its float32 export."""
    monkeypatch.setattr(quantization, "export_onnx", lambda _, path: shutil.copy(onnx_path, path))
    directory = shutil.copytree(tagger_directory, tmp_path / "model")

    def run(*arguments):
        return main(["export", str(directory), "--quantize", *arguments]), *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A file for each step of preprocessing: reduction, rotation, transparency and 16 bits."""
    directory, exif = tmp_path_factory.mktemp("photos"), Image.Exif()
    exif[0x0112] = 6
    noise = np.random.default_rng(0).integers(0, 255, (6, 8, 4), np.uint8)
    image = Image.fromarray(noise).resize((1200, 900))
    image.convert("RGB").save(directory / "rotated.jpg", exif=exif)
    image.save(directory / "transparent.png", compress_level=0)
    image.convert("RGB").resize((90, 70)).quantize().save(directory / "palette.gif")
    Image.fromarray(noise[..., 0].astype(np.uint16) << 8).save(directory / "16-bit.tif")
    return sorted(directory.iterdir())


def test_onnx_file_predicts_as_its_directory(tagger_directory, onnx_path, photos):
    expected = load_classifier(tagger_directory).tag(photos)
    for actual, prediction in zip(load_predictor(onnx_path).tag(photos), expected, strict=True):
        assert actual.labels == prediction.labels
        assert actual.scores == pytest.approx(prediction.scores, abs=1e-4)


def test_serving_example_agrees_with_predict(tagger_directory, onnx_path, photos, capsys):
    main(["predict", str(tagger_directory), *map(str, photos), "--format", "jsonl"])
    records = map(json.loads, capsys.readouterr().out.splitlines())
    tagger, classifier = Tagger(onnx_path), load_classifier(tagger_directory)
    for path, record in zip(photos, records, strict=True):
        np.testing.assert_array_equal(tagger.read_pixels(path), classifier.pixels(path))
        expected = {name: record["scores"][name] for name in record["labels"]}
        assert tagger.tag(path) == pytest.approx(expected, abs=1e-4)


def test_predict_with_an_onnx_file_imports_no_torch(onnx_path, photos):
    source = """
import sys
sys.modules.update(dict.fromkeys(["torch", "timm", "scipy", "matplotlib", "pyarrow"]))
from mlkernels.__main__ import main
sys.exit(main(sys.argv[1:]))
"""
    command = [sys.executable, "-c", source, "predict", onnx_path, photos[0]]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, photos[0].name in result.stdout) == (0, True), result.stderr


def test_export_is_one_file_without_local_paths(onnx_path):
    assert list(onnx_path.parent.iterdir()) == [onnx_path]
    for text in (Path(torch.__file__).parent, Path(__file__).parents[2], onnx_path.parent, '.py"'):
        assert str(text).encode() not in onnx_path.read_bytes()


def test_file_with_only_size_mean_and_std_keeps_full_decoding(onnx_path, tmp_path):
    model, config = onnx.load(onnx_path), {"size": [64, 64], "mean": [0] * 3, "std": [1] * 3}
    metadata = {item.key: item.value for item in model.metadata_props}
    metadata["preprocessing"] = json.dumps(config | {"resample": "bicubic"})
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, tmp_path / "a.onnx")
    expected = Preprocessing(**config, bit_depth=16, reduced_decoding=False)
    assert load_predictor(tmp_path / "a.onnx").preprocessing == expected

    onnx.helper.set_model_props(model, {})
    onnx.save(model, tmp_path / "a.onnx")
    with pytest.raises(InputError, match="lacks the metadata"):
        load_predictor(tmp_path / "a.onnx")


def test_quantized_model_is_smaller_and_independent_of_the_batch(
    run_quantize, tagger_directory, onnx_path, tmp_path
):
    data = tagger_directory.parent / "data"
    status, output, _ = run_quantize("--data", str(data / "labels.csv"))
    path, images = tmp_path / "model/model.int8.onnx", sorted(data.glob("*.png"))[:8]
    assert (status, "mAP is 100.00 in float32" in output) == (0, True)
    assert path.stat().st_size < 0.7 * onnx_path.stat().st_size
    assert str(tmp_path).encode() not in path.read_bytes()
    predictor = load_predictor(path)
    actual, expected = list(predictor.tag(images)), load_predictor(onnx_path).tag(images)
    assert [set(p.labels) for p in actual] == [set(p.labels) for p in expected]
    assert next(predictor.tag(images[3:4])).scores == actual[3].scores


def test_excessive_loss_writes_nothing(run_quantize, tagger_directory, tmp_path, monkeypatch):
    def write_inverted_model(float_path, path, *_):
        model = onnx.load(float_path)
        model.graph.node[-1].op_type = "Neg"
        onnx.save(model, path)

    monkeypatch.setattr(quantization, "_quantize", write_inverted_model)
    expected_paths = set(tmp_path.rglob("*"))
    status, _, errors = run_quantize("--data", str(tagger_directory.parent / "data/labels.csv"))
    assert (status, "exceeds --max-loss 1" in errors) == (2, True)
    assert set(tmp_path.rglob("*")) == expected_paths


def test_convolutional_backbone_is_quantized_with_data(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].load_state_dict({"weight": torch.eye(3)[..., None, None], "bias": torch.zeros(3)})
    task, preprocessing = Task([*COLORS], [1] * 3, False), Preprocessing((8, 8), [0] * 3, [1] * 3)
    data, path = load_data(write_class_directories(tmp_path / "data")), tmp_path / "a.onnx"
    change = quantization.export_quantized(Classifier(model, task, preprocessing), path, data)
    assert change == quantization.AccuracyChange("top-1", 100, 100)
    assert onnx.TensorProto.INT8 in {t.data_type for t in onnx.load(path).graph.initializer}


def test_matmul_with_an_outlier_token_stays_in_float32(tmp_path):
    """Both matmuls see the same tokens, but one has its first token scaled by 1,000."""
    weight = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
    gain = np.float32([[1000]] + [[1]] * 7)
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        model (float[1, 3, 8, 8] pixels) => (float[1, 3, 8, 8] y) {
            scaled = Mul(pixels, gain)
            [ordinary] a = MatMul(pixels, weight)
            [outlier] b = MatMul(scaled, weight)
            y = Add(a, b)
        }
    """)
    model.graph.initializer.extend(
        map(onnx.numpy_helper.from_array, (weight, gain), ("weight", "gain"))
    )
    onnx.save(model, tmp_path / "a.onnx")
    preprocessing = Preprocessing((8, 8), [0.5] * 3, [0.5] * 3)
    quantization._quantize(tmp_path / "a.onnx", tmp_path / "b.onnx", [], preprocessing)
    nodes = onnx.load(tmp_path / "b.onnx").graph.node
    assert [node.name for node in nodes if node.op_type == "MatMul"] == ["outlier"]
    assert "MatMulInteger" in {node.op_type for node in nodes}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", "MODEL", "--out", "FILE"], "--overwrite"),
        (["export", "MODEL", "--data", "."], "--data needs --quantize"),
        (["export", "MODEL", "--quantize", "--max-loss", "0"], "--max-loss needs --data"),
        (["export", "FILE"], "must be the model's directory"),
        (["predict", "FILE", ".", "--attention", "plots"], "not an ONNX file"),
        (["predict", "FILE", ".", "--device", "cuda"], "runs on the CPU"),
        (["predict", "absent.onnx", "."], "absent.onnx does not exist"),
    ],
)
def test_invalid_arguments_are_reported(tagger_directory, onnx_path, capsys, arguments, message):
    paths = {"MODEL": str(tagger_directory), "FILE": str(onnx_path)}
    assert main([paths.get(argument, argument) for argument in arguments]) == 2
    assert message in capsys.readouterr().err


class ExportMismatch(nn.Module):
    def forward(self, x):
        return x.flatten(1) + torch.compiler.is_compiling()


def test_export_that_disagrees_writes_nothing(tmp_path):
    task, preprocessing = Task(["a", "b", "c"], [1] * 3, True), Preprocessing((1, 1), [0], [1])
    with pytest.raises(InputError, match="differ from PyTorch"):
        export_onnx(Classifier(ExportMismatch(), task, preprocessing), tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []
