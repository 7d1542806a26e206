"""Self-contained HTML pages. The templates escape every value."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from mlkernels.recipes.atomic_files import write_atomically
from mlkernels.recipes.evaluation.curves import Curve
from mlkernels.recipes.images import read_image
from mlkernels.recipes.tables import format_cell

_THUMBNAIL_SIZE = 224, 224
_MAX_CURVE_POINTS = 100


def write_page(path: Path, template_name: str, bit_depth: int | None, **values: Any) -> None:
    """Render a file of `templates/` with `values`, and write it to `path`.

    Args:
        path: The HTML file.
        template_name: The template's file name.
        bit_depth: That of the 16-bit images among the thumbnails.
        **values: The template's variables.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "cell": format_cell,
        "points": _format_points,
        "thumbnail": cache(lambda image_path: _encode_thumbnail(image_path, bit_depth)),
    }
    text = environment.get_template(template_name).render(values)
    write_atomically(path, text.encode(errors="backslashreplace"))  # File names need not be UTF-8.


def _encode_thumbnail(path: Path, bit_depth: int | None) -> str:
    """Return a data URL of the reduced image, which holds none of its metadata."""
    image = read_image(path, min_size=_THUMBNAIL_SIZE, bit_depth=bit_depth or 16)
    image.thumbnail(_THUMBNAIL_SIZE)
    image.save(buffer := io.BytesIO(), "JPEG", quality=70)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _format_points(curve: Curve) -> str:
    """Return SVG points (recall, 100 - precision) of the steps, whose area is the AP."""
    if not (point_count := len(curve.logits)):
        return ""
    positions = np.linspace(point_count - 1, 0, min(point_count, _MAX_CURVE_POINTS))
    indices = positions.round().astype(np.int64)
    stops = 100 * curve.true_positives[indices] / curve.true_positives[0]
    steps = zip([0, *stops[:-1]], stops, 100 * (1 - curve.precisions[indices]), strict=True)
    return " ".join(f"{start:.1f},{y:.1f} {stop:.1f},{y:.1f}" for start, stop, y in steps)
