"""The table of data formats. To add one, define a `DataFormat` in a new module and list it here."""

from mlkernels.recipes.data.formats.class_directories import CLASS_DIRECTORIES
from mlkernels.recipes.data.formats.coco import COCO
from mlkernels.recipes.data.formats.sidecars import SIDECARS
from mlkernels.recipes.data.formats.table.reader import TABLE
from mlkernels.recipes.data.formats.voc import VOC
from mlkernels.recipes.data.formats.yolo import YOLO

FORMATS = {
    data_format.name: data_format
    for data_format in (COCO, TABLE, VOC, YOLO, SIDECARS, CLASS_DIRECTORIES)
}
