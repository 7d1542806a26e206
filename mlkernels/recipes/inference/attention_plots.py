"""The plots of `mlkernels predict --attention`."""

import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from mlkernels import viz
from mlkernels.recipes.data import mark_output_directory
from mlkernels.recipes.distributed import parse_device
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.images import Preprocessing, read_image
from mlkernels.recipes.inference.classifier import load_classifier
from mlkernels.recipes.inference.predictor import Prediction

_MAX_ATTENTION_MAPS = 8


class AttentionPlotter:
    """Plots the attention of `model` in `directory`. An inference copy has no attention maps."""

    def __init__(self, model: Path | str, device: str | None, directory: Path) -> None:
        self.device, self.directory = parse_device(device), directory
        self.model = module = cast(Any, load_classifier(model, self.device).model)
        if not hasattr(module.get_classifier(), "class_attention"):
            raise InputError("--attention needs a model with a linear, ml-decoder or ctran head")
        with suppress(FileExistsError):  # An existing directory may hold the user's own images.
            directory.mkdir(parents=True)
            mark_output_directory(directory)

    def write(self, prediction: Prediction, preprocessing: Preprocessing) -> None:
        """Write `<stem>.attention.png`, numbered if it exists, so that no file is replaced."""
        min_size, bit_depth = preprocessing.min_decoded_size, preprocessing.bit_depth
        image = read_image(prediction.path, min_size=min_size, bit_depth=bit_depth)
        figure = viz.class_attention(
            self.model,
            preprocessing(image).to(self.device),
            prediction.labels[:_MAX_ATTENTION_MAPS],
            class_names=prediction.class_names,
            image=image,
        )
        for suffix in itertools.chain([""], (f"-{number}" for number in itertools.count(2))):
            path = self.directory / f"{prediction.path.stem}{suffix}.attention.png"
            with suppress(FileExistsError), path.open("xb") as file:
                figure.savefig(file, format="png")
                return
