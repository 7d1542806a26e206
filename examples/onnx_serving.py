"""Tag images with a file from `mlkernels export`, on onnxruntime, Pillow and numpy alone.

python examples/onnx_serving.py model/model.onnx photo.jpg ...

Beyond this script, `mlkernels predict` reads HEIC, and 16-bit color with unused high bits.
"""

import argparse
import json

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


class Tagger:
    """Takes the classes, thresholds and preprocessing from the model's metadata."""

    def __init__(self, model_path):
        self.session = onnxruntime.InferenceSession(model_path)
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.class_names = json.loads(metadata["class_names"])
        self.multi_label = json.loads(metadata["multi_label"])
        self.thresholds = json.loads(metadata["thresholds"])
        self.config = json.loads(metadata["preprocessing"])

    def read_pixels(self, path):
        """Return the model's input, float32 `[3, height, width]`."""
        config = self.config
        with Image.open(path) as file:
            file.draft(None, config["draft_size"])
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith(("I", "F")):  # `convert` would clip these.
            image = convert_to_8_bit(image, config["bit_depth"] or 16)
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, tuple(config["alpha_background"]))
            image = Image.alpha_composite(background, image.convert("RGBA"))
        height, width = config["size"]
        image = image.convert("RGB").resize(
            (width, height), Image.Resampling.BICUBIC, reducing_gap=config["reducing_gap"]
        )
        mean, std = np.float32(config["mean"]), np.float32(config["std"])
        return ((np.asarray(image, np.float32) / config["divisor"] - mean) / std).transpose(2, 0, 1)

    def tag(self, path):
        """Return the probability of each predicted label, most probable first."""
        # One image a call: an int8 model derives its activation scales from the whole batch.
        ((probabilities,),) = self.session.run(None, {"pixels": self.read_pixels(path)[None]})
        order = np.argsort(-probabilities, kind="stable")
        if self.multi_label:
            indices = order[(probabilities >= np.float32(self.thresholds))[order]]
        else:
            indices = order[:1]
        return {self.class_names[index]: float(probabilities[index]) for index in indices}


def convert_to_8_bit(image, bit_depth):
    samples = np.asarray(image)
    samples = (samples * 255).round() if image.mode == "F" else samples >> (bit_depth - 8)
    if not 0 <= samples.min() <= samples.max() <= 255:
        raise ValueError(f"pixel values of mode {image.mode} are outside the model's range")
    return Image.fromarray(samples.astype(np.uint8))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("images", nargs="+")
    args = parser.parse_args(argv)
    tagger = Tagger(args.model)
    for path in args.images:
        print(json.dumps({"path": path, "labels": tagger.tag(path)}))


if __name__ == "__main__":
    main()
