"""The model card: a `README.md` with the Hugging Face Hub's front matter."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mlkernels.interop.storage import CONFIG_NAME
from mlkernels.recipes.atomic_files import write_atomically

MODEL_CARD_NAME = "README.md"

_MAX_LISTED_CLASSES = 200
# The Hub rejects any other `license`, which goes in `license_name` instead.
_HUB_LICENSE_PATTERN = r"mit|apache-2\.0|bsd-[23]-clause|a?gpl-3\.0|cc-by(-nc)?(-sa)?-4\.0"
_CHECKSUM_TEMPLATE = "\n<!-- Saving the model rewrites this file, unless it is edited. {} -->\n"
_USAGE = """\
With `mlkernels-heads[recipes]` installed, and `MODEL` this directory or its Hub id:

```sh
mlkernels predict MODEL photos/
```

```python
from mlkernels.recipes import load_classifier

for prediction in load_classifier("MODEL").tag(["photo.jpg"]):
    print(prediction.path, prediction.labels)
```"""


def write_model_card(directory: Path) -> None:
    """Describe the classifier saved in `directory`, unless its README.md is the user's own.

    Only a card that still matches the checksum on its last line is replaced.
    """
    path = directory / MODEL_CARD_NAME
    if path.exists():
        text = path.read_text("utf-8", errors="replace")
        if text != _append_checksum(text.rpartition("\n<!--")[0]):
            return
    card = _render_card(json.loads((directory / CONFIG_NAME).read_bytes()))
    write_atomically(path, _append_checksum(card).encode())


def _append_checksum(text: str) -> str:
    return text + _CHECKSUM_TEMPLATE.format(hashlib.sha256(text.encode()).hexdigest()[:16])


def _render_card(config: Mapping[str, Any]) -> str:
    metadata, names = config["metadata"], config["class_names"]
    label_type = "multi-label" if metadata["task"]["multi_label"] else "single-label"
    backbone, license_name = _get_backbone(config["backbone"])
    front_matter: dict[str, Any] = {
        "library_name": "mlkernels",
        "pipeline_tag": "image-classification",
        "tags": ["mlkernels", "image-classification", label_type],
    }
    if license_name and re.fullmatch(_HUB_LICENSE_PATTERN, license_name):
        front_matter["license"] = license_name
    elif license_name:
        front_matter |= {"license": "other", "license_name": license_name}
    listed_names = [json.dumps(name, ensure_ascii=False) for name in names[:_MAX_LISTED_CLASSES]]
    if omitted_count := len(names) - len(listed_names):
        listed_names.append(f"and {omitted_count:,} more, in {CONFIG_NAME}")
    blocks = [
        f"---\n{yaml.safe_dump(front_matter, sort_keys=False)}---",
        f"# A {label_type} image classifier of {len(names):,} classes",
        f"Backbone: `{backbone}`. The license of its published weights is "
        f"{f'`{license_name}`' if license_name else 'not recorded'}.",
        "## Usage",
        _USAGE,
        "## Metrics",
        _render_metrics(metadata.get("training", {})),
        "## Preprocessing",
        "Rotate the image by its EXIF orientation, composite it on white, and resize all of it to "
        "`size` (height, width) bicubically, with antialiasing. Divide by 255, subtract `mean` and "
        "divide by `std`.",
        f"```json\n{json.dumps(config['preprocessing'])}\n```",
        "## Classes",
        f"In the order of the logits; {CONFIG_NAME} holds any thresholds.",
        # In a code block and quoted, so that no name is read as Markdown or HTML.
        "\n".join(["```text", *listed_names, "```"]),
    ]
    return "\n\n".join(blocks) + "\n"


def _get_backbone(description: Mapping[str, Any]) -> tuple[str, str | None]:
    """Return the backbone's name and license. Other fields may hold local paths."""
    if source := description.get("arguments", {}).get("pretrained_source"):  # A Hub model.
        return source["name"], source["license"]
    pretrained_cfg = description.get("pretrained_cfg") or {}
    name = ".".join(filter(None, [description.get("name"), pretrained_cfg.get("tag")]))
    return name if re.fullmatch(r"[\w.-]+", name) else "custom", pretrained_cfg.get("license")


def _render_metrics(training: Mapping[str, Any]) -> str:
    metrics = training.get("metrics") or {}
    rows = [f"| {k} | {v:.1f} |" for k, v in metrics.items() if v is not None and math.isfinite(v)]
    if not rows:
        return "None are recorded. `mlkernels evaluate MODEL DATA` measures them."
    source = training.get("metrics_source", "held-out images")
    caption = f"At the end of training, on {source}:\n"
    return "\n".join([caption, "| Metric | Percent |", "| --- | --- |", *rows])
