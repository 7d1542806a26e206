"""The stored VOC accuracy of every head on every backbone, which the report plots."""

import re

from benchmarks.accuracy.results import BACKBONES, build_parser
from benchmarks.harness.results import STORED_ACCURACY_PATH, Results
from benchmarks.tradeoff.grid import BLEND
from benchmarks.tradeoff.models import BackboneModels
from mlkernels.recipes import Settings, load_data


def main(argv=None):
    parser = build_parser(__doc__)
    parser.add_argument("--filter", type=re.compile, default="", help="matches 'backbone, head'")
    parser.add_argument("--long", action="store_true", help="quantize every model, not only blends")
    arguments, device = parser.parse_args(argv), Settings().device
    data = load_data(arguments.data / "voc")
    command = "python -m benchmarks.accuracy.tradeoff DATA"
    results = Results.start(device, command, append_to=STORED_ACCURACY_PATH)
    counts = f"{len(data.train)} training and {len(data.val)} validation images"
    results.data = f"PASCAL VOC subset; {counts}"
    for backbone in BACKBONES:
        models = BackboneModels(backbone, data.train, data.val, arguments.cache, device)
        for head in models.heads:
            if arguments.filter.search(f"{backbone}, {head}"):
                classifier, point = models.train(head)
                results.add_point(point)
                if head == BLEND or arguments.long:
                    results.add_point(models.quantize(classifier, point)[1])
                results.metric = models.metric
                results.save(STORED_ACCURACY_PATH)


if __name__ == "__main__":
    main()
