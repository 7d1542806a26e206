"""The table of per-class metrics that `train` and `evaluate` print."""

from collections.abc import Sequence

from mlkernels.recipes.evaluation.metrics import ClassMetrics
from mlkernels.recipes.inference.writers import escape_unprintable
from mlkernels.recipes.tables import build_table, print_table


def get_class_columns(row: ClassMetrics) -> dict[str, float | str]:
    """Return the cells of a class's row, by heading."""
    cells: dict[str, float | str] = {
        "support": row.support,
        "AP": row.average_precision,
        "precision": row.precision,
        "recall": row.recall,
    }
    return cells if row.threshold is None else cells | {"threshold": f"{row.threshold:.3g}"}


def print_class_table(rows: Sequence[ClassMetrics]) -> None:
    """Print the support, average precision, precision, recall and threshold of each of `rows`."""
    columns: dict[str, dict[str, float | str]] = {}
    for row in rows:
        for heading, value in get_class_columns(row).items():
            columns.setdefault(heading, {})[escape_unprintable(row.name)] = value
    print_table(build_table(columns))
