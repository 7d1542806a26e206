"""Word vectors for `ZeroShotMLDecoder`, from a text model. Requires transformers."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from mlkernels.interop.text_encoder import TextEncoder

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def embed_names(names: Sequence[str], model: Path | str = DEFAULT_MODEL) -> Tensor:
    """Embed class names with a text model.

    Args:
        names: The N class names. An underscore is read as a space.
        model: A Hugging Face model ID or directory. For CLIP and SigLIP, a vector is the text
            embedding; for other encoders, it is the mean of the last layer's tokens.

    Returns:
        Unit vectors [N, word_dim], in float32.

    Raises:
        ValueError: If a name is empty, is too long for the model or has an unknown token, since
            different names would then share a vector.
    """
    return TextEncoder(model).embed_names(names)
