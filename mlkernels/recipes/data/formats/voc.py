"""Pascal VOC: one XML file for each image."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from mlkernels.recipes.data.annotations import (
    Annotations,
    Box,
    DataFormat,
    NoLabelsError,
    ReadOptions,
    parse_size,
)
from mlkernels.recipes.data.files import list_files, list_subdirectories, read_prefix, read_text
from mlkernels.recipes.data.image_paths import resolve_image_paths
from mlkernels.recipes.data.split_names import ANNOTATION_DIRECTORY_NAMES, get_split
from mlkernels.recipes.errors import InputError, format_list

_XML_DIRECTORY_NAMES = {*ANNOTATION_DIRECTORY_NAMES, "xml", "xmls"}
# The lists of ImageSets/Main to read, in order of preference.
_IMAGE_SETS = [("train", "val"), ("trainval", "test"), ("train", "test"), ("trainval",), ("train",)]


def detect_voc(root: Path) -> list[Path]:
    """Return `[root]` if it or its annotation subdirectory contains VOC files."""
    return [root] if _find_xml_directory(root) else []


def _find_xml_directory(root: Path) -> Path | None:
    named = [
        path for path in list_subdirectories(root) if path.name.lower() in _XML_DIRECTORY_NAMES
    ]
    for directory in [*named, root]:
        for path in list_files(directory, ".xml")[:10]:
            prefix = read_prefix(path).replace("\0", "")  # Also matches UTF-16.
            if "<annotation>" in prefix or "<annotation " in prefix:
                return directory
    return None


def read_voc(root: Path, options: ReadOptions) -> Iterator[Annotations]:
    """Read the XML files of `root`, split by `ImageSets/Main` if it exists."""
    directory = _find_xml_directory(root) if root.is_dir() else None
    if directory is None:
        raise NoLabelsError(f"{root} is not a directory of Pascal VOC <annotation> files")
    files = {path.stem: path for path in list_files(directory, ".xml")}
    for names in _IMAGE_SETS:
        image_sets = [root / "ImageSets" / "Main" / f"{name}.txt" for name in names]
        if all(path.is_file() and read_text(path).strip() for path in image_sets):
            break
    else:
        yield _read_files(list(files.values()), directory, get_split(root.name), options)
        return
    for image_set in image_sets:
        stems = dict.fromkeys(filter(None, map(str.strip, read_text(image_set).splitlines())))
        if missing := [stem for stem in stems if stem not in files]:
            error_type = NoLabelsError if len(missing) == len(stems) else InputError
            raise error_type(f"{image_set} lists images with no XML file: {format_list(missing)}")
        yield _read_files(
            [files[stem] for stem in stems], image_set, get_split(image_set.stem), options
        )


def _read_files(
    paths: Sequence[Path], source: Path, split: str | None, options: ReadOptions
) -> Annotations:
    annotations = Annotations(str(source), label_files=list(map(str, [source, *paths])))
    file_names = []
    for image_index, path in enumerate(paths):
        document = _parse_xml(path)
        file_names.append(document.findtext("{*}filename", "").strip() or path.stem)
        for element in document.iterfind("{*}object"):
            if not (name := element.findtext("{*}name", "").strip()):
                raise InputError(f"{path} has an <object> without a <name>")
            annotations.add_label(image_index, name)
            if options.with_boxes:
                annotations.boxes.append(_parse_box(element, path))
        if options.with_boxes:
            size = (
                document.findtext(f"{{*}}size/{{*}}{dimension}")
                for dimension in ("width", "height")
            )
            annotations.declared_sizes.append(parse_size(*size))
    if not annotations.class_names:
        raise NoLabelsError(f"The XML files of {source} contain no <object>")
    annotations.sort_classes()

    # <filename> becomes stale when files are renamed, so the XML file's own name comes first.
    pattern = paths[0].parent / "*.xml"
    stems = [path.stem for path in paths]
    full_names = [n if Path(n).stem == s else s for n, s in zip(file_names, stems, strict=True)]
    errors = []
    for names in (full_names, stems, file_names):
        try:
            annotations.paths = resolve_image_paths(names, pattern, options.images, split)
            return annotations
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _parse_xml(path: Path) -> ElementTree.Element:
    try:
        document = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path} is not valid XML: {error}") from error
    if document.tag.rpartition("}")[2] != "annotation":
        raise InputError(f"{path}: expected the root element <annotation>, got <{document.tag}>")
    return document


def _parse_box(element: ElementTree.Element, path: Path) -> Box:
    tags = ("xmin", "ymin", "xmax", "ymax")
    texts = [element.findtext(f"{{*}}bndbox/{{*}}{tag}", "") for tag in tags]
    try:
        x_min, y_min, x_max, y_max = map(float, texts)
    except ValueError as error:
        raise InputError(f"{path}: <bndbox> must have numbers for {tags}, got {texts}") from error
    is_difficult = element.findtext("{*}difficult", "").strip().lower() in ("1", "true")
    # VOC numbers pixels from 1, and both ends are inclusive.
    return Box(x_min - 1, y_min - 1, x_max, y_max, is_difficult)


VOC = DataFormat("voc", detect_voc, read_voc, ("images", "with_boxes"), (".xml",))
