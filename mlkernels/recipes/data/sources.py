"""Reading the annotations of the training and validation splits, in any format."""

import atexit
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from mlkernels.recipes.data.annotations import Annotations, NoLabelsError, ReadOptions
from mlkernels.recipes.data.archives import unpack_if_zip
from mlkernels.recipes.data.arguments import get_flag
from mlkernels.recipes.data.formats import FORMATS, SIDECARS
from mlkernels.recipes.data.inventory import describe_unread, list_unread_files, replace_origins
from mlkernels.recipes.data.layout import Source, find_sources
from mlkernels.recipes.errors import InputError

logger = logging.getLogger(__name__)

PathLike = Path | str


@dataclass(frozen=True)
class Splits:
    """The annotations of a data set, and the name of their format."""

    data_format: str
    train: Annotations
    val: Annotations | None


@contextmanager
def open_process_exit_stack() -> Iterator[ExitStack]:
    """Yield a stack that is closed at interpreter exit, or at once if the block raises."""
    with ExitStack() as stack:
        yield stack
        atexit.register(stack.pop_all().close)


def read_splits(
    path: PathLike,
    val: PathLike | None,
    images: PathLike | None,
    val_images: PathLike | None,
    data_format: str | None,
    options: ReadOptions,
) -> Splits:
    """Detect the layout of `path` and read it. The arguments are those of `load_data`.

    What is not read is logged, and appended to `options.unread`.
    """
    if data_format is not None and data_format not in FORMATS:
        raise InputError(f"data_format must be one of {', '.join(FORMATS)}; got {data_format!r}")
    given_format = FORMATS[data_format] if data_format else None
    given_format = given_format or (SIDECARS if options.sidecar_suffix else None)

    def unpack_path(path: PathLike) -> Path:
        if not Path(path).exists():
            raise InputError(f"{path} does not exist")
        directory = options.cleanup.enter_context(unpack_if_zip(path))
        if directory != Path(path):
            options.origins[str(directory)] = str(path)
        return directory

    try:
        roots = [unpack_path(root) for root in (path, val) if root]
        options = replace(options, images=unpack_path(images) if images else None)
        source, val_source = find_sources(roots[0], given_format, ignore_val=bool(val))
        _validate_options(source, options)
        train_splits = source.data_format.read(source.path, options)
        train = next(train_splits)

        # The validation set is parsed as the training set was, whatever its own cells suggest.
        options = replace(
            options,
            images=unpack_path(val_images) if val_images else options.images,
            label_separator=train.label_separator or options.label_separator,
            multi_label=options.multi_label or train.multi_label,
        )
        val_split: Annotations | None
        if val:
            first_source, val_source = find_sources(roots[1], given_format)
            val_source = val_source or first_source
            *_, val_split = val_source.data_format.read(val_source.path, options)
        elif val_images and not val_source:
            raise InputError("--val-images requires a separate validation file; pass it as --val")
        else:
            val_split = _read_own_val_split(train, train_splits, val_source, options)

        splits = [split for split in (train, val_split) if split]
        paths = [source.path, *([val_source.path] if val_source and val_split else [])]
        is_chosen = given_format is not None or not roots[0].is_dir()
        options.unread.extend(list_unread_files(roots, paths, splits, is_chosen))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    except InputError as error:
        error.args = (replace_origins(str(error), options.origins),)
        raise
    if options.unread:
        logger.warning("%s", replace_origins(describe_unread(options.unread), options.origins))
    return Splits(source.data_format.name, train, val_split)


def _read_own_val_split(
    train: Annotations, splits: Iterator[Annotations], source: Source | None, options: ReadOptions
) -> Annotations | None:
    """Read `source`, or else the next of `splits`. Return `None` if that has no labels."""
    try:
        val = next(source.data_format.read(source.path, options) if source else splits, None)
    except NoLabelsError as error:
        options.unread.append(f"a validation split ({error})")
        return None
    # Unlabeled test images are often in `test/unknown/`, or have a placeholder as their label.
    names = val.class_names if val else []
    has_placeholder = len(names) == 1 and names[0] not in train.class_names
    return None if has_placeholder and source and source.split == "test" else val


def _validate_options(source: Source, options: ReadOptions) -> None:
    """Reject an option that the format would ignore."""
    if options.with_boxes and "with_boxes" not in source.data_format.options:
        raise InputError(f"{source.path} has no boxes: expected COCO, Pascal VOC or YOLO files")
    for name in dict.fromkeys(name for f in FORMATS.values() for name in f.options):
        if getattr(options, name) and name not in source.data_format.options:
            formats = ", ".join(f.name for f in FORMATS.values() if name in f.options)
            raise InputError(
                f"{get_flag(name)} applies to the formats {formats}, but {source.path} was "
                f"detected as {source.data_format.name}; pass the annotation file, or --data-format"
            )
