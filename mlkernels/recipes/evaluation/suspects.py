"""The ranking of suspect labels, and its files."""

import csv
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from mlkernels.recipes.atomic_files import write_atomically
from mlkernels.recipes.data import LabelledImages, Labels
from mlkernels.recipes.data.formats.table.files import AUDIT_COLUMNS
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.evaluation.blocks import ClassBlock, compute_argmax, iter_labeled_blocks
from mlkernels.recipes.evaluation.calibration import fit_calibration
from mlkernels.recipes.evaluation.logit_file import Logits
from mlkernels.recipes.evaluation.noisy_calibration import fit_noisy_calibration
from mlkernels.recipes.evaluation.pages import write_page
from mlkernels.recipes.inference.directories import validate_output_directory
from mlkernels.recipes.inference.writers import escape_formula

DEFAULT_LIMIT = 100_000

_MAX_THUMBNAILS = 300


class Suspect(NamedTuple):
    """A label that the out-of-fold prediction contradicts.

    Attributes:
        path: The image file.
        class_name: The class; in single-label data, the image's own.
        label: 1 if the image is labeled with the class, and otherwise 0.
        probability: The predicted probability of the class.
        predicted_class: In single-label data, the most probable class.
    """

    path: Path
    class_name: str
    label: int
    probability: float
    predicted_class: str | None


@dataclass(frozen=True)
class Audit:
    """The result of `audit_labels`.

    Attributes:
        suspects: The most likely error first.
        multi_label: Whether the data is multi-label.
        get_display_path: Returns an image's name in the files.
        bit_depth: That of 16-bit images.
    """

    suspects: list[Suspect]
    multi_label: bool
    get_display_path: Callable[[Path], str] = field(repr=False)
    bit_depth: int | None = field(repr=False)

    @property
    def instructions(self) -> str:
        """How to correct the labels through the CSV file."""
        edit = "label" if self.multi_label else "class (label 0 drops the image)"
        return f"In the CSV file, edit each wrong {edit}, then pass the file as --corrections."

    def save(self, path: Path | str, *, overwrite: bool = False) -> None:
        """Write the CSV file `path`, and beside it an HTML page of the first thumbnails.

        Args:
            path: The CSV file.
            overwrite: Replace existing files. Otherwise that is an error.
        """
        path = Path(path)
        validate_audit_path(path, overwrite)
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = csv.writer(text := io.StringIO())
        writer.writerow(AUDIT_COLUMNS)
        for image_path, class_name, label, probability, _ in self.suspects:
            cells = map(escape_formula, (self.get_display_path(image_path), class_name))
            writer.writerow([*cells, label, f"{probability:.6g}"])
        write_atomically(path, text.getvalue().encode(errors="surrogateescape"))
        shown = self.suspects[:_MAX_THUMBNAILS]
        write_page(get_page_path(path), "audit.html", self.bit_depth, audit=self, suspects=shown)


def get_page_path(csv_path: Path) -> Path:
    """Return the path of the page beside `csv_path`."""
    return csv_path.with_suffix(".html")


def validate_audit_path(path: Path, overwrite: bool) -> None:
    """Raise `InputError` if `Audit.save` would fail, or replace a file without `overwrite`."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"The output path must end in .csv, got {path}")
    for file in (path, get_page_path(path)):
        if file.is_dir():
            raise InputError(f"{file} is a directory; expected a file")
        if file.exists() and not overwrite:  # It may hold the user's corrections.
            raise InputError(f"{file} exists; --overwrite replaces it")
    validate_output_directory(path.parent)


def rank_suspects(
    logits: Logits,
    images: LabelledImages,
    limit: int = DEFAULT_LIMIT,
    rare_classes: np.ndarray | None = None,
) -> list[Suspect]:
    """Calibrate out-of-fold `logits`, and rank the labels that they contradict.

    Args:
        logits: `[n, N]`, finite.
        images: The `n` images and their labels.
        limit: The maximum number of suspects.
        rare_classes: bool `[N]`: the classes whose positive labels are skipped.

    Returns:
        The known labels with a probability below 0.5, the least probable first.
    """
    # Each suspect's log-odds of its own label, and its (class index, image index, label).
    margins, entries = np.empty(0), np.empty((0, 3), np.int64)
    for block in _iter_calibrated_blocks(logits, images.labels):
        is_positive = block.labels == 1
        block_margins = np.where(is_positive, block.logits, -block.logits)
        mask = (block.labels == 0) & images.multi_label
        mask |= is_positive & (True if rare_classes is None else ~rare_classes[block.classes, None])
        mask &= block_margins < (margins[-1] if len(margins) == limit else 0)
        rows, image_indices = mask.nonzero()
        block_entries = np.c_[rows + block.classes.start, image_indices, block.labels[mask]]
        margins, entries = np.r_[margins, block_margins[mask]], np.r_[entries, block_entries]
        order = margins.argsort(stable=True)[:limit]
        margins, entries = margins[order], entries[order]

    names = images.class_names
    predictions = None if images.multi_label else compute_argmax(logits).tolist()
    return [
        Suspect(
            images.paths[image_index],
            names[class_index],
            label,
            float(expit(margin if label else -margin)),
            None if predictions is None else names[predictions[image_index]],
        )
        for margin, (class_index, image_index, label) in zip(margins, entries.tolist(), strict=True)
    ]


def _iter_calibrated_blocks(logits: Logits, labels: Labels) -> Iterator[ClassBlock]:
    if labels.ndim == 1:
        yield from iter_labeled_blocks(logits, labels, fit_calibration(logits, labels).scale)
        return
    scales, biases = (v[:, None].astype(np.float32) for v in fit_noisy_calibration(logits, labels))
    for block in iter_labeled_blocks(logits, labels):
        yield block._replace(logits=scales[block.classes] * block.logits + biases[block.classes])
