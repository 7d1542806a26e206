"""Multi-label data with a text file of tags beside each image."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlkernels.recipes.data.annotations import Annotations, DataFormat, NoLabelsError, ReadOptions
from mlkernels.recipes.data.files import is_image_name, iter_files, match_sidecars, read_text
from mlkernels.recipes.data.label_text import parse_separator, select_separator, split_labels
from mlkernels.recipes.errors import InputError, format_list

logger = logging.getLogger(__name__)

SIDECAR_SUFFIXES = (".txt", ".caption")


def detect_sidecars(root: Path) -> list[Path]:
    """Return `[root]` if an image under it has a sidecar."""
    return [root] if any(paths for _, paths in _iter_sidecars(root, SIDECAR_SUFFIXES)) else []


def read_sidecars(root: Path, options: ReadOptions) -> Iterator[Annotations]:
    """Read the sidecars under `root`. An empty sidecar means that the image has no class."""
    annotations = Annotations(str(root))
    unlabeled: list[str] = []
    suffix = options.sidecar_suffix and "." + options.sidecar_suffix.lstrip(".").lower()
    for image_path, sidecars in _iter_sidecars(root, [suffix] if suffix else SIDECAR_SUFFIXES):
        if len(sidecars) > 1 and not suffix:
            raise InputError(
                f"{image_path} has the sidecars {format_list(sidecars)}; pass --sidecar-suffix"
            )
        (annotations.paths if sidecars else unlabeled).append(image_path)
        annotations.label_files += sidecars[:1]
    texts = [read_text(path).strip() for path in annotations.label_files]
    if not any(texts):
        raise NoLabelsError(f"{root} contains no image with labels in a sidecar")
    if unlabeled:
        logger.warning("Skipped, as they have no sidecar: %s", format_list(unlabeled))

    if options.label_separator is None:
        annotations.label_separator = select_separator(texts, f"The text in {root}", None)
    else:
        annotations.label_separator = parse_separator(options.label_separator)
    for image_index, text in enumerate(texts):
        for name in split_labels(text, annotations.label_separator):
            annotations.add_label(image_index, name)
    annotations.sort_classes()
    yield annotations


def _iter_sidecars(root: Path, suffixes: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    paths = list(iter_files(root))
    return match_sidecars(filter(is_image_name, paths), paths, suffixes)


SIDECARS = DataFormat(
    "sidecars", detect_sidecars, read_sidecars, ("label_separator", "sidecar_suffix")
)
