import json
import shutil
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from mlkernels.__main__ import main
from mlkernels.recipes import demo, get_head_names, load_classifier
from mlkernels.recipes.training.output_layers import rescale_logits
from tests.recipes.samples import write_class_directories


def load_results(directory):
    return json.loads((directory / "results.json").read_bytes())["heads"]


def load_uncalibrated_weights(directory):
    """The temperature's fit stops at a relative error of 1e-3, which would hide any smaller one."""
    classifier = load_classifier(directory)
    scale = torch.full([3], 1 / classifier.training_summary["calibration"]["scale"])
    rescale_logits(classifier.model.get_classifier(), scale, torch.zeros(3))
    return classifier.model.state_dict()


def test_help_lists_the_heads(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["compare", "--help"])
    assert ",".join(get_head_names()) in "".join(capsys.readouterr().out.split())


def test_demo_exceeds_chance(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo.write_scenes, "__defaults__", (400, 100))
    monkeypatch.setattr(demo.pretrain_backbone, "__defaults__", (3,))
    options = "--epochs 3 --lr 0.01 --set ml-decoder.embed_dim=32 --set ml-decoder.ffn_dim=32"
    options += " --max-folds 1"
    assert main(["compare", *options.split(), "--out", str(tmp_path / "run")]) == 0

    linear, decoder = (head["metrics"]["mAP"] for head in load_results(tmp_path / "run").values())
    assert min(linear, decoder) > 60  # Chance is 30.
    assert f"mAP {linear:.1f} {decoder:.1f}" in " ".join(capsys.readouterr().out.split())
    classifier = load_classifier(tmp_path / "run" / "ml-decoder")
    assert classifier.model.fc.weight.shape == (10, 32)


def test_two_processes_train_the_same_head_as_one(tmp_path, backbone_options):
    archive = shutil.make_archive(
        tmp_path / "data", "zip", write_class_directories(tmp_path / "data", 9)
    )
    # Of 22 images, batches of 3 are shared unevenly; trials also have batches of 2.
    arguments = [
        "compare",
        archive,
        *backbone_options,
        "--heads",
        "linear,ace",
        "--batch-size",
        "3",
    ]
    arguments += ["--epochs", "2", "--set", "ace.embed_dim=8", "--out", str(tmp_path / "run")]
    assert main(arguments) == 0
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--standalone", "-m", "mlkernels"]
    output = subprocess.check_output([sys.executable, "-m", *torchrun, *arguments], text=True)

    assert output.count("top-1") == 1
    one, two = runs = sorted(tmp_path.glob("run*"))
    for head in ("linear", "ace"):  # ACE's loss weights the shards itself.
        assert_close(*(load_uncalibrated_weights(run / head) for run in runs))
        assert load_results(two)[head]["losses"] == pytest.approx(
            load_results(one)[head]["losses"], 1e-4
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "nowhere does not exist"),
        ("broken.zip", "broken.zip"),
        ("data --heads mlp", "no head 'mlp'. The heads are "),
        ("data --set linear.width=3", "linear has no option 'width'"),
        ("data --set ml-decoder.learn_queries=no", "learn_queries must be bool, got 'no'"),
        ("data --heads linear --set stock.a=1", "stock, which is not among --heads"),
        ("data --backbone resnet0", "Cannot create the backbone resnet0"),
        ("data --backbone test_resnet --weights absent", "absent does not exist"),
        ("data --backbone test_resnet --weights broken.zip", "Cannot create the backbone"),
        ("data --weights absent", "--weights needs --backbone"),
        ("data --device gpu", "--device must be cpu"),
        ("data --device cuda:99", "not available"),
        ("--val data", "--val needs DATA"),
    ],
)
def test_input_error_message(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_class_directories(tmp_path / "data", 5)
    (tmp_path / "broken.zip").write_text("broken")
    assert main(["compare", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("arguments", ["--epochs 0", "--lr nan", "--workers -1", "--set embed_dim"])
def test_invalid_option_value_exits(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", *arguments.split()])
    assert f"argument {arguments.split()[0]}" in capsys.readouterr().err
