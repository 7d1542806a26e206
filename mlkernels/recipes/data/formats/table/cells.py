"""The meaning of a table's label cells, decided from all of them."""

import csv
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mlkernels.recipes.data.annotations import ReadOptions, make_unique_names
from mlkernels.recipes.data.files import list_files, read_text
from mlkernels.recipes.data.formats.table.columns import LABEL_COLUMN_KEY, Columns
from mlkernels.recipes.data.formats.table.files import Cell, Table, get_column_key
from mlkernels.recipes.data.formats.table.indicators import (
    get_given_labels,
    get_indicator,
    interpret_indicators,
    is_indicator,
    normalize_value,
)
from mlkernels.recipes.data.label_text import (
    MISSING_VALUES,
    parse_collection,
    parse_separator,
    select_separator,
    split_labels,
)
from mlkernels.recipes.data.sparse_labels import NEGATIVE, POSITIVE, UNKNOWN
from mlkernels.recipes.errors import InputError

_BARE_VECTOR = re.compile(r"-?[01](?:[,;| ] ?-?[01]){2,}")
_VECTOR_VALUE = re.compile(r"|-1|1|0(\.\d+)?|true|false|nan")
_MIN_POSITIVE_CONFIDENCE = 0.5


@dataclass(frozen=True)
class RowParser:
    """How to read the labels of a table's rows.

    Attributes:
        description: The reading, for the summary.
        parse: Returns a row's (class name, label) pairs, or `None` if all its labels are unknown.
        column_indices: The columns that `parse` reads.
        class_names: The classes, if the columns declare them.
        default_label: The label of the classes that `parse` does not return.
        multi_label: Whether the data is multi-label even if every image has one label.
        separator: The separator of label text, if it has one.
    """

    description: str
    parse: Callable[[list[Any]], Iterable[tuple[str, int]] | None]
    column_indices: Sequence[int]
    class_names: Sequence[str] = ()
    default_label: int = NEGATIVE
    multi_label: bool = False
    separator: str | None = None


def create_row_parser(table: Table, columns: Columns, options: ReadOptions) -> RowParser:
    """Make a pass over the label cells, and choose among 0/1 columns, vectors and class names."""
    indices, counts, confidences = columns.labels, Counter[Any](), set()
    for _, row in table.iter_rows():
        counts.update(map(row.__getitem__, indices))
        if columns.confidence is not None:
            confidences.add(row[columns.confidence])
    names = [table.columns[index] for index in indices]
    if any(isinstance(cell, bytes) for cell in counts):
        raise InputError(f"{table.path}: the label columns {names} contain binary data")

    # Columns named like "label" or "Tag 2" hold class names, and several others are 0/1 columns,
    # whatever a stray cell holds.
    is_named = all(LABEL_COLUMN_KEY.fullmatch(get_column_key(name)) for name in names)
    is_binary = all(is_indicator(cell, options) for cell in counts)
    if len(indices) == 1:
        is_binary &= not is_named
    elif not is_named:
        is_binary |= any(get_indicator(cell) == POSITIVE for cell in counts)
    if is_binary:
        description = f"0/1 columns: {len(names):,}"
        return _create_indicator_parser(
            description, names, lambda row: map(row.__getitem__, indices), indices, counts, options
        )
    may_be_vectors = len(indices) == 1 and options.label_separator != "none"
    may_be_vectors &= not columns.is_prediction
    if may_be_vectors and (vectors := _parse_vectors(counts, f"{names[0]!r} in {table.path}")):
        length = len(next(iter(vectors.values())))
        return _create_indicator_parser(
            f"0/1 vectors in column {names[0]!r}",
            list(map(str, range(length))),
            lambda row: vectors[row[indices[0]]],
            indices,
            Counter(value for cell in counts for value in vectors[cell]),
            options,
        )
    parser = _create_name_parser(table, columns, counts, options)
    keys = set(map(get_column_key, table.columns))
    is_open_images = {"imageid", "labelname", "confidence"} <= keys
    if columns.confidence is not None and (is_open_images or 0 in map(get_indicator, confidences)):
        return _add_confidence(parser, table, columns.confidence, is_open_images, options)
    return parser


def _create_cell_error(column: str, cell: Cell, expected: str) -> InputError:
    value = shlex.quote(f"{cell!s:.60}")
    return InputError(
        f"column {column!r} {f'has {value}' if cell else 'is empty'}, expected {expected}. Pass "
        f"--unknown-label {value} to ignore such labels, or --negative-label {value} if it means "
        "that the class is absent"
    )


def _create_indicator_parser(
    description: str,
    names: list[str],
    get_cells: Callable[[list[Any]], Iterable[str]],
    indices: list[int],
    counts: Counter[Any],
    options: ReadOptions,
) -> RowParser:
    class_names = list(make_unique_names(dict(enumerate(names))).values())
    labels = interpret_indicators([cell for cell in counts if isinstance(cell, str)], options)
    # The most frequent value is not stored, whether it is negative or unknown.
    common = next((c for c, _ in counts.most_common() if labels.get(c, POSITIVE) != POSITIVE), None)
    if any(normalize_value(cell) == "-1" and label == NEGATIVE for cell, label in labels.items()):
        description += ", where -1 is negative"

    def parse_row(row: list[Any]) -> Iterable[tuple[str, int]]:
        for name, cell in zip(class_names, get_cells(row), strict=True):
            if cell != common:
                if cell not in labels:
                    raise _create_cell_error(name, cell, "0 or 1")
                yield name, labels[cell]

    default = NEGATIVE if common is None else labels[common]
    # One-hot columns are single-label data.
    return RowParser(description, parse_row, indices, class_names, default, len(names) == 1)


def _parse_vectors(counts: Counter[Any], source: str) -> dict[Cell, Sequence[str]]:
    """Return the items of each cell if they are vectors with a value for each class, or `{}`."""
    vectors: dict[Cell, Sequence[str]] = {}
    lengths: Counter[int] = Counter()
    for cell, count in counts.items():
        items = cell
        if isinstance(cell, str):
            is_bare = _BARE_VECTOR.fullmatch(cell) or not cell
            items = re.findall(r"-?\d", cell) if is_bare else parse_collection(cell)
        if items is None or not all(_VECTOR_VALUE.fullmatch(normalize_value(v)) for v in items):
            return {}
        vectors[cell] = items
        lengths[len(items)] += count * bool(items)
    ((length, count),) = lengths.most_common(1)
    if count == lengths.total() and length > 1:
        return {cell: items or [""] * length for cell, items in vectors.items()}
    if length > 2 and 2 * count > lengths.total():
        cell = next(cell for cell, items in vectors.items() if len(items) not in (0, length))
        raise InputError(f"{source} has 0/1 vectors of length {length}, and also {cell!r:.80}")
    return {}  # Lists of the class ids 0 and 1.


def _create_name_parser(
    table: Table, columns: Columns, counts: Counter[Any], options: ReadOptions
) -> RowParser:
    names = [table.columns[index] for index in columns.labels]
    description = "column " + " and ".join(map(repr, names))
    key, given = get_column_key(names[0]), get_given_labels(options)
    texts = {cell: count for cell, count in counts.items() if isinstance(cell, str)}
    marks = {
        cell: label for cell in texts if (label := given.get(normalize_value(cell))) is not None
    }
    if options.label_separator is not None or columns.is_prediction:
        separator: str | None = parse_separator(options.label_separator or ",")
    else:
        kept = {cell: count for cell, count in texts.items() if cell not in marks}
        separator = select_separator(Counter(kept), f"The {description} of {table.path}", key)
    if separator and separator not in ("\n", "none") and any(separator in text for text in texts):
        description += f" split at {separator!r}"

    # "NA" is a missing value, unless it is also one label among others, as in "NA;EU".
    if missing := MISSING_VALUES.intersection(texts).difference(marks):
        listed = {part for text in texts.keys() - missing for part in split_labels(text, separator)}
        for cell in sorted(missing - listed):
            marks[cell] = NEGATIVE
            description += f", where {cell} is blank"

    def parse_row(row: list[Any]) -> list[tuple[str, int]] | None:
        cells = [row[index] for index in columns.labels]
        pairs = [
            (name, POSITIVE)
            for cell in cells
            if cell not in marks
            for name in (cell if isinstance(cell, tuple) else split_labels(cell, separator))
            if name
        ]
        return None if not pairs and UNKNOWN in map(marks.get, cells) else pairs

    multi_label = key == "tags" or (columns.is_prediction and ("" in counts or () in counts))
    return RowParser(description, parse_row, columns.labels, (), NEGATIVE, multi_label, separator)


def _add_confidence(
    parser: RowParser, table: Table, index: int, is_open_images: bool, options: ReadOptions
) -> RowParser:
    """Take each row's label from column `index`. In Open Images, unverified classes are unknown."""
    given = get_given_labels(options)
    display_names = _read_display_names(table) if is_open_images else {}

    def parse_row(row: list[Any]) -> list[tuple[str, int]]:
        cell = str(row[index])
        if (label := given.get(normalize_value(cell), get_indicator(cell))) is None:
            is_fraction = re.fullmatch(r"0?[.,]\d+", cell)
            if not is_fraction or float(cell.replace(",", ".")) < _MIN_POSITIVE_CONFIDENCE:
                expected = f"0, or {_MIN_POSITIVE_CONFIDENCE} to 1"
                raise _create_cell_error(table.columns[index], cell, expected)
            label = POSITIVE
        return [(display_names.get(name, name), label) for name, _ in parser.parse(row) or []]

    return RowParser(
        f"{parser.description} with {table.columns[index]!r}",
        parse_row,
        [*parser.column_indices, index],
        default_label=given.get("", UNKNOWN if is_open_images else NEGATIVE),
        multi_label=True,
        separator=parser.separator,
    )


def _read_display_names(table: Table) -> dict[str, str]:
    """Return the names of Open Images' class ids, if their file is beside the table."""
    paths = [p for p in list_files(table.path.parent, ".csv") if "class-descriptions" in p.name]
    rows = (row for path in paths for row in csv.reader(read_text(path).splitlines()))
    return make_unique_names({row[0]: row[1] for row in rows if len(row) > 1})
