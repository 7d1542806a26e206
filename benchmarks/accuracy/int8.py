"""The mAP that `mlkernels export --quantize --data` loses on VOC."""

import math
import tempfile
from pathlib import Path

from benchmarks.accuracy.results import build_parser, save_table
from mlkernels import load_config
from mlkernels.recipes import load_classifier, load_data
from mlkernels.recipes.inference.quantization import export_quantized

SETUP = "`export --quantize --data` of models that `train` saved for VOC; mAP in onnxruntime."


def main(argv=None):
    parser = build_parser(__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL")
    arguments, rows = parser.parse_args(argv), []
    data = load_data(arguments.data / "voc")
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model.int8.onnx")
            change = export_quantized(load_classifier(model), path, data, max_loss=math.inf)
            name, megabytes = load_config(model).backbone["name"], path.stat().st_size / 1e6
        print(f"{name}: {change}", flush=True)
        rows.append([name, change.float32, change.int8, megabytes])
    columns = ["Backbone", "float32", "int8", "int8 file, MB"]
    save_table("int8", arguments, "Int8", SETUP, columns, rows, "MODEL...")


if __name__ == "__main__":
    main()
