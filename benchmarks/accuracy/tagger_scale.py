"""The peak memory of evaluation at tagger scale. It needs Linux and 4 GB of disk."""

import re
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.accuracy.results import parse_arguments, save_table
from mlkernels.recipes import (
    LabelledImages,
    Preprocessing,
    evaluate_classifier,
    fit_calibration,
    fit_thresholds,
)
from mlkernels.recipes.data import SparseLabels
from mlkernels.recipes.evaluation import LogitFile
from mlkernels.recipes.evaluation.suspects import rank_suspects
from mlkernels.recipes.inference.predictor import Predictor

IMAGE_COUNT, CLASS_COUNT, LABELS_PER_IMAGE = 50_000, 20_000, 10
SETUP = (
    f"{IMAGE_COUNT:,} images by {CLASS_COUNT:,} classes, with random scores in place of a model. "
    "The logits alone are 4,000 MB."
)


class RandomPredictor(Predictor):
    """Gives the positive labels of `images`, in order, higher scores than the negative ones."""

    worker_batch_size = None

    def __init__(self, images):
        preprocessing = Preprocessing((1, 1), [0.0] * 3, [1.0] * 3)
        super().__init__(images.class_names, True, preprocessing, [0.5] * CLASS_COUNT)
        self.labels, self.row_count = images.labels, 0

    def compute_probabilities(self, images):
        self.row_count += len(images)
        rows = slice(self.row_count - len(images), self.row_count)
        return sample_logits(self.labels[rows]).sigmoid().numpy()


def sample_logits(labels):
    return torch.randn(labels.shape).add_(labels, alpha=5).sub_(4)


@contextmanager
def record_peak_memory(name, rows):
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    start = time.process_time()
    yield
    peak_bytes = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    rows.append([name, round(peak_bytes / 1e6), round(time.process_time() - start)])
    print(*rows[-1], flush=True)


def create_images(directory):
    """Return one file under `IMAGE_COUNT` rows, with class frequencies that follow Zipf's law."""
    Image.new("RGB", (8, 8)).save(path := directory / "image.bmp")
    frequencies = 1 / np.arange(10, CLASS_COUNT + 10)
    rows = np.arange(IMAGE_COUNT).repeat(LABELS_PER_IMAGE)
    classes = np.random.default_rng(0).choice(
        CLASS_COUNT, len(rows), p=frequencies / frequencies.sum()
    )
    labels = SparseLabels.from_pairs(rows, classes, (IMAGE_COUNT, CLASS_COUNT))
    return LabelledImages([path] * IMAGE_COUNT, labels, [f"tag {i}" for i in range(CLASS_COUNT)])


def main(argv=None):
    arguments, rows = parse_arguments(__doc__, argv), []
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory:
        images = create_images(Path(directory))
        with record_peak_memory("`evaluate --precision`, with its report", rows):
            evaluate_classifier(RandomPredictor(images), images, precision=0.95).save(directory)
    with LogitFile(CLASS_COUNT) as logits:
        for start in range(0, IMAGE_COUNT, 100):
            logits.append(sample_logits(images.labels[start : start + 100]))
        with record_peak_memory("Calibration and thresholds", rows):
            fit_calibration(logits, images.labels)
            fit_thresholds(logits, images.labels)
        with record_peak_memory("`audit`'s ranking", rows):
            rank_suspects(logits, images)
    columns = ["Step", "Peak resident MB", "CPU seconds"]
    save_table("tagger_scale", arguments, "Evaluation at tagger scale", SETUP, columns, rows)


if __name__ == "__main__":
    main()
