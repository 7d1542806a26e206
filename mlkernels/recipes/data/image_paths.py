"""Resolution of the image names in an annotation file to files on disk."""

import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from mlkernels.recipes.data.files import is_image_name, iter_files, list_subdirectories
from mlkernels.recipes.data.split_names import (
    ANNOTATION_DIRECTORY_NAMES,
    IMAGE_DIRECTORY_NAMES,
    get_split,
    tokenize,
)
from mlkernels.recipes.errors import InputError, format_list

_SEARCH_DEPTH = 3
_LABEL_STUDIO_UPLOAD = re.compile(r"(?:^|/)upload/\d+/[0-9a-f]{8}-(.+)")


def resolve_image_paths(
    names: Sequence[str], source: Path, image_directory: Path | None, split: str | None = None
) -> list[str]:
    """Find the file of each image name.

    A name may lack its suffix, use backslashes, or start with directories of the machine that
    exported it. Of the files that it matches, it denotes the one with the most of its directories,
    and then the one whose directory is named like the split or like an image directory.

    Args:
        names: The image names.
        source: The annotation file. The images are searched for near it.
        image_directory: The directory to search instead, with its subdirectories.
        split: The split of the images, if the name of `source` does not give it.

    Returns:
        The path of each image.

    Raises:
        InputError: If an image is missing, or two files match equally well.
    """
    base = os.fspath(image_directory or source.parent)
    names = [name.replace("\\", "/").removeprefix("./") for name in names]
    paths = [_find_exact_path(name, base, allow_outside=image_directory is None) for name in names]
    if pending := [name for name, path in zip(names, paths, strict=True) if not path]:
        split = split or get_split(source.stem) or get_split(source.parent.name)
        keys, matches = _find_matches(
            pending, _iter_searches(pending[0], source, image_directory, split)
        )
        if any(paths) or any("/" in key for key in keys):
            # The names' directories exist, so dog/7.jpg does not replace a missing cat/7.jpg.
            keys = [
                k if "/" in k or "/" not in n else "" for k, n in zip(keys, pending, strict=True)
            ]
        selected = iter(_select_matches(pending, keys, matches, source, split))
        paths = [path or next(selected) for path in paths]
    if missing := [name for name, path in zip(names, paths, strict=True) if not path]:
        raise InputError(
            f"{len(missing):,} of the {len(names):,} images of {source} are not in or near {base}: "
            f"{format_list(missing)}. Pass their directory as --images, or remove their entries."
        )
    name_by_path: dict[str, str] = {}
    for name, path in zip(names, paths, strict=True):
        if (other_name := name_by_path.setdefault(path, name)) != name:
            raise InputError(
                f"{source}: the image names {other_name!r} and {name!r} both resolve to {path}. "
                "Correct them, or pass the directory that they are relative to as --images."
            )
    return paths


def _find_exact_path(name: str, base: str, allow_outside: bool) -> str:
    """Return the file of a name that has directories and needs no search, or ""."""
    if "/" not in name or (not allow_outside and (os.path.isabs(name) or "../" in name)):
        return ""
    return path if os.path.isfile(path := os.path.join(base, name)) else ""


def _iter_searches(
    name: str, source: Path, image_directory: Path | None, split: str | None
) -> Iterator[tuple[Path, float]]:
    """Yield each directory to search and its maximum depth, the nearest first."""
    if image_directory:
        yield image_directory, math.inf
        return
    yield source.parent, _SEARCH_DEPTH
    # Other data sets may be one level up, so only a directory whose name fits is searched there.
    parent = Path(os.path.normpath(source.parent / os.pardir))
    siblings = list_subdirectories(parent) if os.access(parent, os.R_OK) else []
    is_nested = source.parent.name.lower() in ANNOTATION_DIRECTORY_NAMES
    expected_names = {*IMAGE_DIRECTORY_NAMES, source.stem.lower(), name.split("/")[0].lower()}
    for path in siblings:
        is_expected = path.name.lower() in expected_names or (
            split and get_split(path.name) == split
        )
        if (is_nested or is_expected) and not path.samefile(source.parent):
            yield path, _SEARCH_DEPTH
    yield parent, 0
    yield source.parent, 2 * _SEARCH_DEPTH


def _fold_name(name: str) -> str:
    """Remove the case, the Unicode form, and the number format of an id such as 007 or 7.0."""
    name = unicodedata.normalize("NFC", name).casefold().removesuffix(".0")
    return "0" + name.lstrip("0") if name.isdecimal() else name


def _iter_keys(file_name: str, directory: str) -> Iterator[str]:
    """Yield the folded file name, and then that name with more and more of its directories."""
    yield (key := _fold_name(file_name))
    for part in reversed(directory.split("/")) if directory else ():
        yield (key := f"{part}/{key}")


def _find_matches(
    names: list[str], searches: Iterator[tuple[Path, float]]
) -> tuple[list[str], dict[str, list[str]]]:
    """Return each name's longest key that a file has, or "", and the files of each key."""

    def get_keys(name: str) -> list[str]:
        directory, _, file_name = name.rpartition("/")
        upload = _LABEL_STUDIO_UPLOAD.search(name)  # Label Studio renames what it uploads.
        return [
            *(_iter_keys(unquote(upload[1]), "") if upload else ()),
            *_iter_keys(file_name, directory),
        ]

    paths_by_key: dict[str, list[str]] = {key: [] for name in names for key in get_keys(name)}
    only_root = None
    for index, (root, max_depth) in enumerate(searches):
        if only_root not in (None, root):
            continue
        for path in iter_files(root, max_depth=max_depth, strict=False):
            directory, name = os.path.split(path)
            for variant in (name, name.rpartition(".")[0]) if is_image_name(name) else (name,):
                for key in takewhile(paths_by_key.__contains__, _iter_keys(variant, directory)):
                    paths_by_key[key].append(path)
        keys = [next(filter(paths_by_key.get, reversed(get_keys(name))), "") for name in names]
        if all(keys) and (index == 0 or max_depth == 0):
            break
        # If most images are beside their annotations, another data set must not supply the rest.
        is_nested = root.name.lower() in ANNOTATION_DIRECTORY_NAMES
        if index == 0 and not is_nested and 2 * keys.count("") <= len(keys):
            only_root = root
    return keys, {key: paths_by_key[key] for key in keys if key}


def _select_matches(
    names: list[str],
    keys: list[str],
    matches: dict[str, list[str]],
    source: Path,
    split: str | None,
) -> list[str]:
    """Return each name's best match, or "" if it has none that is plausible."""
    coverage = Counter(os.path.dirname(path) for paths in matches.values() for path in set(paths))
    max_coverage = max(coverage.values(), default=0)

    @cache
    def rank_directory(directory: str) -> tuple[int, ...]:
        parts = Path(os.path.relpath(directory, source.parent)).parts
        splits = {get_split(part) for part in parts} - {None}
        return (
            2 * coverage[directory] < max_coverage,
            any(ANNOTATION_DIRECTORY_NAMES.intersection(tokenize(part)) for part in parts),
            os.pardir in parts,
            # annotations/instances_val2017.json describes val2017/ or images/val2017/.
            not any(f"_{source.stem}".lower().endswith(f"_{part}".lower()) for part in parts),
            split not in splits,
            bool(splits - {split or "train"}),
            sum(part.lower() not in IMAGE_DIRECTORY_NAMES for part in parts),
            len(parts),
            -coverage[directory],
        )

    def rank_path(path: str, file_name: str) -> tuple[int, ...]:
        directory, name = os.path.split(path)
        return *rank_directory(directory), file_name not in (name, name.rpartition(".")[0])

    paths, rejected_directories = [], set()
    for name, key in zip(names, keys, strict=True):
        best, *others = matches.get(key, [""])
        if others:
            ranked = sorted({(rank_path(p, name.rpartition("/")[2]), p) for p in matches[key]})
            rank, best = ranked[0]
            for other_rank, other in ranked[1:]:
                if other_rank == rank and not os.path.samefile(best, other):
                    raise InputError(
                        f"The image name {name!r} in {source} matches both {best} and {other}. "
                        "Give its full path, or select a directory with --images or --val-images."
                    )
                if other_rank[:-1] != rank[:-1]:
                    rejected_directories.add(os.path.dirname(other))
        paths.append(best)
    # If train/7.jpg is missing, neither val/7.jpg nor a mask with that name replaces it.
    return [
        path if "/" in key or os.path.dirname(path) not in rejected_directories else ""
        for key, path in zip(keys, paths, strict=True)
    ]
