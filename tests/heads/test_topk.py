"""`head.topk` in one process."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from devtools import DEVICE
from mlkernels import FusedMLDecoder, LinearHead
from mlkernels.layers import classifier

CLASS_COUNT = 101
build_decoder = partial(FusedMLDecoder, embed_dim=8, num_heads=2, ffn_dim=8)
HEADS = {
    "linear": LinearHead,
    **{f"group_size_{size}": partial(build_decoder, group_size=size) for size in (1, 7, 40)},
}


class TopK(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, x):
        return self.head.topk(x, 3)


class ShapeRecorder(TorchDispatchMode):
    shapes = ()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.shapes += (getattr(out, "shape", ()),)
        return out


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(classifier, "_TOPK_BLOCK_SIZE", 25)


def build_head(name):
    head = HEADS[name](4, CLASS_COUNT, device=DEVICE).eval()
    nn.init.normal_(head.bias)
    return head


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize(("batch_size", "k"), [(3, 1), (3, 3), (0, 3), (1, CLASS_COUNT)])
def test_equals_torch_topk(name, batch_size, k):
    head, x = build_head(name), torch.randn(batch_size, 5, 4, device=DEVICE)
    mask = (torch.arange(5, device=DEVICE) < 3).expand(batch_size, 5)
    expected = head(x, mask).topk(k)
    assert_close(head.topk(x, k, mask), expected)
    assert_close(head.for_inference().topk(x, k, mask).indices, expected.indices)


def test_all_logits_never_exist_at_once():
    head, x = build_head("group_size_7"), torch.randn(3, 5, 4, device=DEVICE)
    with ShapeRecorder() as recorder:
        head.topk(x, 2)
    assert max(shape[1] for shape in recorder.shapes if len(shape) == 2 and shape[0] == 3) <= 25


@pytest.mark.parametrize("name", ["linear", "group_size_40"])
def test_export_with_a_dynamic_batch(name, tmp_path):
    head, x = build_head(name), torch.randn(5, 2, 4, device=DEVICE)
    dynamic_shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(
        TopK(head.for_inference()), (x[:3],), dynamic_shapes=dynamic_shapes
    )
    torch.export.save(program, tmp_path / "topk.pt2")
    assert_close(torch.export.load(tmp_path / "topk.pt2").module()(x), head(x).topk(3))


@pytest.mark.parametrize("k", [0, CLASS_COUNT + 1, 2.0])
def test_invalid_k_raises(k):
    with pytest.raises((TypeError, ValueError), match="k must be"):
        build_head("linear").topk(torch.randn(2, 4, device=DEVICE), k)
