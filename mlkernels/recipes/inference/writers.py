"""The output formats of `mlkernels predict`."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from mlkernels.recipes.data import format_sidecar, get_sidecar_path
from mlkernels.recipes.data.readers.label_text import join_labels
from mlkernels.recipes.data.readers.sidecars import find_sidecar
from mlkernels.recipes.inference.classifier import Prediction

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


class Writer:
    """Writes predictions one at a time.

    Args:
        stream: The text stream to write to.
        class_names: The model's class names.
        overwrite: Whether existing files may be replaced.
    """

    def __init__(self, stream: TextIO, class_names: Sequence[str], overwrite: bool) -> None:
        self.stream, self.class_names, self.overwrite = stream, class_names, overwrite
        self.start()

    def start(self) -> None:
        """Write the header, if the format has one."""

    def write(self, prediction: Prediction) -> None:
        """Write one image's `prediction`."""
        raise NotImplementedError


class TableWriter(Writer):
    """A line for each image: the path, then each label with its probability."""

    def write(self, prediction: Prediction) -> None:
        labels = ", ".join(f"{name} {prediction.scores[name]:.2f}" for name in prediction.labels)
        print(escape_unprintable(f"{prediction.path}  {labels or '(no label)'}"), file=self.stream)


class CsvWriter(Writer):
    """The columns `path` and `labels`, then each class's probability."""

    def start(self) -> None:
        self._writer = csv.writer(self.stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        self._writer.writerow(["path", "labels", *map(_escape_formula, self.class_names)])

    def write(self, prediction: Prediction) -> None:
        cells = map(_escape_formula, (str(prediction.path), join_labels(prediction.labels)))
        self._writer.writerow([*cells, *prediction.scores.values()])


class JsonlWriter(Writer):
    """A JSON object for each image, with `path`, `labels` and every class's `scores`."""

    def write(self, prediction: Prediction) -> None:
        record = prediction._asdict() | {"path": str(prediction.path)}
        print(json.dumps(record), file=self.stream)


class SidecarWriter(Writer):
    """A `.txt` file of labels beside each image."""

    def start(self) -> None:
        self._image_by_sidecar: dict[Path, Path] = {}

    def write(self, prediction: Prediction) -> None:
        image = prediction.path.parent.resolve() / prediction.path.name
        # A new photo.txt would take precedence over an existing photo.jpg.txt.
        sidecar = Path(find_sidecar(str(image)) or get_sidecar_path(image))
        if (first_image := self._image_by_sidecar.setdefault(sidecar, image)) != image:
            raise FileExistsError(f"{sidecar} already holds the labels of {first_image.name}")
        text = format_sidecar(prediction.labels)
        try:
            with sidecar.open("w" if self.overwrite else "x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            raise FileExistsError(f"{sidecar} exists; --overwrite replaces it") from None


WRITERS: dict[str, type[Writer]] = {
    "table": TableWriter,
    "csv": CsvWriter,
    "jsonl": JsonlWriter,
    "txt": SidecarWriter,
}


def escape_unprintable(text: str) -> str:
    """Replace the control characters and surrogates in `text` with backslash escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_PREFIXES) else text
