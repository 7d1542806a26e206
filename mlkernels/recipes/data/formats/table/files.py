"""Streaming access to the rows of CSV, TSV, JSON and Parquet files."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlkernels.recipes.data.annotations import format_scalar
from mlkernels.recipes.data.files import is_image_name, list_files, open_text, parse_json, read_text
from mlkernels.recipes.errors import InputError, format_list

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
# Keys of `get_column_key`, in order of preference.
IMAGE_COLUMN_KEYS = (
    *("filepath", "filepaths", "imagepath", "imgpath", "path", "filename", "filenames", "fname"),
    *("file", "imagefile", "imagefilename", "image", "images", "img", "photo", "imagename"),
    *("imageid", "imgid", "imageindex", "id"),
)
AUDIT_COLUMNS = ("path", "class", "label", "probability")
_HEADER_SEARCH_LINES = 20
_PARQUET_BATCH_CELLS = 100_000
# train-00000-of-00002-<hash>, Spark's part-00000-<id>, and the Hub's converted 0000.
_SHARD_NAME = re.compile(r"(.+-(?=\d+-of-)|part-|)(\d{4,6})(?:-of-(\d{4,6}))?(?:-.*)?\.parquet")
# The apostrophe with which `predict` keeps a spreadsheet from evaluating a cell.
_FORMULA_ESCAPE = re.compile(r"^'(?='* *[=+\-@\t\r\n])")

Cell = str | tuple[str, ...] | bytes
"""Text (empty for null), the items of a list, or an embedded image."""
Row = tuple[int, list[Any]]
"""A line or row number, and one `Cell` for each column."""


@dataclass(frozen=True)
class Table:
    """A table whose rows are read on demand. Each call of `iter_rows` starts a pass."""

    path: Path
    columns: list[str]
    iter_rows: Callable[[], Iterator[Row]]


def get_column_key(name: str) -> str:
    """Return a column name in lowercase, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name).lower()


def open_table(path: Path) -> Table:
    """Read the header of a table, in the format that its suffix denotes."""
    suffix = path.suffix.lower()
    if suffix in SPREADSHEET_SUFFIXES:
        raise InputError(f"{path} is a spreadsheet; save it as CSV UTF-8")
    if suffix == ".parquet":
        return _open_parquet(path)
    return _open_json(path) if "json" in suffix else _open_delimited(path)


def list_shards(path: Path) -> dict[int, Path]:
    """Return the shards of the table that `path` is a shard of, by number, or else `path` alone."""
    if not (match := _SHARD_NAME.fullmatch(path.name)) or not (match[3] or match[2][0] == "0"):
        return {0: path}
    others = ((_SHARD_NAME.fullmatch(p.name), p) for p in list_files(path.parent, ".parquet"))
    return {int(m[2]): p for m, p in others if m and m.group(1, 3) == match.group(1, 3)}


def _open_delimited(path: Path) -> Table:
    with open_text(path) as file:
        header_index, delimiter = _find_header(itertools.islice(file, _HEADER_SEARCH_LINES), path)

    def iter_records() -> Iterator[Row]:
        with open_text(path) as file:
            lines = itertools.islice(file, header_index, None)
            # `strict` raises on an unterminated quote, which would swallow the rows after it.
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                for cells in reader:
                    if "'" in "".join(cells):
                        cells = [_FORMULA_ESCAPE.sub("", cell) for cell in cells]
                    yield header_index + reader.line_num, list(map(str.strip, cells))
            except csv.Error as error:
                line_number = header_index + reader.line_num
                raise InputError(f"{path}, line {line_number}: {error}") from error

    _, columns = next(iter_records())
    while not columns[-1]:
        columns.pop()
    if any(map(is_image_name, columns)):
        raise InputError(f"{path} has no header row; add one, such as image{delimiter}labels")

    def iter_rows() -> Iterator[Row]:
        for line_number, cells in itertools.islice(iter_records(), 1, None):
            if any(cells[len(columns) :]):
                raise InputError(
                    f"{path}, line {line_number}: expected {len(columns)} cells, got "
                    f"{len(cells)}; put cells that contain {delimiter!r} in double quotes"
                )
            cells = cells[: len(columns)] + [""] * (len(columns) - len(cells))
            if any(cells) and cells != columns:  # Concatenated files repeat the header.
                yield line_number, cells

    return Table(path, columns, iter_rows)


def _find_header(lines: Iterator[str], path: Path) -> tuple[int, str]:
    """Return the index of the header line, which may follow a title, and its delimiter."""
    csv.field_size_limit(2**31 - 1)  # Run-length encoded masks exceed the default.
    candidates: list[tuple[tuple[int, ...], int, str]] = []
    for (index, line), delimiter in itertools.product(enumerate(lines), ",;\t|"):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        cells = [cell.strip() for cell in cells if cell.strip()]
        has_image_column = any(get_column_key(cell) in IMAGE_COLUMN_KEYS for cell in cells)
        if (len(cells) > 1 or has_image_column) and not (candidates and is_image_name(cells[0])):
            rank = len(cells) < 2, not has_image_column, index, -len(cells)
            candidates.append((rank, index, delimiter))
    if not candidates:
        raise InputError(f"{path} has no header row with an image column and label columns")
    return min(candidates)[1:]


def _to_cell(value: Any) -> Cell:
    match value:
        case bytes(data) | {"bytes": bytes(data)}:
            return data
        case {"bytes": None, "path": path}:
            return _to_cell(path)
        case list() if not any(isinstance(item, list | dict | bytes) for item in value):
            return tuple(str(_to_cell(item)) for item in value)
        case list() | dict():
            return json.dumps(value, default=str)
    return "" if value is None or value != value else format_scalar(value)


def _open_json(path: Path) -> Table:
    def iter_values() -> Iterator[tuple[int, Any]]:
        if path.suffix.lower() == ".json":
            document = parse_json(read_text(path), path)
            yield from enumerate(document if isinstance(document, list) else [None], 1)
            return
        with open_text(path) as file:
            lines = (item for item in enumerate(file, 1) if item[1].strip())
            yield from ((i, parse_json(line, f"{path}, line {i}")) for i, line in lines)

    def iter_records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, value in iter_values():
            if not isinstance(value, dict):
                raise InputError(f"{path}, row {number}: expected a JSON object")
            yield number, _flatten_label_studio_task(value)

    columns = list(dict.fromkeys(key for _, record in iter_records() for key in record))

    def iter_rows() -> Iterator[Row]:
        return ((i, [_to_cell(record.get(key)) for key in columns]) for i, record in iter_records())

    return Table(path, columns, iter_rows)


def _flatten_label_studio_task(record: dict[str, Any]) -> dict[str, Any]:
    """Give a task of Label Studio's JSON export a column for each of its `Choices` controls."""
    match record:
        case {"data": dict(data), "annotations": list(annotations)}:
            record = dict(data)
            results = (a.get("result") for a in annotations if isinstance(a, dict))
            for result in itertools.chain.from_iterable(r for r in results if isinstance(r, list)):
                match result:
                    case {"from_name": str(name), "value": {"choices": list(choices)}}:
                        record[name] = [*record.get(name, ()), *choices]
    return record


def _open_parquet(path: Path) -> Table:
    # Imported here because it takes 50 MB that the other formats do not need.
    import pyarrow
    import pyarrow.parquet

    shards = list_shards(path)
    match = _SHARD_NAME.fullmatch(path.name)
    shard_count = int(match[3]) if match and match[3] else max(shards) + 1
    first = 1 if shard_count in shards else 0
    if missing := [f"{i:05}" for i in range(first, first + shard_count) if i not in shards]:
        raise InputError(f"The table {path} lacks the shards {format_list(missing)}")
    try:
        schema = pyarrow.parquet.read_schema(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a valid Parquet file: {error}") from error
    batch_size = max(1, min(256, _PARQUET_BATCH_CELLS // max(1, len(schema))))

    metadata = parse_json((schema.metadata or {}).get(b"huggingface", b"{}"), path)
    class_names = {}
    for column, feature in metadata.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            class_names[column] = dict(enumerate(feature["names"]))

    def convert_values(column: str, values: list[Any]) -> list[Cell]:
        if (names := class_names.get(column)) is None:
            return list(map(_to_cell, values))
        lists = (value if isinstance(value, list) else [value] for value in values)
        return [tuple(names[i] for i in ids if i not in (None, -1)) for ids in lists]

    def iter_cells() -> Iterator[list[Cell]]:
        for shard in shards.values():
            try:
                with pyarrow.parquet.ParquetFile(shard) as file:
                    for batch in file.iter_batches(batch_size):
                        cells = (convert_values(c, batch[c].to_pylist()) for c in schema.names)
                        yield from map(list, zip(*cells, strict=True))
            except KeyError as error:
                raise InputError(f"{shard}: no such column or class index: {error}") from error
            except (pyarrow.ArrowException, OSError) as error:
                raise InputError(f"Cannot read {shard}: {error}") from error

    return Table(path, schema.names, lambda: enumerate(iter_cells(), 1))
