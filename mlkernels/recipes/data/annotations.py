"""The interface of a data format: its record, the options it takes and the annotations it reads."""

import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlkernels.recipes.data.sparse_labels import NEGATIVE, POSITIVE, SparseLabels
from mlkernels.recipes.errors import InputError


class NoLabelsError(InputError):
    """A source has images but no labels, as a competition's test set does."""


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `load_data` that readers use, and the state that they share.

    Attributes:
        with_boxes: Whether to read bounding boxes too.
        cleanup: Owns the temporary directories that images are extracted to.
        unread: Readers append a description of each column or split that they do not read.
        origins: Readers map each temporary directory to the file that it was extracted from.
    """

    images: Path | None = None
    image_column: str | None = None
    label_columns: Sequence[str] = ()
    label_separator: str | None = None
    unknown_labels: Sequence[str] = ()
    negative_labels: Sequence[str] = ()
    sidecar_suffix: str | None = None
    multi_label: bool = False
    with_boxes: bool = False
    cleanup: ExitStack = field(default_factory=ExitStack)
    unread: list[str] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)


class Box(NamedTuple):
    """A bounding box, in the units of its image's declared size. `area` may be NaN."""

    x_min: float
    y_min: float
    x_max: float
    y_max: float
    iscrowd: bool = False
    area: float = float("nan")


@dataclass
class Annotations:
    """One split, as a reader found it.

    Attributes:
        description: The source, for messages.
        class_names: The declared classes. `add_label` appends to them.
        paths: The image files.
        label_files: The files that were read, apart from the source itself.
        multi_label: Whether the format implies multi-label data, whatever the label counts are.
        has_class_list: Whether the format declares every class, so that no class is a rare tag.
        default_label: The label of an (image, class) pair with no annotation.
        missing_label: The label of a class that is not in `class_names`.
        label_separator: The separator at which label text was split, if it has one.
        image_indices: The image of each annotation.
        class_indices: The class of each annotation.
        labels: The label of each annotation: 1, 0 or -1.
        boxes: The box of each annotation. Empty unless `ReadOptions.with_boxes` is set.
        declared_sizes: The (width, height) that the file states for each image, or `None`.
        has_normalized_boxes: Whether coordinates are fractions of the image size.
    """

    description: str
    class_names: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    label_files: list[str] = field(default_factory=list)
    multi_label: bool = True
    has_class_list: bool = False
    default_label: int = NEGATIVE
    missing_label: int = NEGATIVE
    label_separator: str | None = None
    image_indices: "array[int]" = field(default_factory=lambda: array("i"))
    class_indices: "array[int]" = field(default_factory=lambda: array("i"))
    labels: "array[int]" = field(default_factory=lambda: array("b"))
    boxes: list[Box] = field(default_factory=list)
    declared_sizes: list[tuple[float, float] | None] = field(default_factory=list)
    has_normalized_boxes: bool = False

    def __post_init__(self) -> None:
        self.class_names = list(self.class_names)
        self._index_by_name = {name: index for index, name in enumerate(self.class_names)}

    def add_label(self, image_index: int, class_name: str, label: int = POSITIVE) -> None:
        """Add an annotation. If the classes are not declared, call `sort_classes` at the end."""
        if (class_index := self._index_by_name.get(class_name)) is None:
            normalized = normalize_name(class_name)
            class_index = self._index_by_name.setdefault(normalized, len(self.class_names))
            self._index_by_name[class_name] = class_index
            if class_index == len(self.class_names):
                self.class_names.append(normalized)
        self.image_indices.append(image_index)
        self.class_indices.append(class_index)
        self.labels.append(label)

    def sort_classes(self) -> None:
        """Renumber the classes in alphabetical order, which does not depend on the row order."""
        order = sorted(range(len(self.class_names)), key=self.class_names.__getitem__)
        self.class_names = [self.class_names[index] for index in order]
        self.class_indices = _remap_indices(self.class_indices, np.argsort(order))
        self.__post_init__()

    def select_images(self, indices: np.ndarray, new_indices: np.ndarray) -> None:
        """Keep the images `indices`, and move the annotations of image `i` to `new_indices[i]`."""
        self.paths = [self.paths[index] for index in indices]
        self.image_indices = _remap_indices(self.image_indices, new_indices)

    def to_sparse_labels(self) -> SparseLabels:
        """Return the label of each image and class."""
        shape = len(self.paths), len(self.class_names)
        return SparseLabels.from_pairs(
            self.image_indices, self.class_indices, shape, self.labels, self.default_label
        )


@dataclass(frozen=True)
class DataFormat:
    """A format of labeled images. `formats.FORMATS` is the table of them.

    Attributes:
        name: The value of `--data-format`.
        detect: Returns the sources, files or directories, that label the images of a directory.
        read: Yields the training split of a source, and then its validation split if it has one.
            Raises `NoLabelsError` for a split without labels.
        options: The fields of `ReadOptions` that it uses. Passing another is an error.
        suffixes: The suffixes of its annotation files. Without any, the source is the directory
            of the images, and is considered only if no annotation file is detected.
    """

    name: str
    detect: Callable[[Path], list[Path]]
    read: Callable[[Path, ReadOptions], Iterator[Annotations]]
    options: tuple[str, ...] = ()
    suffixes: tuple[str, ...] = ()


def _remap_indices(indices: "array[int]", mapping: np.ndarray) -> "array[int]":
    return array("i", mapping.astype(np.intc)[np.asarray(indices)].tobytes())


def normalize_name(name: str) -> str:
    """Return a class name in Unicode NFC (macOS file names are NFD), with single spaces."""
    name = " ".join(unicodedata.normalize("NFC", name).replace("\u200b", "").split())
    categories = set(map(unicodedata.category, name))
    if "Cs" in categories:
        raise InputError(f"The class name {name!a} is not valid UTF-8; rename it")
    if "Cc" in categories:
        raise InputError(f"The class name {name!r} contains a control character; rename it")
    return name


def make_unique_names(name_by_id: Mapping[Any, str]) -> dict[Any, str]:
    """Normalize class names, and use the id where a name is empty or not unique."""
    names = {key: normalize_name(name) or str(key) for key, name in name_by_id.items()}
    counts = Counter(names.values())
    return {key: name if counts[name] == 1 else f"{name} ({key})" for key, name in names.items()}


def format_scalar(value: object) -> str:
    """Return an id or label as text, so that 7, 7.0 and "7" are equal."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def parse_size(width: object, height: object) -> tuple[float, float] | None:
    """Return a declared image size, or `None` if it is missing or zero."""
    try:
        size = float(str(width)), float(str(height))
    except ValueError:
        return None
    return size if size[0] > 0 and size[1] > 0 else None
