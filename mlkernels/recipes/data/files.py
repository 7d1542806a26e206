"""Directory traversal and file access shared by the readers."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from mlkernels.recipes.data.image_suffixes import IMAGE_SUFFIXES
from mlkernels.recipes.errors import InputError

# Directories that operating systems and tools create, some with copies of the user's images.
_TOOL_DIRECTORY = re.compile(
    r"__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|lost\+found|System Volume Information|\._.*"
    r"|\.(git|hg|svn|dvc|idea|vscode|venv.*|.*cache|ipynb_checkpoints|@?_*thumb(s|nails)?"
    r"|trash(es|-\d+)?|AppleDouble|picasaoriginals|Spotlight-V100|TemporaryItems|features-.*)",
    re.I,
)
_OUTPUT_MARKER = ".mlkernels-output"


def is_image_name(name: str) -> bool:
    """Return whether a file name has the suffix of a supported image format."""
    stem, _, suffix = name.rpartition(".")
    return bool(stem) and f".{suffix.lower()}" in IMAGE_SUFFIXES


def mark_output_directory(directory: Path | str) -> None:
    """Mark a directory as this library's output, so that readers skip the images in it.

    Args:
        directory: An existing directory. It gets an empty hidden file.
    """
    Path(directory, _OUTPUT_MARKER).touch()


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted subdirectories, except those of tools and of this library's output."""
    entries = [entry for entry in _list_entries(directory) if entry.is_dir()]
    return [Path(entry) for entry in entries if not _is_excluded_directory(entry)]


def list_files(directory: Path, *suffixes: str) -> list[Path]:
    """Return the sorted files that end in one of the lowercase `suffixes`, except hidden ones."""
    return [
        Path(entry)
        for entry in _list_entries(directory)
        if entry.name.lower().endswith(suffixes) and _is_visible(entry) and entry.is_file()
    ]


def list_annotation_files(directory: Path, *suffixes: str) -> list[Path]:
    """Return `list_files` of `directory` and of its `annotations` subdirectory."""
    nested = [path for path in list_subdirectories(directory) if path.name.lower() == "annotations"]
    return [path for parent in [directory, *nested] for path in list_files(parent, *suffixes)]


def iter_files(
    directory: Path | str,
    *,
    max_depth: float = math.inf,
    strict: bool = True,
    on_error: Callable[[Path, OSError], None] | None = None,
) -> Iterator[str]:
    """Yield the visible files under `directory` in sorted order, following symbolic links.

    A directory that cannot be listed is passed to `on_error`. Otherwise it raises if `strict`, and
    is skipped if not.
    """

    def walk_directory(parent: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        real_path = os.path.realpath(parent)
        if real_path in ancestors:
            return
        try:
            entries = _list_entries(parent)
        except OSError as error:
            if on_error:
                on_error(Path(parent), error)
            elif strict:
                raise
            return
        for entry in filter(_is_visible, entries):
            if not entry.is_dir():
                yield entry.path
            elif len(ancestors) < max_depth and not _is_excluded_directory(entry):
                yield from walk_directory(entry.path, (*ancestors, real_path))

    return walk_directory(os.fspath(directory), ())


def iter_image_files(directory: Path | str) -> Iterator[Path]:
    """Find the image files under a directory, lazily.

    Args:
        directory: The directory to search recursively. Hidden entries and this library's output
            directories are skipped.

    Yields:
        Each image file, in sorted order.
    """
    return (Path(path) for path in iter_files(directory) if is_image_name(path))


def contains_images(directory: Path) -> bool:
    """Return whether there is an image file under `directory`."""
    return any(map(is_image_name, iter_files(directory)))


def match_sidecars(
    image_paths: Iterable[str], paths: Iterable[str], suffixes: Sequence[str]
) -> Iterator[tuple[str, list[str]]]:
    """Yield each image with those of `paths` that add a suffix to its stem or to its name."""
    paths_by_stem: dict[str, list[str]] = {}
    for path in paths:
        for suffix in suffixes:
            if path.lower().endswith(suffix):
                paths_by_stem.setdefault(path[: -len(suffix)], []).append(path)
    for path in image_paths:
        yield path, paths_by_stem.get(path.rpartition(".")[0], []) + paths_by_stem.get(path, [])


def hash_file(path: str, byte_count: int | None = None) -> bytes:
    """Return the SHA-256 digest of a file, or of its first `byte_count` bytes."""
    with open(path, "rb", buffering=0) as file:
        if byte_count is None:
            return hashlib.file_digest(file, "sha256").digest()
        return hashlib.sha256(file.read(byte_count)).digest()


@contextmanager
def open_text(path: Path | str) -> Iterator[TextIO]:
    """Open a UTF-8 text file. A decoding error in the block becomes an `InputError`."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error


def read_text(path: Path | str) -> str:
    """Return the contents of a UTF-8 text file."""
    with open_text(path) as file:
        return file.read()


def read_prefix(path: Path | str) -> str:
    """Return the start of a file, which need not be text, for the detection of its format."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read(2**16)


def parse_json(text: str, source: object, **keywords: Any) -> Any:
    """Call `json.loads`. A syntax error becomes an `InputError` that names `source`."""
    try:
        return json.loads(text, **keywords)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}") from error


def _list_entries(directory: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        return sorted(entries, key=lambda entry: entry.name)


def _is_visible(entry: os.DirEntry[str]) -> bool:
    return not entry.name.startswith((".", "~$"))


def _is_excluded_directory(entry: os.DirEntry[str]) -> bool:
    def contains_entry(name: str) -> bool:
        return os.path.exists(os.path.join(entry.path, name))

    is_comparison_report = contains_entry("results.json") and contains_entry("results.png")
    is_tool_directory = _TOOL_DIRECTORY.fullmatch(entry.name) is not None
    return is_tool_directory or is_comparison_report or contains_entry(_OUTPUT_MARKER)
