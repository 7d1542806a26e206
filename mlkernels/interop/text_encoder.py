"""Embedding class names with a text model. Requires transformers."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from mlkernels.interop.transformers_backbone import load_weights

_BATCH_SIZE = 256
_MAX_REPORTED_NAMES = 10


class TextEncoder:
    """A sentence encoder, CLIP or SigLIP, with its tokenizer.

    Args:
        name: A Hugging Face Hub id, or a directory.
        device: The device on which the text is embedded.

    Attributes:
        model: The transformers model. That of CLIP or SigLIP includes the image encoder.
    """

    def __init__(self, name: str | os.PathLike[str], device: torch.device | str = "cpu") -> None:
        import transformers

        # AutoModel would drop the projection of the first, and does not support the others.
        architectures = transformers.AutoConfig.from_pretrained(name).architectures
        model_class = transformers.AutoModel
        for class_name in ("CLIPTextModelWithProjection", "SiglipTextModel", "Siglip2TextModel"):
            if architectures == [class_name]:
                model_class = getattr(transformers, class_name)
        # A sentence encoder's checkpoint may lack BERT's pooler, which is not used.
        self.model = load_weights(model_class, name, ("pooler.",)).to(device)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    @torch.no_grad()
    def embed_names(self, names: Sequence[str], lowercase: bool = False) -> Tensor:
        """Return float32 unit vectors `[N, D]` on the CPU. An underscore is read as a space.

        Args:
            names: The N class names.
            lowercase: SigLIP 2 is trained on lowercase text, but its tokenizer keeps the case.

        Raises:
            ValueError: If a name is empty, is too long for the model or has an unknown token, since
                different names would then share a vector.
        """
        if isinstance(names, str) or not len(names):
            raise ValueError(f"expected a list of one or more class names, got {names!r}")
        config = self.model.config.get_text_config()
        max_length = min(
            self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 2**20)
        )
        # SigLIP pools the last position, and is trained on unmasked padding of a fixed length.
        is_siglip = config.model_type.startswith("siglip")
        texts = [(name.lower() if lowercase else name).replace("_", " ") for name in names]
        self._check_tokenization(names, texts, max_length)
        padding = (
            {"padding": "max_length", "max_length": max_length} if is_siglip else {"padding": True}
        )
        vectors = []
        starts = range(0, len(texts), _BATCH_SIZE)
        is_silent = len(starts) == 1 or bool(os.environ.get("TQDM_DISABLE"))
        for start in tqdm(starts, "Embedding names", leave=False, disable=is_silent or None):
            batch = self._tokenizer(
                texts[start : start + _BATCH_SIZE],
                return_tensors="pt",
                return_attention_mask=not is_siglip,
                **padding,
            )
            vectors.append(_encode_batch(self.model, batch.to(self.model.device)).cpu())
        return F.normalize(torch.cat(vectors), dim=1)

    def _check_tokenization(self, names: Sequence[str], texts: list[str], max_length: int) -> None:
        tokenizer = self._tokenizer
        # Without special tokens: CLIP's end-of-text token is also its unknown token.
        token_ids = tokenizer(texts, add_special_tokens=False)["input_ids"]
        max_token_count = max_length - tokenizer.num_special_tokens_to_add()
        invalid_names = [
            name
            for name, ids in zip(names, token_ids, strict=True)
            if not 1 <= len(ids) <= max_token_count or tokenizer.unk_token_id in ids
        ]
        if invalid_names:
            raise ValueError(
                f"{tokenizer.name_or_path} cannot embed {len(invalid_names)} of the names: "
                f"{invalid_names[:_MAX_REPORTED_NAMES]}. Each needs 1 to {max_token_count} tokens, "
                "none of them unknown. Rename them, or use a model for their language."
            )


def _encode_batch(model: Any, batch: Any) -> Tensor:
    if hasattr(model, "get_text_features"):
        return model.get_text_features(**batch).pooler_output
    output = model(**batch)
    if "text_embeds" in output:
        return output.text_embeds
    if model.config.model_type.startswith(("clip", "siglip")):
        return output.pooler_output
    return (output.last_hidden_state * batch["attention_mask"][..., None]).sum(1)
