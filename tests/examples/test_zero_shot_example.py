import pytest
from PIL import Image

from examples.zero_shot import main
from mlkernels import from_class_names
from mlkernels.recipes import Classifier
from tests.recipes.samples import write_image


def test_prints_each_score_and_plots(siglip_directory, tmp_path, capsys):
    image, plot_path, names = write_image(tmp_path / "a.png"), tmp_path / "plot.png", ["cat", "dog"]
    main([str(image), *names, "--backbone", str(siglip_directory), "--out", str(plot_path)])
    actual = {line[5:]: float(line[:4]) for line in capsys.readouterr().out.splitlines()}
    expected = Classifier.from_model(from_class_names(names, siglip_directory)).predict(image)
    assert actual == pytest.approx(dict(zip(names, expected.tolist(), strict=True)), abs=0.005)
    assert Image.open(plot_path).format == "PNG"
