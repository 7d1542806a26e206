"""Cells that say whether an image has a class: 1 or 0, yes or no, or a mark for unknown."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

from mlkernels.recipes.data.annotations import ReadOptions
from mlkernels.recipes.data.formats.table.files import Cell
from mlkernels.recipes.data.label_text import MISSING_VALUES
from mlkernels.recipes.data.sparse_labels import NEGATIVE, POSITIVE, UNKNOWN

_LABEL_BY_VALUE: dict[Cell, int] = {
    **dict.fromkeys(["1", "true", "yes", "y", "x"], POSITIVE),
    **dict.fromkeys(["0", "false", "no", "n"], NEGATIVE),
}
_AMBIGUOUS_VALUES = {"", "-1", "?", *map(str.lower, MISSING_VALUES)}
# An integer in a spreadsheet's number formats, such as 1.0, +1, 1,00 and 1.00E+00.
_FORMATTED_INTEGER = re.compile(r"\+?(-?\d)([.,]0*)?(e[+-]?0+)?")


@lru_cache(maxsize=1024)
def normalize_value(text: str) -> str:
    """Return a cell in lowercase, so that "1.0" equals "1"."""
    text = unicodedata.normalize("NFKC", text).strip().lower().replace("−", "-")
    return match[1] if (match := _FORMATTED_INTEGER.fullmatch(text)) else text


def get_indicator(cell: Cell) -> int | None:
    """Return the label that a cell denotes in any table, or `None`."""
    return _LABEL_BY_VALUE.get(normalize_value(cell)) if isinstance(cell, str) else None


def get_given_labels(options: ReadOptions) -> dict[str, int]:
    """Return the label of each value of `--negative-label` and `--unknown-label`."""
    negative = dict.fromkeys(map(normalize_value, options.negative_labels), NEGATIVE)
    return negative | dict.fromkeys(map(normalize_value, options.unknown_labels), UNKNOWN)


def is_indicator(cell: Cell, options: ReadOptions) -> bool:
    """Return whether a cell may occur in a 0/1 column."""
    if not isinstance(cell, str):
        return False
    value = normalize_value(cell)
    return (
        value in _LABEL_BY_VALUE or value in _AMBIGUOUS_VALUES or value in get_given_labels(options)
    )


def interpret_indicators(cells: Collection[str], options: ReadOptions) -> dict[str, int]:
    """Return the label of each of a table's distinct `cells`, omitting the ambiguous ones.

    A table with no negative cell has one other value beside its positives. If that is -1 or a
    blank, it is the negative.
    """
    values = {cell: normalize_value(cell) for cell in cells}
    labels = _LABEL_BY_VALUE | get_given_labels(options)
    if NEGATIVE not in map(labels.get, values.values()):
        labels.setdefault("-1" if "-1" in values.values() and "-1" not in labels else "", NEGATIVE)
    return {cell: labels[value] for cell, value in values.items() if value in labels}
