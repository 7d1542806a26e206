"""A tiny SigLIP with random weights, saved as on the Hub."""

import string

import torch
import transformers

EMBED_DIM, IMAGE_SIZE, MAX_LENGTH = 16, 16, 24
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
TOKENS += [prefix + c for c in string.ascii_lowercase + string.digits for prefix in ("", "##")]


def build_siglip(model_class=transformers.SiglipModel, **vision_options):
    sizes = {"hidden_size": EMBED_DIM, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes["intermediate_size"] = 24
    text = sizes | {"vocab_size": len(TOKENS), "max_position_embeddings": MAX_LENGTH}
    text |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    vision = sizes | {"image_size": IMAGE_SIZE, "patch_size": 4} | vision_options
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(model_class.config_class(text_config=text, vision_config=vision))
        for parameter in model.vision_model.head.parameters():  # Biases start at zero.
            parameter.add_(0.1 * torch.randn_like(parameter))
        model.logit_scale.fill_(2.5)
        model.logit_bias.fill_(-3)
    return model.eval()


def write_siglip(directory):
    build_siglip().save_pretrained(directory)
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    transformers.BertTokenizer(
        vocabulary, do_lower_case=False, model_input_names=["input_ids"]
    ).save_pretrained(directory)
    size = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
    transformers.SiglipImageProcessor(size=size).save_pretrained(directory)
    return directory
