"""Data set readers, split detection and the feature cache."""

from typing import TYPE_CHECKING

from mlkernels.utils.lazy_imports import export_lazily

if TYPE_CHECKING:
    from mlkernels.recipes.data.archives import unpack_if_zip
    from mlkernels.recipes.data.arguments import add_data_arguments, get_given_data_options
    from mlkernels.recipes.data.boxes import DetectionImages, load_boxes
    from mlkernels.recipes.data.features import FeatureDataset, cache_features
    from mlkernels.recipes.data.files import iter_image_files, mark_output_directory
    from mlkernels.recipes.data.holdout import split, split_folds
    from mlkernels.recipes.data.label_text import format_sidecar, get_sidecar_path
    from mlkernels.recipes.data.labels import LabelledImages, Task
    from mlkernels.recipes.data.loading import Data, check_images, load_data, open_data
    from mlkernels.recipes.data.sparse_labels import (
        UNKNOWN,
        Labels,
        SparseLabels,
        iter_class_blocks,
    )
    from mlkernels.recipes.data.temporary import open_shared_temporary_directory

__all__ = [
    "UNKNOWN",
    "Data",
    "DetectionImages",
    "FeatureDataset",
    "LabelledImages",
    "Labels",
    "SparseLabels",
    "Task",
    "add_data_arguments",
    "cache_features",
    "check_images",
    "format_sidecar",
    "get_given_data_options",
    "get_sidecar_path",
    "iter_class_blocks",
    "iter_image_files",
    "load_boxes",
    "load_data",
    "mark_output_directory",
    "open_data",
    "open_shared_temporary_directory",
    "split",
    "split_folds",
    "unpack_if_zip",
]

export_lazily(__name__)
