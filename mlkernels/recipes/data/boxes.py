"""Loading an object detection data set."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mlkernels.recipes.data.annotations import Annotations, Box, ReadOptions
from mlkernels.recipes.data.duplicates import find_duplicate_groups
from mlkernels.recipes.data.labels import remap_classes
from mlkernels.recipes.data.sources import open_process_exit_stack, read_splits
from mlkernels.recipes.errors import InputError, format_list
from mlkernels.recipes.images import read_geometry

logger = logging.getLogger(__name__)

BoxFrame = Literal["stored", "upright"]

# How each EXIF orientation maps stored to upright coordinates: (swap axes, flip x, flip y).
_AXIS_OPERATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


@dataclass(frozen=True)
class DetectionImages:
    """Image files and their bounding boxes.

    Attributes:
        paths: The image files.
        targets: For each image with `k` objects: `boxes`, float32 `[k, 4]`, as (x_min, y_min,
            x_max, y_max) in pixels of `read_image(path)`, clipped to the image; `labels`, int64
            `[k]`; `iscrowd`, bool `[k]`, which also marks VOC's difficult objects; and `area`,
            float32 `[k]`.
        image_sizes: The (height, width) of each image after EXIF rotation.
        class_names: The name of each class.
        description: The format and the source.
    """

    paths: Sequence[Path]
    targets: Sequence[dict[str, Tensor]]
    image_sizes: Sequence[tuple[int, int]]
    class_names: Sequence[str]
    description: str = "memory"

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, indices: Sequence[int]) -> "DetectionImages":
        """Return the images at `indices`, in that order."""
        return replace(
            self,
            paths=[self.paths[index] for index in indices],
            targets=[self.targets[index] for index in indices],
            image_sizes=[self.image_sizes[index] for index in indices],
        )

    def summarize(self) -> str:
        """Return one line with the image, box and class counts and the source."""
        box_count = sum(len(target["labels"]) for target in self.targets)
        return (
            f"{len(self):,} images, {box_count:,} boxes and {len(self.class_names):,} classes "
            f"from {self.description}"
        )

    def to_coco(self) -> dict[str, Any]:
        """Return a COCO document for `pycocotools`.

        Image ids are indices into `paths`, and category ids are labels. Annotation ids start at
        1, because `COCOeval` treats a match with id 0 as no match.
        """
        annotations: list[dict[str, Any]] = []
        for image_id, target in enumerate(self.targets):
            columns = (target[key].tolist() for key in ("boxes", "labels", "iscrowd", "area"))
            for (x_min, y_min, x_max, y_max), label, iscrowd, area in zip(*columns, strict=True):
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": image_id,
                        "category_id": label,
                        "bbox": [x_min, y_min, x_max - x_min, y_max - y_min],
                        "iscrowd": int(iscrowd),
                        "area": area,
                    }
                )
        images = [
            {"id": index, "file_name": str(self.paths[index]), "height": height, "width": width}
            for index, (height, width) in enumerate(self.image_sizes)
        ]
        categories = [{"id": index, "name": name} for index, name in enumerate(self.class_names)]
        return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def load_boxes(
    path: Path | str,
    val: Path | str | None = None,
    *,
    images: Path | str | None = None,
    val_images: Path | str | None = None,
    data_format: str | None = None,
    box_frame: BoxFrame | None = None,
) -> tuple[DetectionImages, DetectionImages | None]:
    """Read the bounding boxes of a COCO, Pascal VOC or YOLO data set.

    Args:
        path: A directory, a zip archive or an annotation file.
        val: The validation set. The default is the validation or test split of `path`.
        images: The directory of the images, if it is not near the annotations.
        val_images: The directory of the validation images. The default is `images`.
        data_format: "coco", "voc" or "yolo". By default it is detected.
        box_frame: Whether boxes refer to the "stored" pixels of a photo with an EXIF orientation,
            or to the "upright" image. By default the annotated width and height decide.

    Returns:
        The training images, and the validation images with the same classes, or `None`.

    Raises:
        InputError: If the data is malformed, or its layout is ambiguous.
    """
    if box_frame not in (None, "stored", "upright"):
        raise InputError(f'box_frame must be "stored", "upright" or None, got {box_frame!r}')
    with open_process_exit_stack() as cleanup:
        options = ReadOptions(with_boxes=True, cleanup=cleanup)
        splits = read_splits(path, val, images, val_images, data_format, options)
    class_names = splits.train.class_names
    train = _convert_annotations(splits.train, class_names, splits.data_format, box_frame)
    if splits.val is None:
        return train, None
    groups = find_duplicate_groups(splits.train.paths + splits.val.paths)
    if overlap_count := np.count_nonzero(groups[len(train) :] < len(train)):
        logger.warning("%d validation images are also training images", overlap_count)
    return train, _convert_annotations(splits.val, class_names, splits.data_format, box_frame)


def _convert_annotations(
    annotations: Annotations, class_names: list[str], data_format: str, box_frame: BoxFrame | None
) -> DetectionImages:
    try:
        class_indices = np.asarray(annotations.class_indices)
        labels = remap_classes(class_indices, annotations.class_names, class_names)
    except InputError as error:
        raise InputError(f"{annotations.description} has {error}") from None
    image_indices = np.asarray(annotations.image_indices)
    boxes = np.array(annotations.boxes, np.float64).reshape(-1, len(Box._fields))
    is_valid = np.isfinite(boxes[:, :4]).all(1) & (boxes[:, 2:4] >= boxes[:, :2]).all(1)
    if not is_valid.all():
        index = is_valid.argmin()
        raise InputError(
            f"{annotations.description}: a box of {annotations.paths[image_indices[index]]} has "
            f"a negative or non-finite size: corners {boxes[index, :4].tolist()}"
        )

    geometries = [read_geometry(path) for path in annotations.paths]
    declared_sizes = annotations.declared_sizes or [None] * len(geometries)
    frames = _select_frames(annotations, geometries, declared_sizes, box_frame)
    order = image_indices.argsort(stable=True)
    rows_by_image = np.split(order, image_indices[order].searchsorted(range(1, len(geometries))))
    targets = []
    for rows, (width, height, orientation), declared_size, frame in zip(
        rows_by_image, geometries, declared_sizes, frames, strict=True
    ):
        swap_axes, flip_x, flip_y = _AXIS_OPERATIONS[orientation if frame == "stored" else 1]
        frame_size: tuple[float, float] = (height, width) if swap_axes else (width, height)
        if annotations.has_normalized_boxes:
            frame_size = (1, 1)
        elif declared_size and not _is_transposed(declared_size, frame_size):
            frame_size = declared_size  # Differs if the images were resized after annotation.
        corners = (boxes[rows, :4].reshape(-1, 2, 2) / frame_size).clip(0, 1)
        corners = corners[..., ::-1] if swap_axes else corners
        corners = np.sort(np.where([flip_x, flip_y], 1 - corners, corners), 1) * (width, height)
        area = boxes[rows, 5] * width * height / np.prod(frame_size)
        area = np.where(np.isnan(area), (corners[:, 1] - corners[:, 0]).prod(1), area)
        targets.append(
            {
                "boxes": torch.tensor(corners.reshape(-1, 4), dtype=torch.float32),
                "labels": torch.tensor(labels[rows]),
                "iscrowd": torch.tensor(boxes[rows, 4] != 0),
                "area": torch.tensor(area, dtype=torch.float32),
            }
        )
    return DetectionImages(
        [Path(path) for path in annotations.paths],
        targets,
        [(height, width) for width, height, _ in geometries],
        class_names,
        f"{annotations.description} ({data_format})",
    )


def _is_transposed(size: Sequence[float], other_size: Sequence[float]) -> bool:
    """Return whether one (width, height) is landscape and the other portrait."""
    return (size[0] - size[1]) * (other_size[0] - other_size[1]) < 0


def _select_frames(
    annotations: Annotations,
    geometries: list[tuple[int, int, int]],
    declared_sizes: Sequence[tuple[float, float] | None],
    box_frame: BoxFrame | None,
) -> list[BoxFrame]:
    """Decide for each image whether its boxes refer to the stored or the upright pixels."""
    if box_frame is not None:
        return [box_frame] * len(geometries)
    # Only a 90-degree rotation of a non-square image shows in the declared size.
    inferred_frames: dict[int, BoxFrame] = {}
    for index, ((width, height, orientation), size) in enumerate(
        zip(geometries, declared_sizes, strict=True)
    ):
        is_transposed = size is not None and _is_transposed(size, (width, height))
        if orientation >= 5 and size and width != height:
            inferred_frames[index] = "stored" if is_transposed else "upright"
        elif is_transposed:
            raise InputError(
                f"{annotations.description} gives {annotations.paths[index]} the (width, height) "
                f"{size}, but the image is {(width, height)}, so it may have been rotated after "
                'annotation. Correct it, or pass box_frame="upright" to use the boxes unchanged.'
            )
    observed_frames = set(inferred_frames.values())
    default: BoxFrame = "stored" if observed_frames == {"stored"} else "upright"
    undecided = [
        path
        for index, path in enumerate(annotations.paths)
        if geometries[index][2] != 1 and index not in inferred_frames
    ]
    if undecided and len(observed_frames) != 1:
        logger.warning(
            'Boxes are assumed to refer to the EXIF-rotated image (see box_frame="stored"): %s',
            format_list(undecided),
        )
    return [inferred_frames.get(index, default) for index in range(len(geometries))]
