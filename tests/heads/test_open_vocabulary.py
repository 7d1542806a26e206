import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mlkernels import OpenVocabularyHead
from mlkernels.heads.open_vocabulary import head as head_module
from tests.harness.siglip import EMBED_DIM, build_siglip

TOKEN_COUNT = 6


def build_head(class_count=5, **options):
    head = OpenVocabularyHead(EMBED_DIM, class_count, num_heads=2, logit_bias=-1.0, **options)
    with torch.no_grad():
        for parameter in (head.scale, head.weight, head.bias):
            parameter.add_(0.3 * torch.randn_like(parameter))
    return head


@pytest.fixture
def tokens():
    return torch.randn(3, TOKEN_COUNT, EMBED_DIM)


@pytest.mark.parametrize("model_class", [transformers.SiglipModel, transformers.Siglip2Model])
def test_logits_match_the_pool_of_transformers_on_the_image_and_on_each_token(model_class, tokens):
    model, vectors = build_siglip(model_class), torch.randn(5, EMBED_DIM)

    def compute_similarity(x):
        cosine = F.cosine_similarity(model.vision_model.head(x)[:, None], vectors, dim=2)
        return cosine * model.logit_scale.exp()

    pooled = compute_similarity(tokens) + model.logit_bias
    patches = torch.stack([compute_similarity(token) for token in tokens.split(1, 1)], 2)
    assert_close(OpenVocabularyHead.from_siglip(model, vectors, use_patches=False)(tokens), pooled)
    head = OpenVocabularyHead.from_siglip(model, vectors)
    assert_close(head(tokens), pooled + patches.exp().mean(2).log() + head_module._PATCH_BIAS)
    assert_close(head.class_attention(tokens), patches.softmax(2))


def test_padding_is_ignored(tokens):
    head, mask = build_head(), torch.arange(TOKEN_COUNT) < torch.tensor([[4], [6], [0]])
    padded = tokens.masked_fill(~mask[..., None], math.nan)
    logits, attention = head(padded, mask), head.class_attention(padded, mask)
    assert_close(logits[:1], head(tokens[:1, :4]))
    assert_close(logits[1:2], head(tokens[1:2]))
    assert_close(attention[:1], F.pad(head.class_attention(tokens[:1, :4]), (0, 2)))
    assert logits[2].isfinite().all()


def test_class_blocks_give_the_same_logits_and_gradients(tokens, monkeypatch):
    head, results = build_head(), []
    for block_size in (5, 2):
        monkeypatch.setattr(head_module, "_CLASS_BLOCK_SIZE", block_size)
        logits = head(tokens.requires_grad_())
        gradients = torch.autograd.grad(logits.square().sum(), [tokens, *head.parameters()])
        results.append((logits, gradients))
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_large_vocabulary_allocates_and_saves_no_patch_by_class_tensor():
    head, x = build_head(20_000), torch.randn(4, 196, EMBED_DIM)
    full_numel, allocated, saved = 4 * 196 * 20_000, [], []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            allocated.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    def record_saved(tensor):
        saved.append(tensor.numel())
        return tensor

    with RecordSizes(), torch.autograd.graph.saved_tensors_hooks(record_saved, lambda t: t):
        head(x)
    assert max(allocated) < full_numel / 20
    assert sum(saved) < full_numel / 5


@pytest.mark.parametrize("use_patches", [True, False])
def test_added_classes_equal_those_of_a_new_head_and_keep_the_others(tokens, use_patches):
    model, vectors = build_siglip(), torch.randn(5, EMBED_DIM)
    head, expected = (
        OpenVocabularyHead.from_siglip(model, rows, use_patches=use_patches)
        for rows in (vectors[:3], vectors)
    )
    assert_close(head.add_classes(2, vectors[3:])(tokens), expected(tokens))
    assert_close(head.add_classes(1)(tokens)[:, 5], torch.full((3,), head.logit_bias))


def test_added_single_label_class_has_the_temperature_of_the_others():
    head = OpenVocabularyHead(EMBED_DIM, 2, num_heads=2, use_patches=False)
    head.rescale_logits(torch.full((2,), 0.5), torch.zeros(2))
    assert head.add_classes(1).scale.tolist() == [0.5] * 3


def test_rescale_logits(tokens):
    head, scale, bias = build_head(), torch.rand(5), torch.randn(5)
    expected = head(tokens) * scale + bias
    head.rescale_logits(scale, bias)
    assert_close(head(tokens), expected)


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (torch.ones(2, 3), r"must be \[2, 16\], got \[2, 3\]"),
        (torch.ones(16), r"must be \[N, C\]"),
        (torch.full((2, 16), math.nan), "must be finite"),
    ],
)
def test_invalid_text_vectors_raise_and_keep_the_head(vectors, message):
    head = build_head()
    with pytest.raises(ValueError, match=message):
        head.add_classes(2, vectors)
    assert head.out_features == len(head.text_vectors) == 5


def test_unsupported_model_raises():
    vectors = torch.ones(1, EMBED_DIM)
    with pytest.raises(TypeError, match="got SiglipVisionModel"):
        OpenVocabularyHead.from_siglip(build_siglip().vision_model, vectors)
    with pytest.raises(ValueError, match="got 'relu'"):
        OpenVocabularyHead.from_siglip(build_siglip(hidden_act="relu"), vectors)
