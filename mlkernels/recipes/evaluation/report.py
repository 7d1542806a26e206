"""The results of `mlkernels evaluate`, and their files."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mlkernels.recipes.atomic_files import write_atomically
from mlkernels.recipes.data import LabelledImages
from mlkernels.recipes.data.files import mark_output_directory
from mlkernels.recipes.errors import InputError, format_list
from mlkernels.recipes.evaluation.metrics import ClassMetrics
from mlkernels.recipes.evaluation.mistakes import Mistakes
from mlkernels.recipes.evaluation.pages import write_page
from mlkernels.recipes.evaluation.tables import get_class_columns
from mlkernels.recipes.evaluation.thresholds import PrecisionThresholds
from mlkernels.recipes.inference.directories import validate_output_directory

RESULTS_NAME, REPORT_NAME = "results.json", "report.html"

# What the start of each file contains if `Evaluation.save` wrote it.
_SIGNATURES = {
    RESULTS_NAME: b'"generator": "mlkernels evaluate"',
    REPORT_NAME: b'<meta name="generator" content="mlkernels">',
}
_MAX_LISTED_NAMES = 30


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate_classifier`. Metrics are in percent, or NaN where undefined.

    Attributes:
        metrics: Those of `score`, the calibration error and, for a multi-label model, the
            precision and recall of all predictions together.
        classes: Each of the model's classes, worst first.
        mistakes: The most frequent confusions, and the worst classes' curves and errors.
        images: The scored images, with the model's classes.
        skipped_classes: The data's classes that the model lacks.
        skipped_image_count: The number of single-label images of those classes.
        precision_fit: The fitted thresholds, if a precision was requested.
        get_display_path: Returns an image's name in reports.
        bit_depth: That of 16-bit images.
    """

    metrics: dict[str, float]
    classes: list[ClassMetrics] = field(repr=False)
    mistakes: Mistakes = field(repr=False)
    images: LabelledImages = field(repr=False)
    skipped_classes: list[str]
    skipped_image_count: int
    precision_fit: PrecisionThresholds | None = field(repr=False)
    get_display_path: Callable[[Path], str] = field(repr=False)
    bit_depth: int | None = field(repr=False)

    @property
    def thresholds(self) -> dict[str, float]:
        """The threshold of each class of a multi-label model, by name."""
        return {row.name: row.threshold for row in self.classes if row.threshold is not None}

    @property
    def notes(self) -> list[str]:
        """Sentences on what was not scored, and on what the fitted thresholds assure."""
        images = f", with their {self.skipped_image_count:,} images" * bool(
            self.skipped_image_count
        )
        notes = {
            f"Not scored, because the model lacks these classes{images}": self.skipped_classes,
            "Excluded from means over classes, for lack of positive or negative labels": [
                row.name for row in self.classes if math.isnan(row.average_precision)
            ],
        }
        if (fit := self.precision_fit) is None:
            return _format_notes(notes)
        target = f"{100 * fit.precision:g}% precision"
        few, errors = self._get_names(fit.too_few_positives), self._get_names(fit.too_many_errors)
        notes[f"Too few positives to assure {target} (it takes {fit.min_positives})"] = few
        notes[f"No threshold assures {target}"] = errors
        summary = (
            f"The thresholds are fitted for {target} at {100 * fit.confidence:g}% confidence on "
            "these images, so the precision shown is optimistic."
        )
        if fit.has_shared_bound:
            outcome = f"Those classes reach {target} together, but not each alone."
        else:
            outcome = f"Those classes have no bound, and thresholds of at least {fit.precision:g}."
        return [summary, *_format_notes(notes), *([outcome] if few or errors else [])]

    def save(self, directory: Path | str) -> None:
        """Write `results.json` and `report.html`, replacing only those of another evaluation."""
        directory = Path(directory)
        validate_report_directory(directory)
        if not directory.exists():
            directory.mkdir(parents=True)
            mark_output_directory(directory)
        text = json.dumps(_replace_nan(self._to_dict()), indent=2) + "\n"
        write_atomically(directory / RESULTS_NAME, text.encode())
        write_page(
            directory / REPORT_NAME,
            "report.html",
            self.bit_depth,
            evaluation=self,
            details=self.mistakes.details,
            get_class_columns=get_class_columns,
            get_display_path=self.get_display_path,
        )

    def _get_names(self, class_indices: Sequence[int]) -> list[str]:
        return [self.images.class_names[index] for index in class_indices]

    def _to_dict(self) -> dict[str, Any]:
        document = {
            "generator": "mlkernels evaluate",
            "image_count": len(self.images),
            "metrics": self.metrics,
            "classes": [
                asdict(row) | {"precision": row.precision, "recall": row.recall}
                for row in self.classes
            ],
            "confusions": [confusion._asdict() for confusion in self.mistakes.confusions],
            "skipped_classes": self.skipped_classes,
            "skipped_image_count": self.skipped_image_count,
        }
        if fit := self.precision_fit:
            document["precision_fit"] = {
                "precision": fit.precision,
                "confidence": fit.confidence,
                "too_few_positives": self._get_names(fit.too_few_positives),
                "too_many_errors": self._get_names(fit.too_many_errors),
                "has_shared_bound": fit.has_shared_bound,
            }
        return document


def validate_report_directory(directory: Path) -> None:
    """Raise `InputError` if `Evaluation.save` would fail, or replace a file it did not write."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file; expected a directory")
    validate_output_directory(directory)
    for name, signature in _SIGNATURES.items():
        if (directory / name).exists():
            with (directory / name).open("rb") as file:
                if signature not in file.read(256):
                    raise InputError(
                        f"{directory / name} is not from `mlkernels evaluate`, and is never "
                        "replaced; choose another directory"
                    )


def _format_notes(names_by_reason: dict[str, list[str]]) -> list[str]:
    return [
        f"{reason}: {format_list(names, _MAX_LISTED_NAMES)}."
        for reason, names in names_by_reason.items()
        if names
    ]


def _replace_nan(value: Any) -> Any:
    """Replace NaN, which JSON lacks, with None in nested dicts and lists."""
    if isinstance(value, dict):
        return {key: _replace_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_nan(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
