"""The output formats of `mlkernels predict`."""

import csv
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from mlkernels.recipes.atomic_files import write_atomically
from mlkernels.recipes.data import format_sidecar, get_sidecar_path
from mlkernels.recipes.data.label_text import find_sidecar, join_labels
from mlkernels.recipes.inference.predictor import Prediction

# With leading apostrophes too, so that removing one apostrophe is the exact inverse.
_FORMULA = re.compile(r"'* *[=+\-@\t\r\n]")


class Writer(ABC):
    """Writes predictions one at a time."""

    def reserve(self, image: Path) -> bool:
        """Return whether `image` needs a prediction. Raise `OSError` if it cannot be written."""
        return True

    @abstractmethod
    def write(self, prediction: Prediction) -> None:
        """Write one image's `prediction`."""


class StreamWriter(Writer):
    """Prints predictions of `class_names` to `stream`."""

    def __init__(self, stream: TextIO, class_names: Sequence[str]) -> None:
        self.stream, self.class_names = stream, class_names


class TableWriter(StreamWriter):
    """A line for each image: the path, then each label with its probability."""

    def write(self, prediction: Prediction) -> None:
        pairs = zip(
            prediction.labels, prediction.probabilities[prediction.label_indices], strict=True
        )
        labels = ", ".join(f"{name} {probability:.2f}" for name, probability in pairs)
        print(escape_unprintable(f"{prediction.path}  {labels or '(no label)'}"), file=self.stream)


class CsvWriter(StreamWriter):
    """The columns `path` and `labels`, then each class's probability."""

    def __init__(self, stream: TextIO, class_names: Sequence[str]) -> None:
        super().__init__(stream, class_names)
        self._writer = csv.writer(self.stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        self._writer.writerow(["path", "labels", *map(escape_formula, self.class_names)])

    def write(self, prediction: Prediction) -> None:
        cells = map(escape_formula, (str(prediction.path), join_labels(prediction.labels)))
        self._writer.writerow([*cells, *prediction.probabilities.tolist()])


class JsonlWriter(StreamWriter):
    """A JSON object for each image, with `path`, `labels` and every class's `scores`."""

    def write(self, prediction: Prediction) -> None:
        path, labels, scores = prediction
        record = {"path": str(path), "labels": labels, "scores": scores}
        print(json.dumps(record), file=self.stream)


STREAM_WRITERS: dict[str, type[StreamWriter]] = {
    "table": TableWriter,
    "csv": CsvWriter,
    "jsonl": JsonlWriter,
}


class SidecarWriter(Writer):
    """Atomically writes a `.txt` file of labels beside each image.

    Args:
        class_names: The model's class names.
        overwrite: Replace an existing sidecar. By default that is an error.
        skip_existing: Skip an image that has a sidecar.

    Attributes:
        skipped_count: The number of images skipped so far.
    """

    def __init__(
        self, class_names: Sequence[str], *, overwrite: bool = False, skip_existing: bool = False
    ) -> None:
        self.class_names = tuple(class_names)
        self.overwrite, self.skip_existing = overwrite, skip_existing
        self.skipped_count = 0
        self._image_name_by_sidecar: dict[str, str] = {}

    def reserve(self, image: Path) -> bool:
        sidecar = _locate_sidecar(image)
        other_name = self._image_name_by_sidecar.get(sidecar)
        if other_name == image.name:  # The arguments name this file twice.
            return False
        if other_name:
            raise FileExistsError(f"{sidecar} is for the labels of {other_name}; rename one image")
        self._image_name_by_sidecar[sidecar] = image.name
        if self.skip_existing and os.path.isfile(sidecar):
            self.skipped_count += 1
            return False
        self._check_replaceable(sidecar)
        return True

    def write(self, prediction: Prediction) -> None:
        sidecar = _locate_sidecar(prediction.path)
        self._check_replaceable(sidecar)  # It may have appeared since `reserve`.
        write_atomically(sidecar, format_sidecar(prediction.labels, self.class_names).encode())

    def _check_replaceable(self, sidecar: str) -> None:
        if not self.overwrite and os.path.lexists(sidecar):
            raise FileExistsError(
                f"{sidecar} exists; --overwrite replaces it, and --skip-existing keeps it"
            )


def _locate_sidecar(image: Path) -> str:
    image = image.parent.resolve() / image.name
    # A new photo.txt would take precedence over an existing photo.jpg.txt.
    return find_sidecar(str(image)) or str(get_sidecar_path(image))


def escape_unprintable(text: str) -> str:
    """Replace the control characters and surrogates in `text` with backslash escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return f"'{text}" if _FORMULA.match(text) else text
