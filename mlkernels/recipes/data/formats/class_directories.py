"""Single-label data with one directory for each class."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlkernels.recipes.data.annotations import Annotations, DataFormat, NoLabelsError, ReadOptions
from mlkernels.recipes.data.duplicates import find_duplicate_groups
from mlkernels.recipes.data.files import (
    contains_images,
    is_image_name,
    iter_files,
    list_subdirectories,
)


def detect_class_directories(root: Path) -> list[Path]:
    """Return `[root]` if a subdirectory has images."""
    return [root] if any(map(contains_images, list_subdirectories(root))) else []


def read_class_directories(root: Path, options: ReadOptions) -> Iterator[Annotations]:
    """Label each image under `root/<class>/`. With `multi_label`, identical files are merged."""
    annotations = Annotations(str(root), multi_label=False)
    for directory in list_subdirectories(root):
        for path in filter(is_image_name, iter_files(directory)):
            annotations.add_label(len(annotations.paths), directory.name)
            annotations.paths.append(path)
    if not annotations.paths:
        raise NoLabelsError(f"{root} contains no class directories with images")
    annotations.sort_classes()
    if options.multi_label:
        annotations.label_files = annotations.paths  # Each copy holds a label.
        groups = find_duplicate_groups(annotations.paths)
        annotations.select_images(*np.unique(groups, return_inverse=True))
    yield annotations


CLASS_DIRECTORIES = DataFormat(
    "class-directories", detect_class_directories, read_class_directories
)
