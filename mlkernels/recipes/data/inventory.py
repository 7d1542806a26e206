"""The account of the files of a data set that were not read."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlkernels.recipes.data.annotations import Annotations
from mlkernels.recipes.data.files import is_image_name, iter_files, match_sidecars
from mlkernels.recipes.data.formats.sidecars import SIDECAR_SUFFIXES
from mlkernels.recipes.errors import InputError, format_list


def list_unread_files(
    roots: Sequence[Path], sources: Sequence[Path], splits: Sequence[Annotations], is_chosen: bool
) -> list[str]:
    """Describe the files that were not read, in groups.

    Args:
        roots: The files and directories that the user passed. Every file under a directory counts;
            elsewhere, only the images beside those in use do.
        sources: The annotation files that were read.
        splits: What was read from them.
        is_chosen: Whether the user chose the labels to read, by format or by file.

    Raises:
        InputError: If an image in use has an unread label file, unless `is_chosen`.
    """
    images = {os.path.abspath(path) for split in splits for path in split.paths}
    label_files = [*map(str, sources), *(path for split in splits for path in split.label_files)]
    used = images | set(map(os.path.abspath, label_files))
    trees = tuple(os.path.join(os.path.abspath(root), "") for root in roots if root.is_dir())
    unread = {path for tree in trees for path in iter_files(tree, strict=False) if path not in used}
    for directory in {os.path.dirname(path) for path in images if not path.startswith(trees)}:
        neighbors = filter(is_image_name, iter_files(directory, max_depth=0, strict=False))
        unread.update(path for path in neighbors if path not in used)

    if unread and not is_chosen:
        matches = match_sidecars(images, unread, (*SIDECAR_SUFFIXES, ".xml"))
        if sidecars := [path for _, paths in matches for path in paths]:
            raise InputError(
                f"{len(sidecars):,} images have a label file that was not read, such as "
                f"{min(sidecars)}. Select the labels with --data-format, such as sidecars or "
                "class-directories."
            )
    return _group_paths(sorted(unread), used, trees)


def describe_unread(unread: Sequence[str]) -> str:
    """Return the summary's line on what was not read."""
    return "Not read: " + format_list(unread, 20, "; ")


def replace_origins(text: str, origins: Mapping[str, str]) -> str:
    """Replace each temporary directory in `text` by the file that was extracted to it."""
    for directory, origin in reversed(list(origins.items())):  # A zip may hold Parquet files.
        text = text.replace(directory, origin)
    return text


def _group_paths(paths: list[str], used: set[str], trees: tuple[str, ...]) -> list[str]:
    """Group `paths` by their highest directory with no file in `used`, or else by suffix."""
    directories = {Path(directory) for directory in {*map(os.path.dirname, used), *trees}}
    directories.update(*[directory.parents for directory in directories])
    groups: dict[str, list[str]] = {}
    for path in paths:
        highest = path
        while Path(parent := os.path.dirname(highest)) not in directories:
            highest = parent
        key = os.path.splitext(path)[1].lower() if highest == path else highest + os.sep
        groups.setdefault(key, []).append(path)

    def describe_group(key: str, members: list[str]) -> str:
        is_directory = key.endswith(os.sep) and len(members) > 1
        name = key if is_directory else members[0]
        name = next((name.removeprefix(tree) for tree in trees if name.startswith(tree)), name)
        if is_directory:
            return f"{name} ({len(members):,} files)"
        return name + (f" and {len(members) - 1:,} more {key} files" if members[1:] else "")

    return [describe_group(*item) for item in sorted(groups.items(), key=lambda i: -len(i[1]))]
