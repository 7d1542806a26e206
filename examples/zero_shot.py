"""Score an image against class names, without training, and plot where the best three are.

python examples/zero_shot.py photo.jpg otter "pickup truck" tulip
"""

import argparse

from mlkernels import from_class_names, viz
from mlkernels.recipes import Classifier


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("names", nargs="+")
    parser.add_argument("--backbone", default="google/siglip2-base-patch16-224")
    parser.add_argument("--out", default="zero_shot.png")
    args = parser.parse_args(argv)

    model = from_class_names(args.names, args.backbone)
    classifier = Classifier.from_model(model)
    for name, score in zip(args.names, classifier.predict(args.image).tolist(), strict=True):
        print(f"{score:.2f} {name}")
    figure = viz.class_attention(model, classifier.pixels(args.image), class_names=args.names)
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
