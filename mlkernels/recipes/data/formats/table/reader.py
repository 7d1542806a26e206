"""Tables with a column of labels, or with a 0/1 column for each class."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlkernels.recipes.data.annotations import Annotations, DataFormat, NoLabelsError, ReadOptions
from mlkernels.recipes.data.files import (
    is_image_name,
    iter_files,
    list_annotation_files,
    read_prefix,
)
from mlkernels.recipes.data.formats.table.cells import RowParser, create_row_parser
from mlkernels.recipes.data.formats.table.columns import (
    Columns,
    is_image_cell,
    is_prediction_table,
    parse_split,
    sample_rows,
    select_columns,
)
from mlkernels.recipes.data.formats.table.files import (
    AUDIT_COLUMNS,
    IMAGE_COLUMN_KEYS,
    SPREADSHEET_SUFFIXES,
    TABLE_SUFFIXES,
    Row,
    Table,
    get_column_key,
    list_shards,
    open_table,
)
from mlkernels.recipes.data.image_paths import resolve_image_paths
from mlkernels.recipes.data.sparse_labels import POSITIVE, UNKNOWN
from mlkernels.recipes.data.split_names import get_split, select_validation_split
from mlkernels.recipes.data.temporary import open_temporary_directory
from mlkernels.recipes.errors import InputError, format_list

logger = logging.getLogger(__name__)


def detect_tables(root: Path) -> list[Path]:
    """Return the tables that list images, except submissions, predictions and audits."""
    paths = list_annotation_files(root, *TABLE_SUFFIXES)
    first_shards = dict.fromkeys(next(iter(list_shards(path).values())) for path in paths)
    return [p for p in first_shards if "submission" not in p.stem.lower() and _lists_images(p)]


def _lists_images(path: Path) -> bool:
    prefix = read_prefix(path)
    if path.suffix.lower() == ".json" and not re.match(r"\s*\[\s*\{", prefix):
        return False
    try:
        table = open_table(path)
        sample = sample_rows(table)
    except InputError:  # If it seems to hold labels, the reader reports the cause.
        words = re.findall(r"[\w.-]+", prefix)
        return bool(get_split(path.stem)) or any(map(is_image_name, words)) or prefix[:4] == "PAR1"
    keys = set(map(get_column_key, table.columns))
    has_images = any(is_image_cell(cell) for _, row in sample[:1] for cell in row)
    has_image_column = keys.intersection(IMAGE_COLUMN_KEYS) - {"id"} or get_split(path.stem)
    is_image_table = len(keys) > 1 and bool(has_images or has_image_column or _has_image_ids(table))
    is_output = keys.issuperset(AUDIT_COLUMNS) or is_prediction_table(table, sample)
    return is_image_table and not is_output


def _has_image_ids(table: Table) -> bool:
    """Return whether an `id` column names most images near the table, as no class map does."""
    if "id" not in (keys := list(map(get_column_key, table.columns))):
        return False
    paths = filter(is_image_name, iter_files(table.path.parent, max_depth=3, strict=False))
    stems, index = [Path(path).stem for path in paths], keys.index("id")
    ids = {row[index] for _, row in table.iter_rows()}
    return 2 * sum(stem in ids for stem in stems) > len(stems)


def read_table(path: Path, options: ReadOptions) -> Iterator[Annotations]:
    """Read a table. Rows with the same image are merged, and a split column is followed."""
    table = open_table(path)
    columns = select_columns(table, options)
    parser = create_row_parser(table, columns, options)
    used = {columns.image, columns.split, *parser.column_indices}
    if unread := [repr(name) for index, name in enumerate(table.columns) if index not in used]:
        options.unread.append(f"columns {format_list(unread, 10)} of {path.name}")

    splits: list[str | None] = [None]
    if columns.split is not None:
        splits = list({split for split, _ in _iter_rows(table, columns)})
    if len(splits) > 1:
        if "train" not in splits:
            raise InputError(f"The split column of {path} has no training rows")
        if len(splits) > 2:
            options.unread.append(f"the test rows of {path.name}")
        splits = ["train", select_validation_split(splits)]
    multi_label = options.multi_label or parser.multi_label
    for split in splits:
        annotations = _read_split(table, columns, parser, split, multi_label, options)
        multi_label = annotations.multi_label
        yield annotations


def _iter_rows(table: Table, columns: Columns) -> Iterator[tuple[str | None, Row]]:
    """Yield each row with its split."""
    for number, row in table.iter_rows():
        split = None
        if columns.split is not None:
            name, cell = table.columns[columns.split], row[columns.split]
            if not (split := parse_split(name, cell)):
                raise InputError(
                    f"{table.path}, line {number}: expected train, val or test in column "
                    f"{name!r}, got {cell!r:.80}"
                )
        yield split, (number, row)


def _read_split(
    table: Table,
    columns: Columns,
    parser: RowParser,
    split: str | None,
    multi_label: bool,
    options: ReadOptions,
) -> Annotations:
    annotations = Annotations(
        f"{table.path} ({f'{split} rows, ' if split else ''}{parser.description})",
        list(parser.class_names),
        label_files=list(map(str, list_shards(table.path).values())),
        default_label=parser.default_label,
        missing_label=UNKNOWN if parser.class_names else parser.default_label,
        label_separator=parser.separator,
    )
    index_by_name: dict[str, int] = {}
    skipped, directory = [], None
    for number, row in (item for key, item in _iter_rows(table, columns) if key == split):
        if isinstance(name := row[columns.image], bytes):
            directory = directory or options.cleanup.enter_context(open_temporary_directory())
            (directory / f"row-{number}").write_bytes(name)
            name = str(directory / f"row-{number}")
        try:
            if not name or not isinstance(name, str):
                raise InputError(f"expected an image name in {table.columns[columns.image]!r}")
            if (pairs := parser.parse(row)) is None:
                skipped.append(name)
                continue
            image_index = index_by_name.setdefault(name, len(index_by_name))
            for class_name, label in pairs:
                annotations.add_label(image_index, class_name, label)
        except InputError as error:
            raise InputError(f"{table.path}, line {number}: {error}") from None
    if POSITIVE not in annotations.labels:
        raise NoLabelsError(f"{annotations.description} contains no labels")

    annotations.paths = list(index_by_name)
    label_counts = annotations.to_sparse_labels().positives.sum(1)
    annotations.multi_label = multi_label or label_counts.max() > 1
    if not parser.class_names:
        annotations.sort_classes()
        if not annotations.multi_label:  # A blank cell is then no negative, but a missing label.
            skipped += [annotations.paths[index] for index in np.flatnonzero(label_counts == 0)]
            annotations.select_images(np.flatnonzero(label_counts), label_counts.cumsum() - 1)
    if skipped:
        advice = "" if annotations.multi_label else " (--multi-label makes empty ones negatives)"
        logger.warning(
            "Skipped in %s, as their label is empty or unknown%s: %s",
            *(annotations.description, advice, format_list(skipped)),
        )
    if directory:
        options.origins[str(directory)] = str(table.path)
    else:
        names = annotations.paths
        annotations.paths = resolve_image_paths(names, table.path, options.images, split)
    return annotations


_COLUMN_OPTIONS = ("image_column", "label_columns")
_CELL_OPTIONS = ("label_separator", "unknown_labels", "negative_labels")
TABLE = DataFormat(
    "table",
    detect_tables,
    read_table,
    options=("images", *_COLUMN_OPTIONS, *_CELL_OPTIONS),
    suffixes=TABLE_SUFFIXES + SPREADSHEET_SUFFIXES,
)
