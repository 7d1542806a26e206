"""Selecting the matmuls of an ONNX graph that tolerate dynamic int8 quantization.

In many ViTs, a few tokens have huge activations in one or two MLPs. With one scale for the tensor,
all other tokens round to zero: two such layers cost SigLIP 2 16 points of mAP. The outliers occur
for any image, so synthetic ones reveal them.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from PIL import Image

from mlkernels.recipes.images import Preprocessing
from mlkernels.recipes.inference.onnx_predictor import INPUT_NAME

# In ViT-S and SigLIP 2, ordinary layers have 0.01 to 0.08, and those with outliers 0.15 to 1.
_MAX_RELATIVE_ERROR = 0.1
_PROBE_GRID_SIZES = (4, 16)
_MAX_SAMPLED_ROWS = 64


def select_matmuls(path: Path, preprocessing: Preprocessing) -> list[str]:
    """Return the names of the `MatMul` nodes to quantize. It writes a file beside `path`.

    `Gemm` nodes, which compute logits from one vector for each image, are never selected.
    """
    model = onnx.load(path, load_external_data=False)
    weights = {tensor.name: tensor for tensor in model.graph.initializer if len(tensor.dims) == 2}
    nodes = [n for n in model.graph.node if n.op_type == "MatMul" and n.input[1] in weights]
    if not nodes:
        return []
    input_names = list(dict.fromkeys(node.input[0] for node in nodes))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in input_names)
    onnx.save(model, probe_path := path.with_name("probe.onnx"))
    session = onnxruntime.InferenceSession(probe_path, providers=["CPUExecutionProvider"])
    generator = np.random.default_rng(0)
    for size in _PROBE_GRID_SIZES:
        noise = Image.fromarray(generator.integers(0, 256, (size, size, 3), np.uint8))
        pixels = preprocessing.normalize(np.asarray(preprocessing.resize(noise))[None])
        inputs = dict(zip(input_names, session.run(input_names, {INPUT_NAME: pixels}), strict=True))
        nodes = [
            node
            for node in nodes
            if _is_accurate(
                inputs[node.input[0]],
                onnx.numpy_helper.to_array(weights[node.input[1]], str(path.parent)),
            )
        ]
    return [node.name for node in nodes]


def _is_accurate(x: np.ndarray, weight: np.ndarray) -> bool:
    """Simulate `x @ weight` in int8, and bound the relative error of the median row."""
    rows = x.reshape(-1, x.shape[-1])
    rows = rows[:: max(1, len(rows) // _MAX_SAMPLED_ROWS)]
    x_scale, weight_scale = (max(x.max(), 0) - min(x.min(), 0)) / 255, abs(weight).max(0) / 64
    expected = rows @ weight
    error = _round_to(rows, x_scale) @ _round_to(weight, weight_scale) - expected
    is_within = np.linalg.norm(error, axis=1) <= _MAX_RELATIVE_ERROR * np.linalg.norm(
        expected, axis=1
    )
    return bool(is_within.mean() >= 0.5)


def _round_to(values: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    scale = np.where(scale > 0, scale, 1)
    return np.asarray(np.round(values / scale) * scale)
