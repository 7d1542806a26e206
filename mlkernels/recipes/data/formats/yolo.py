"""YOLO: a text file of `class x y width height` lines for each image."""

import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from mlkernels.recipes.data.annotations import (
    Annotations,
    Box,
    DataFormat,
    NoLabelsError,
    ReadOptions,
    make_unique_names,
)
from mlkernels.recipes.data.files import (
    contains_images,
    is_image_name,
    iter_files,
    list_files,
    list_subdirectories,
    read_prefix,
    read_text,
)
from mlkernels.recipes.data.image_paths import resolve_image_paths
from mlkernels.recipes.data.split_names import get_split, select_validation_split
from mlkernels.recipes.errors import InputError, format_list

logger = logging.getLogger(__name__)

_YAML_SUFFIXES = (".yaml", ".yml")
_MAX_CLASS_COUNT = 1_000_000
_LABEL_LINE = re.compile(r"\s*\d+(\.0*)?(\s+-?[01](\.\d*)?([eE]-?\d+)?|\s+[\d.]+[eE]-\d+){4}(\s|$)")
_CLASSES_KEY = re.compile(r"""^["']?(names|nc)["']?\s*:""", re.MULTILINE)


def detect_yolo(root: Path) -> list[Path]:
    """Return the YAML files that define classes, or else the class list of YOLO label files."""
    configs = list_files(root, *_YAML_SUFFIXES)
    if configs := [path for path in configs if _CLASSES_KEY.search(read_prefix(path))]:
        return configs
    class_lists = [*list_files(root, ".names"), root / "classes.txt", root / "labels/classes.txt"]
    if class_lists := [path for path in class_lists if path.is_file()]:
        return class_lists[:1] if _has_label_file(iter_files(root)) else []
    labels = iter_files(root / "labels") if (root / "labels").is_dir() else []
    # The reader reports that the class list is missing.
    has_labels = _has_label_file(labels) or _has_label_file(iter_files(root, max_depth=0))
    return [root / "classes.txt"] if has_labels else []


def _has_label_file(paths: Iterable[str]) -> bool:
    texts = filter(None, (read_prefix(path) for path in paths if path.endswith(".txt")))
    return any(_LABEL_LINE.match(text) and "." in text for text in itertools.islice(texts, 20))


def read_yolo(path: Path, options: ReadOptions) -> Iterator[Annotations]:
    """Read the data set of a `data.yaml` or a class list. An image without a file has no class."""
    root = path.parent.parent if path.parent.name == "labels" else path.parent
    if not path.is_file():
        raise InputError(
            f"{root} has YOLO label files but no class names; pass its data.yaml (UTF-8, with "
            "names: or nc:) as DATA, or add a classes.txt with one name on each line"
        )
    is_yaml = path.suffix.lower() in _YAML_SUFFIXES
    config = _read_config(path) if is_yaml else {"names": read_text(path).rstrip().splitlines()}
    names = _parse_class_names(config, path)
    for entries in _iter_splits(root, config, path, options):
        annotations = Annotations(
            format_list(entries),
            list(names.values()),
            [image_path for entry in entries for image_path in _list_images(entry, options)],
            label_files=list(map(str, entries)),
            has_class_list=True,
            has_normalized_boxes=True,
        )
        _read_labels(annotations, names, options.with_boxes, "kpt_shape" in config)
        yield annotations


def _read_config(path: Path) -> dict[str, Any]:
    try:
        # BaseLoader keeps every scalar a string, so that the class `no` is not False.
        config = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} must be a mapping with the keys train, val and names")
    return {key: value for key, value in config.items() if value not in ("", "null", "~")}


def _parse_class_names(config: dict[str, Any], path: Path) -> dict[float, str]:
    names, count = config.get("names"), config.get("nc")
    if names is None and isinstance(count, str) and count.isdecimal():
        if float(count) > _MAX_CLASS_COUNT:
            raise InputError(f"{path}: nc={count:.20} exceeds the maximum of {_MAX_CLASS_COUNT:,}")
        names = [""] * int(count)
    if not names:
        raise InputError(f"{path} lists no class names")
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        key.isdecimal() and isinstance(name, str) for key, name in names.items()
    ):
        raise InputError(f"{path}: names must be a list of strings, or map class ids to strings")
    return make_unique_names(dict(sorted((int(key), name) for key, name in names.items())))


def _iter_splits(
    root: Path, config: dict[str, Any], path: Path, options: ReadOptions
) -> Iterator[list[Path]]:
    """Yield the image directories or image lists of the training and validation splits."""

    def get_entries(key: str) -> list[str]:
        entries = value if isinstance(value := config.get(key, []), list) else [value]
        if not all(isinstance(entry, str) for entry in entries):
            raise InputError(f"{path}: {key} must be a path or a list of paths")
        return entries

    if "train" in config:
        bases = [options.images] if options.images else []
        bases += [*(path.parent / entry for entry in get_entries("path")), path.parent]
        val_keys = [key for key in ("val", "valid", "validation", "test") if key in config]
        for key in ["train", *val_keys[:1]]:
            yield [_resolve_entry(entry, bases, path) for entry in get_entries(key)]
        return
    base = options.images or (root / "images" if (root / "images").is_dir() else root)
    directories: dict[str | None, list[Path]] = {}
    for directory in filter(contains_images, list_subdirectories(base)):
        directories.setdefault(get_split(directory.name), []).append(directory)
    yield directories.get("train", [base])
    if "train" in directories and (val_split := select_validation_split(directories)):
        yield directories[val_split]


def _resolve_entry(entry: str, bases: list[Path], path: Path) -> Path:
    """Drop leading components until `entry` exists: exporters write `../train/images`."""
    parts = entry.replace("\\", "/").split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    # Paths inside the data set come first: `../train` may exist and belong to another data set.
    tails.sort(key=lambda tail: tail.startswith(".."))
    # The last component alone must not lose the split: `valid/images` is not `images`.
    tails = [tail for tail in tails if get_split(tail) or not get_split("/".join(parts[-2:]))]
    for tail, base in itertools.product(filter(None, tails), bases):
        if os.path.exists(base / tail):
            return base / tail
    # Exporters list splits that they did not write.
    raise NoLabelsError(f"{path} names {entry:.200}, which does not exist in {path.parent}")


def _list_images(entry: Path, options: ReadOptions) -> list[str]:
    if entry.is_dir():
        return list(filter(is_image_name, iter_files(entry)))
    names = list(filter(None, map(str.strip, read_text(entry).splitlines())))
    return resolve_image_paths(names, entry, options.images)


def _find_label_file(image_path: str) -> str | None:
    stem = os.path.splitext(os.path.abspath(image_path))[0]
    head, separator, tail = stem.rpartition(f"{os.sep}images{os.sep}")
    candidates = [os.path.join(head + os.sep, "labels", f"{tail}.txt")] if separator else []
    return next(filter(os.path.isfile, [*candidates, f"{stem}.txt"]), None)


def _read_labels(
    annotations: Annotations, names: dict[float, str], with_boxes: bool, has_keypoints: bool
) -> None:
    without_file = []
    for image_index, image_path in enumerate(annotations.paths):
        if (label_path := _find_label_file(image_path)) is None:
            without_file.append(image_path)
            continue
        annotations.label_files.append(label_path)
        for line_number, line in enumerate(read_text(label_path).splitlines(), 1):
            if not line.strip():
                continue
            try:
                class_id, *values = map(float, line.split())
                box = _parse_box(values, has_keypoints)
                if class_id not in names:
                    raise ValueError(f"class id {class_id:g} is not among the class names")
            except ValueError as error:
                raise InputError(
                    f"{label_path}, line {line_number}: {error}: {line!r:.200}"
                ) from error
            annotations.add_label(image_index, names[class_id])
            if with_boxes:
                annotations.boxes.append(box)
    if not annotations.labels:
        raise NoLabelsError(
            f"The images of {annotations.description} have no YOLO labels: expected "
            "labels/<name>.txt for images/<name>.jpg, or a .txt file beside each image"
        )
    if without_file:
        logger.warning("Read as background, with no label file: %s", format_list(without_file))


def _parse_box(values: list[float], has_keypoints: bool) -> Box:
    """Parse a box (center and size, then a confidence or keypoints) or a polygon's vertices."""
    visibilities = set(values[6::3]) if len(values) % 3 == 1 else set()
    if has_keypoints or (2 in visibilities and visibilities <= {0, 1, 2}):
        values = values[:4]
    if not all(-1 <= value < 2 for value in values):
        raise ValueError("expected coordinates as fractions of the image size")
    if len(values) in (4, 5):
        x, y, width, height = values[:4]
        return Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    if len(values) < 6 or len(values) % 2:
        raise ValueError("expected a box or a polygon; keypoints need kpt_shape in data.yaml")
    xs, ys = values[::2], values[1::2]
    return Box(min(xs), min(ys), max(xs), max(ys))


YOLO = DataFormat(
    "yolo",
    detect_yolo,
    read_yolo,
    ("images", "with_boxes"),
    (*_YAML_SUFFIXES, ".names", "classes.txt"),
)
