import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import BertConfig, BertModel, BertTokenizer

from mlkernels.recipes.words import embed_names

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "grun", "dark"]


@pytest.fixture
def text_model(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)).save_pretrained(
        tmp_path / "text"
    )
    BertTokenizer({word: i for i, word in enumerate(WORDS)}).save_pretrained(tmp_path / "text")
    return str(tmp_path / "text")


def test_name_embedding_has_unit_norm_and_ignores_padding(text_model):
    vectors = embed_names(["red", "dark_dark_red", "dark dark red"], text_model)
    assert_close(vectors.norm(dim=1), torch.ones(3))
    assert_close(vectors[:1], embed_names(["red"], text_model))
    assert_close(vectors[1], vectors[2])
    assert not torch.allclose(vectors[0], vectors[1])
    with pytest.raises(ValueError, match="a list"):
        embed_names("red", text_model)


@pytest.mark.parametrize("name", ["狐", "red 鹿", "", "red " * 600], ids=lambda name: name[:8])
def test_name_that_the_model_cannot_represent_raises(text_model, name):
    with pytest.raises(ValueError, match=rf"1 of the names: \['{name}'\]"):
        embed_names(["red", name], text_model)


@pytest.mark.parametrize(
    "architecture",
    ["CLIPModel", "CLIPTextModel", "CLIPTextModelWithProjection", "SiglipModel", "SiglipTextModel"],
)
def test_clip_and_siglip_give_their_text_embedding(architecture, tmp_path):
    model_class, names = getattr(transformers, architecture), ["red", "dark dark red"]
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    text = sizes | {"vocab_size": 8, "max_position_embeddings": 9, "intermediate_size": 16}
    text |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    vision = sizes | {"image_size": 4, "patch_size": 2, "intermediate_size": 16}
    config = text if "Text" in architecture else {"text_config": text, "vision_config": vision}
    model = model_class(model_class.config_class(**config)).eval()
    tokenizer = BertTokenizer(
        {word: index for index, word in enumerate(WORDS)},
        model_input_names=["input_ids", "attention_mask"],
    )
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    padding = {"padding": "max_length", "max_length": 9} if "Siglip" in architecture else {}
    for name, actual in zip(names, embed_names(names, tmp_path), strict=True):
        input_ids = tokenizer([name], return_tensors="pt", **padding)["input_ids"]
        images = {} if "Text" in architecture else {"pixel_values": torch.zeros(1, 3, 4, 4)}
        output = model(input_ids=input_ids, **images)
        (expected,) = output["text_embeds" if "text_embeds" in output else "pooler_output"]
        assert_close(actual, expected / expected.norm())
