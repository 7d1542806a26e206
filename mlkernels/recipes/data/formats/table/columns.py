"""Selection of the image, label and split columns of a table."""

import itertools
import re
from dataclasses import dataclass

from mlkernels.recipes.data.annotations import NoLabelsError, ReadOptions
from mlkernels.recipes.data.files import is_image_name
from mlkernels.recipes.data.formats.table.files import (
    IMAGE_COLUMN_KEYS,
    Cell,
    Row,
    Table,
    get_column_key,
)
from mlkernels.recipes.data.formats.table.indicators import get_indicator, is_indicator
from mlkernels.recipes.data.split_names import get_split
from mlkernels.recipes.errors import InputError, format_list

LABEL_COLUMN_KEY = re.compile(
    r"(labels?|tags?|class(es)?|categor(y|ies)|targets?|choices?|keywords|genres"
    r"|(label|class|category)name)\d*"
)
_SPLIT_COLUMN_KEYS = {"split", "subset", "set", "dataset", "partition", "isvalid", "isval"}
# Row numbers that pandas writes, image properties and free text.
_METADATA_COLUMN_KEY = re.compile(
    r"|unnamed\d+|index|indexlevel\d+|width|height|k?fold|date|(note|comment|remark)s?|url"
    r"|annotat(or|ionid)|(cre|upd)atedat|leadtime"
)
_PROBABILITY = re.compile(r"[01][.,]\d+|\d([.,]\d+)?[eE]-\d+|[01]")
_SAMPLE_CELLS = 200_000


@dataclass(frozen=True)
class Columns:
    """Indices of the columns that are read.

    Attributes:
        image: The image names, or embedded images.
        labels: Columns of class names, or 0/1 columns named after their classes.
        split: A column that assigns each row to a split.
        confidence: A column in which 0 marks the row's class as absent, as in Open Images.
        is_prediction: Whether the table is the output of `mlkernels predict`.
    """

    image: int
    labels: list[int]
    split: int | None
    confidence: int | None
    is_prediction: bool


def sample_rows(table: Table) -> list[Row]:
    """Return the first rows, from which the columns' roles are inferred."""
    rows = table.iter_rows()
    first_rows = list(itertools.islice(rows, 1))
    has_embedded_images = any(isinstance(cell, bytes) for _, row in first_rows for cell in row)
    row_count = 100 if has_embedded_images else _SAMPLE_CELLS // max(1, len(table.columns))
    return first_rows + list(itertools.islice(rows, min(1000, max(10, row_count))))


def is_image_cell(cell: Cell) -> bool:
    """Return whether a cell is an embedded image or the name of an image file."""
    return isinstance(cell, bytes) or (isinstance(cell, str) and is_image_name(cell))


def is_prediction_table(table: Table, sample: list[Row]) -> bool:
    """Return whether the columns are `path`, `labels` and each class's probability."""
    if table.columns[:2] != ["path", "labels"] or len(table.columns) == 2:
        return False
    cells = [str(cell) for _, row in sample[:10] for cell in row[2:]]
    are_probabilities = all(map(_PROBABILITY.fullmatch, cells)) and any(len(c) > 1 for c in cells)
    return table.columns[2:] == ["scores"] or are_probabilities


def parse_split(column: str, cell: Cell) -> str | None:
    """Return the split that a cell of the split column denotes, or `None`."""
    if column[:2].lower() == "is":
        return {1: "val", 0: "train", None: None}[get_indicator(cell)]
    return get_split(str(cell))


def select_columns(table: Table, options: ReadOptions) -> Columns:
    """Select the columns that `options` name, and infer the others.

    Raises:
        InputError: If the choice is ambiguous.
    """
    if not (sample := sample_rows(table)):
        raise NoLabelsError(f"{table.path} has no rows")
    keys = [get_column_key(name) for name in table.columns]
    image = _select_image_column(table, keys, sample[0][1], options.image_column)
    labels = [index for name in options.label_columns for index in _expand_range(table, name)]
    if is_prediction := is_prediction_table(table, sample):
        return Columns(image, labels or [1], None, None, labels in ([], [1]))

    remaining = sorted(set(range(len(keys))) - {image, *labels})
    splits = [
        index
        for index in remaining
        if keys[index] in _SPLIT_COLUMN_KEYS
        and any(parse_split(table.columns[index], row[index]) for _, row in sample)
    ]
    if not labels:
        candidates = [index for index in remaining if index not in splits[:1]]
        labels = _infer_label_columns(table, keys, candidates, sample, options)
    names = [table.columns[index] for index in labels]
    if len(set(names)) < len(names):
        repeated = sorted({name for name in names if names.count(name) > 1})
        raise InputError(f"{table.path} has several label columns named {format_list(repeated)}")
    confidences = [i for i in remaining if keys[i] == "confidence" and i not in labels]
    confidence = confidences[0] if confidences and len(labels) == 1 else None
    return Columns(image, labels, next(iter(splits), None), confidence, is_prediction)


def _select_image_column(table: Table, keys: list[str], row: list[Cell], name: str | None) -> int:
    if name is not None:
        return _get_column_index(table, name)
    by_value = [index for index, cell in enumerate(row) if is_image_cell(cell)]
    by_name = [keys.index(key) for key in IMAGE_COLUMN_KEYS if key in keys]
    indices = [index for index in by_name if index in by_value][:1] or by_value or by_name[:1]
    if len(indices) != 1:
        raise InputError(
            f"Cannot identify the image column of {table.path} among "
            f"{format_list(table.columns, 10)}; pass --image-column"
        )
    return indices[0]


def _infer_label_columns(
    table: Table, keys: list[str], candidates: list[int], sample: list[Row], options: ReadOptions
) -> list[int]:
    cells = {index: {row[index] for _, row in sample} for index in candidates}
    binary = {i for i in candidates if all(is_indicator(cell, options) for cell in cells[i])}
    varying = {i for i in binary if len(cells[i]) > 1}

    def is_metadata(index: int) -> bool:
        # A 0/1 column is a class, even if it is named "photo" or "date".
        is_named = keys[index] in IMAGE_COLUMN_KEYS or _METADATA_COLUMN_KEY.fullmatch(keys[index])
        is_class = index in binary and cells[index] not in ({"1"}, {""}) and table.columns[index]
        return bool(is_named) and not is_class

    candidates = [index for index in candidates if not is_metadata(index)]
    if not candidates:
        raise NoLabelsError(f"{table.path} has no label column: {format_list(table.columns, 10)}")
    named = [index for index in candidates if LABEL_COLUMN_KEY.fullmatch(keys[index])]
    # Columns that may hold labels too must not go unread. Open Images has flags for each box.
    has_other_labels = len(varying & set(candidates) - set(named)) > 1 and "confidence" not in keys
    if binary.issuperset(candidates):
        if len(named) != 1 or len(candidates) > 2 or len(candidates) == 1:
            return candidates
    elif len(candidates) == 1:
        return candidates
    elif len(named) == 1 and not has_other_labels:
        return named

    message = f"Cannot identify the label columns of {table.path} among "
    message += format_list([table.columns[index] for index in candidates], 10)
    others = [i for i in candidates if i not in binary]
    if others := others if len(binary) > 1 else [i for i in others if {"0", "1"} <= cells[i]]:
        number, row = next(item for item in sample if not is_indicator(item[1][others[0]], options))
        message += f" ({table.columns[others[0]]!r} is not 0/1: line {number} has "
        message += f"{row[others[0]]!r:.60}; if that means unknown, pass it as --unknown-label)"
    raise InputError(f"{message}; pass --label-column NAME for each, or FIRST..LAST")


def _expand_range(table: Table, name: str) -> range:
    """Return the indices of one column, or of the columns `FIRST..LAST`."""
    first, separator, last = name.partition("..")
    if name in table.columns or not separator:
        first = last = name
    start, end = sorted(_get_column_index(table, column) for column in (first, last))
    return range(start, end + 1)


def _get_column_index(table: Table, name: str) -> int:
    if name not in table.columns:
        raise NoLabelsError(
            f"{table.path} has no column {name!r}; its columns are {format_list(table.columns, 10)}"
        )
    return table.columns.index(name)
