"""Fine-tune TransFG on a directory for each class, report top-1 and plot the selected parts.

python examples/fine_grained.py birds/ --size 448
"""

import argparse
from pathlib import Path

import timm
import torch

from mlkernels import TransFG, save_pretrained
from mlkernels.recipes import Preprocessing, fit, load_data, predict, read_image, score
from mlkernels.viz import parts


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--backbone", default="vit_small_patch16_224.augreg_in21k_ft_in1k")
    parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--out", type=Path, default=Path("runs/fine_grained"))
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)

    data = load_data(args.data)
    vit = timm.create_model(args.backbone, pretrained=args.pretrained, img_size=args.size)
    model = TransFG(vit, data.task.num_classes, label_smoothing=0.1)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    config = timm.data.resolve_model_data_config(model)
    preprocess = Preprocessing((args.size, args.size), config["mean"], config["std"])

    fit(
        model,
        data.train.dataset(preprocess.augmented(mirror=True)),
        lambda model, images, labels: model(images, labels=labels).loss,
        torch.optim.AdamW(model.parameters(), args.lr),
        epochs=args.epochs,
    )
    save_pretrained(model, args.out, class_names=data.task.class_names, overwrite=True)

    inference_model = model.for_inference()
    logits = predict(inference_model, data.val.dataset(preprocess))
    top_1 = score(logits, data.val.targets)["top-1"]
    image = read_image(data.val.paths[0])
    parts(inference_model, preprocess(image), image=image).savefig(args.out / "parts.png")
    print(f"top-1 {top_1:.1f}; the model and parts.png are in {args.out}")


if __name__ == "__main__":
    main()
