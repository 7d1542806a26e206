"""COCO and LVIS JSON: an image has the categories of its annotations."""

import mmap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlkernels.recipes.data.annotations import (
    Annotations,
    Box,
    DataFormat,
    NoLabelsError,
    ReadOptions,
    format_scalar,
    make_unique_names,
    parse_size,
)
from mlkernels.recipes.data.files import list_annotation_files, parse_json, read_text
from mlkernels.recipes.data.image_paths import resolve_image_paths
from mlkernels.recipes.data.sparse_labels import NEGATIVE, UNKNOWN
from mlkernels.recipes.data.split_names import get_split, is_plain_split_name
from mlkernels.recipes.errors import InputError, format_list

_LABEL_FIELDS = ("image_id", "category_id")
_BOX_FIELDS = ("bbox", "area", "iscrowd")


def detect_coco(root: Path) -> list[Path]:
    """Return the JSON files that have COCO's keys."""
    json_files = list_annotation_files(root, ".json")
    paths = list(filter(_has_coco_keys, json_files))
    # The COCO download has captions and keypoints beside the instances.
    paths = [path for path in paths if path.stem.startswith("instances")] or paths
    if splits := {get_split(path.stem) for path in paths} - {None}:
        # The reader must report a corrupt train.json, or val.json would become the training set.
        paths += [
            path
            for path in json_files
            if get_split(path.stem) in {"train", "val"} - splits
            and is_plain_split_name(path.stem.removeprefix("instances"))
        ]
    return paths


def _has_coco_keys(path: Path) -> bool:
    if path.stat().st_size == 0:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        has_names = any(data.find(key) >= 0 for key in (b'"file_name"', b'"coco_url"'))
        return has_names and data.find(b'"images"') >= 0


def read_coco(path: Path, options: ReadOptions) -> Iterator[Annotations]:
    """Read a COCO file. In LVIS, a class that is neither annotated nor negative is unknown."""
    fields = _LABEL_FIELDS + _BOX_FIELDS * options.with_boxes

    def reduce_record(record: dict[str, Any]) -> dict[str, Any]:
        if "coco_url" in record:  # LVIS v1 has no `file_name`.
            record.setdefault("file_name", "/".join(str(record["coco_url"]).split("/")[-2:]))
        # Polygons are most of a file, so they are dropped while it is parsed.
        is_annotation = "image_id" in record and "file_name" not in record
        return {key: record.get(key) for key in fields} if is_annotation else record

    document = parse_json(read_text(path), path, object_hook=reduce_record)
    images = _get_records(document, path, "images", "id", "file_name")
    categories = _get_records(document, path, "categories", "id", "name")
    records = _get_records(document, path, "annotations", *_LABEL_FIELDS)
    image_indices = _index_by_id(images, range(len(images)), path)
    names = _index_by_id(categories, [format_scalar(c["name"]) for c in categories], path)
    names = make_unique_names(names)

    def get_listed(values: dict[str, Any], key: object, record_type: str) -> Any:
        if (key := format_scalar(key)) not in values:
            raise InputError(f"{path} refers to {record_type} {key:.80}, which it does not list")
        return values[key]

    annotations = Annotations(str(path), list(names.values()), has_class_list=True)
    for index, record in enumerate(records):
        name = get_listed(names, record["category_id"], "category")
        if options.with_boxes:
            if name == "empty" and not record["bbox"]:  # COCO Camera Traps' background images.
                continue
            annotations.boxes.append(_parse_box(record, f"{path}: annotations[{index}]"))
        annotations.add_label(get_listed(image_indices, record["image_id"], "image"), name)
    if options.with_boxes:
        annotations.declared_sizes = [parse_size(i.get("width"), i.get("height")) for i in images]
    elif "" not in options.negative_labels and any("neg_category_ids" in i for i in images):
        annotations.default_label = annotations.missing_label = UNKNOWN
        for index, image in enumerate(images):
            keys = image.get("neg_category_ids") or []
            for key in keys if isinstance(keys, list) else [keys]:
                annotations.add_label(index, get_listed(names, key, "category"), NEGATIVE)
    file_names = [format_scalar(image["file_name"]) for image in images]
    del document, images, records
    annotations.paths = resolve_image_paths(file_names, path, options.images)
    yield annotations


def _get_records(document: Any, path: Path, section: str, *fields: str) -> list[dict[str, Any]]:
    records = document.get(section) if isinstance(document, dict) else None
    if not isinstance(records, list) or not records:
        error_type = InputError if section == "images" else NoLabelsError
        raise error_type(f'{path} is not COCO JSON with labels: it has no "{section}"')
    for index, record in enumerate(records):
        for field in fields:
            if not isinstance(record, dict) or record.get(field) is None:
                raise InputError(f'{path}: {section}[{index}] has no "{field}"')
    return records


def _index_by_id(records: list[dict[str, Any]], values: Any, path: Path) -> dict[str, Any]:
    ids = [format_scalar(record["id"]) for record in records]
    if repeated := [key for key, count in Counter(ids).items() if count > 1]:
        raise InputError(f"{path}: ids occur more than once: {format_list(repeated)}")
    return dict(zip(ids, values, strict=True))


def _parse_box(record: dict[str, Any], source: str) -> Box:
    try:
        x, y, width, height = map(float, record["bbox"])
        area = float(record["area"] or "nan")
        return Box(x, y, x + width, y + height, bool(int(record["iscrowd"] or 0)), area)
    except (TypeError, ValueError) as error:
        raise InputError(
            f'{source} must have a "bbox" [x, y, width, height], and numbers for "area" and '
            f'"iscrowd"; got {record!r:.200}'
        ) from error


COCO = DataFormat(
    "coco", detect_coco, read_coco, ("images", "negative_labels", "with_boxes"), (".json",)
)
