import json

import pytest
from PIL import Image
from safetensors.torch import save_file

from examples.partial_labels import main
from mlkernels.__main__ import main as run_command
from tests.recipes.samples import BACKBONE, create_coco, write_coco


def test_known_label_changes_prediction_for_identical_images(tmp_path, capsys):
    """The images carry no information, and cat always occurs with dog."""
    images, run, plot = tmp_path / "images", tmp_path / "run", tmp_path / "attention.png"
    file = write_coco(tmp_path / "train.json", create_coco([[1, 7], [90]] * 16), images)
    save_file(BACKBONE.create().state_dict(), tmp_path / "weights.safetensors")
    options = "--backbone test_convnext --image-size 64 --heads ctran --set ctran.embed_dim=16 "
    options += "--set ctran.num_layers=1 --set ctran.dropout=0 --epochs 200 --lr 1e-2"
    paths = [file, "--images", images, "--weights", tmp_path / "weights.safetensors", "--out", run]
    assert run_command(["compare", *map(str, paths), *options.split()]) == 0
    results = json.loads((run / "results.json").read_bytes())
    assert list(results["heads"]["ctran"]["metrics"]) == ["mAP", "micro-F1", "CF1", "OF1"]
    capsys.readouterr()

    arguments = [str(run / "ctran"), str(images / "0.png"), "--out", str(plot)]
    main([*arguments, "--present", "cat"])
    before, _, after, name = capsys.readouterr().out.splitlines()[0].split()
    assert name == "dog"
    assert float(before) < 0.7 < 0.85 < float(after)
    assert Image.open(plot).format == "PNG"
    with pytest.raises(SystemExit):
        main([*arguments, "--absent", "unicorn"])
    assert "no class 'unicorn'" in capsys.readouterr().err
