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

    def needs_prediction(self, image: Path) -> bool:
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

    def needs_prediction(self, image: Path) -> bool:
        return self._get_pending_sidecar(image) is not None

    def write(self, prediction: Prediction) -> None:
        # Checked again: the sidecar may have been written while this image was being decoded.
        if sidecar := self._get_pending_sidecar(prediction.path):
            write_atomically(sidecar, format_sidecar(prediction.labels, self.class_names).encode())
            self._image_name_by_sidecar[sidecar] = prediction.path.name

    def _get_pending_sidecar(self, image: Path) -> str | None:
        """Return the file to write, or None if `image` is skipped or was given before."""
        sidecar = _locate_sidecar(image)
        if other_name := self._image_name_by_sidecar.get(sidecar):
            if other_name == image.name:
                return None
            raise FileExistsError(f"{sidecar} holds the labels of {other_name}; rename one image")
        if self.overwrite or not os.path.lexists(sidecar):
            return sidecar
        if not self.skip_existing:
            raise FileExistsError(
                f"{sidecar} exists; --overwrite replaces it, and --skip-existing keeps it"
            )
        self._image_name_by_sidecar[sidecar] = image.name
        self.skipped_count += 1
        return None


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
