"""Changing the decision thresholds of a saved model, without rewriting its weights."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlkernels.interop.storage import CONFIG_NAME, ModelSource, format_config
from mlkernels.recipes.atomic_files import write_atomically
from mlkernels.recipes.inference.classifier import load_classifier

logger = logging.getLogger(__name__)


def save_thresholds(
    directory: Path | str, thresholds: Sequence[float] | Mapping[str, float]
) -> None:
    """Atomically replace the thresholds in a multi-label model's `config.json`.

    Args:
        directory: The saved model.
        thresholds: A probability for each class, or for some classes by name.

    Raises:
        InputError: The model is invalid or single-label, or lacks one of the classes.
    """
    directory = Path(directory)
    values = load_classifier(directory).with_thresholds(thresholds).get_thresholds()
    config = ModelSource(directory).config | {"thresholds": values}
    write_atomically(directory / CONFIG_NAME, format_config(config).encode())
    for path in sorted(directory.glob("*.onnx")):
        logger.warning("%s keeps the previous thresholds; run `mlkernels export` again", path)
