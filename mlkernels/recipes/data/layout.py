"""Detection of the format and the splits of a data set."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlkernels.recipes.data.annotations import DataFormat
from mlkernels.recipes.data.files import (
    contains_images,
    is_image_name,
    iter_files,
    list_annotation_files,
    list_subdirectories,
)
from mlkernels.recipes.data.formats import CLASS_DIRECTORIES, FORMATS, TABLE
from mlkernels.recipes.data.label_text import find_sidecar
from mlkernels.recipes.data.split_names import (
    get_split,
    is_plain_split_name,
    select_validation_split,
    tokenize,
)
from mlkernels.recipes.errors import InputError, format_list

_ROLE_NAMES = {"images", "imgs", "jpegimages", "masks", "annotations"}
_UNLABELED_TOKENS = {"unlabeled", "unlabelled", "unsorted", "pred", "prediction", "predictions"}
_MAX_DEPTH = 16


@dataclass(frozen=True)
class Source:
    """A file or directory of labels, its format, and the split that its name denotes."""

    data_format: DataFormat
    path: Path
    split: str | None = None


def find_sources(
    path: Path, data_format: DataFormat | None, *, ignore_val: bool = False
) -> tuple[Source, Source | None]:
    """Find the training source, and the validation source if there is a separate one.

    Args:
        path: An annotation file or a directory.
        data_format: The format, or `None` to detect it.
        ignore_val: Whether the caller has its own validation set.

    Raises:
        InputError: If there are no labels, or the layout has several interpretations.
    """
    if not path.is_dir():
        if data_format and not data_format.suffixes:
            raise InputError(f"The format {data_format.name} needs a directory, got {path}")
        return Source(data_format or _get_file_format(path), path), None
    sources = _search_directory(path, [data_format] if data_format else list(FORMATS.values()), 0)
    if not sources and data_format and not data_format.suffixes:
        return Source(data_format, path), None
    if not sources and data_format:
        raise InputError(f"{path} contains no {data_format.name} annotation file")
    if not sources:
        raise InputError(
            f"{path} contains no labels: expected class directories, a table, sidecars, or COCO, "
            "Pascal VOC or YOLO files. Pass the annotation file as DATA, or, if the subdirectories "
            "are classes, --data-format class-directories."
        )
    if len(sources) == 1:
        return sources[0], None
    val_split = None if ignore_val else select_validation_split(s.split for s in sources)
    train = [source for source in sources if source.split in ("train", None)] or sources
    val = [source for source in sources if val_split and source.split == val_split]
    if ambiguous := next((group for group in (train, val) if len(group) > 1), None):
        raise InputError(
            f"Cannot choose among {format_list([source.path for source in ambiguous])}; pass the "
            "training set as DATA and the validation set as --val"
        )
    return train[0], next(iter(val), None)


def _get_file_format(path: Path) -> DataFormat:
    formats = [f for f in FORMATS.values() if path.name.lower().endswith(f.suffixes)]
    if not formats:
        suffixes = dict.fromkeys(suffix for f in FORMATS.values() for suffix in f.suffixes)
        raise InputError(
            f"{path} has no known format: expected a directory, or a file that ends in .zip, "
            f"{', '.join(suffixes)}. Convert it, or pass --data-format."
        )
    return next((f for f in formats[1:] if path in f.detect(path.parent)), formats[0])


def _search_directory(root: Path, formats: Sequence[DataFormat], depth: int) -> list[Source]:
    """Return the sources of the first step that finds any, or `[]` if `root` has no labels."""
    if depth > _MAX_DEPTH:
        raise InputError(f"{root} is nested more than {_MAX_DEPTH} directories deep")
    subdirectories = list_subdirectories(root)
    children = list(filter(_contains_data, subdirectories))
    is_explicit = len(formats) == 1

    # 1. Annotation files that describe the whole directory.
    detected = {f.name: paths for f in formats if f.suffixes and (paths := f.detect(root))}
    if TABLE.name in detected and not is_explicit and (classes := _find_classes(children)):
        stems = [path.stem for path in detected[TABLE.name]]
        if not any(stem == "metadata" or get_split(stem) for stem in stems):
            detected[CLASS_DIRECTORIES.name] = classes
    if len(detected) > 1:
        readings = " and as ".join(f"{name} ({format_list(p, 2)})" for name, p in detected.items())
        raise InputError(f"{root} can be read as {readings}; select one with --data-format")
    if detected:
        ((name, paths),) = detected.items()
        return [Source(FORMATS[name], p, None if p == root else get_split(p.stem)) for p in paths]

    # 2. A subdirectory for each split.
    if sources := _search_splits(root, children, formats, depth):
        return sources

    # 3. One directory that wraps the data, as in many archives.
    wrappers = children or [path for path in subdirectories if not path.name.startswith(".")]
    top_level_images = filter(is_image_name, iter_files(root, max_depth=0))
    is_wrapper = len(wrappers) == 1 and not any(map(find_sidecar, top_level_images))
    if is_wrapper and (sources := _search_directory(wrappers[0], formats, depth + 1)):
        return sources

    # 4. Class directories, or else labels beside the images. `list_unread_files` rejects both.
    has_classes = CLASS_DIRECTORIES in formats and (is_explicit or _are_classes(children))
    if has_classes and len(children) > 1:
        return [Source(CLASS_DIRECTORIES, root)]
    for data_format in formats:
        is_excluded = data_format.suffixes or (data_format is CLASS_DIRECTORIES and not has_classes)
        if not is_excluded and data_format.detect(root):
            return [Source(data_format, root)]

    # 5. A file that was not detected. Its reader succeeds or names the cause. In a test split,
    # such a file is a prediction or a submission.
    for data_format in sorted(formats, key=lambda f: f is not TABLE):
        paths = list_annotation_files(root, *data_format.suffixes)
        paths = [p for p in paths if is_explicit or _get_file_format(p) is data_format]
        paths = [p for p in paths if "submission" not in p.name.lower()]
        if paths and (depth == 0 or get_split(root.name) != "test"):
            paths = paths if data_format is TABLE else paths[:1]
            return [Source(data_format, path, get_split(path.stem)) for path in paths]
    return []


def _search_splits(
    root: Path, children: list[Path], formats: Sequence[DataFormat], depth: int
) -> list[Source]:
    """Return the sources in split directories, or `[]` if the directories are classes or groups."""

    def search_split(directory: Path, formats: Sequence[DataFormat]) -> list[Source]:
        sources, split = _search_directory(directory, formats, depth + 1), get_split(directory.name)
        sources = [source for source in sources if source.split in (None, split)] or sources
        return [replace(source, split=split) for source in sources]

    splits = [path for path in children if get_split(path.name)]
    train_directories = [path for path in splits if get_split(path.name) == "train"]
    sources = [source for path in train_directories for source in search_split(path, formats)]
    if not sources:
        return []
    data_format = sources[0].data_format
    for path in (path for path in splits if path not in train_directories):
        # A split with one of the training classes must not be taken for its wrapper.
        classes = (sources[0].path / child.name for child in list_subdirectories(path))
        if data_format is CLASS_DIRECTORIES and any(map(Path.is_dir, classes)):
            sources.append(Source(data_format, path, get_split(path.name)))
        else:
            sources += search_split(path, [data_format])
    others = [
        p for p in children if p not in splits and _UNLABELED_TOKENS.isdisjoint(tokenize(p.name))
    ]
    if data_format.suffixes or len(others) < len(sources):
        return sources
    if len(formats) > 1:
        raise InputError(
            f"{train_directories[0]} may be the training split, or a class like "
            f"{format_list([path.name for path in others], 3)}. Pass it as DATA, or pass "
            f"--data-format class-directories (or sidecars) to read all of {root}."
        )
    return []


def _contains_data(directory: Path) -> bool:
    return any(is_image_name(path) or path.endswith(".parquet") for path in iter_files(directory))


def _are_classes(directories: list[Path]) -> bool:
    """Return false for directories that are named for splits or roles, as `images`, `masks` are."""
    names = [path.name for path in directories]
    role_count = sum(name.lower() in _ROLE_NAMES for name in names)
    has_roles = role_count > 0 and len(names) <= role_count + 1
    plain_splits = {get_split(name) for name in names if is_plain_split_name(name)}
    has_splits = len(plain_splits) > 1 or (len(names) > 1 and all(map(get_split, names)))
    return not has_roles and not has_splits and all(map(contains_images, directories))


def _find_classes(children: list[Path]) -> list[Path]:
    """Return the directories that may be classes, at the top level or in a split."""
    nested = [p for split in children if get_split(split.name) for p in list_subdirectories(split)]
    paths = [p for p in [*children, *nested] if not get_split(p.name)]
    paths = [p for p in paths if p.name.lower() not in {*_ROLE_NAMES, "labels"}]
    # `part_1` and `part_2` hold parts of one collection.
    return paths if len({re.sub(r"(?<=\D)\d+$", "", path.name) for path in paths}) > 1 else []
