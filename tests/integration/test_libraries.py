"""Every head with PEFT, timm's training tools and safetensors."""

from copy import deepcopy

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import load_file, save_file
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn
from torch.testing import assert_close

from devtools import DEVICE
from tests.integration.head_infos import WithLoss, build_inference_model, get_gradients, get_logits

# These read the weights of their layers directly, so they are offloaded as a whole.
PRELOADED_HEADS = ["ACEHead", "TransFG", "ZeroShotMLDecoder"]


def test_lora_on_every_linear_layer_trains_and_merges(head_info):
    head, inputs = head_info.build().eval(), head_info.inputs(4)
    before = get_logits(head(*inputs))
    layers = [name for name, module in head.named_modules() if type(module) is nn.Linear]
    inject_adapter_in_model(LoraConfig(r=2, target_modules=layers, init_lora_weights=False), head)
    WithLoss(head)(head_info.labels(4), *inputs).backward()
    grads = get_gradients(head)
    assert len(grads) == 2 * len(layers)
    assert all(grad.any() for grad in grads.values())

    adapted, (inference_model, args) = (
        get_logits(head.eval()(*inputs)),
        build_inference_model(head, inputs),
    )
    assert not torch.allclose(adapted, before)
    assert not any("lora" in name for name in inference_model.state_dict())
    assert_close(get_logits(inference_model(*args)), adapted, rtol=1e-4, atol=1e-4)
    assert_close(get_logits(head(*inputs)), adapted)


def test_timm_optimizer_and_ema(head_info):
    head, inputs = head_info.build(), head_info.inputs(4)
    expected, ema = deepcopy(head), ModelEmaV3(head, decay=0.75)
    ema(*inputs)
    optimizer = create_optimizer_v2(head, "adamw", lr=0.01, weight_decay=0.05)
    WithLoss(head)(head_info.labels(4), *inputs).backward()
    optimizer.step()
    ema.update(head)
    with torch.no_grad():
        for old, new in zip(expected.parameters(), head.parameters(), strict=True):
            assert not torch.equal(old, new) or not new.grad.any()
            old.lerp_(new, 0.25)
    assert_close(ema(*inputs), expected.eval()(*inputs))


def test_averages_that_round_integer_buffers_still_load(head_info):
    head, inputs = head_info.build().eval(), head_info.inputs()
    timm_ema, torch_ema = (
        ModelEmaV2(head),
        AveragedModel(head, avg_fn=get_ema_avg_fn(0.9), use_buffers=True),
    )
    for _ in range(3):
        timm_ema.update(head)
        torch_ema.update_parameters(head)
    for average in (timm_ema.module, torch_ema.module):
        assert_close(average(*inputs), head(*inputs))
        assert_close(head_info.restore(average.state_dict()).eval()(*inputs), head(*inputs))


def test_safetensors_round_trip(head_info, tmp_path):
    head, inputs = head_info.build().eval(), head_info.inputs()
    save_file(head.state_dict(), tmp_path / "head.safetensors")
    state = load_file(tmp_path / "head.safetensors", device=DEVICE.type)
    assert_close(head_info.restore(state).eval()(*inputs), head(*inputs))
    inference_model, args = build_inference_model(head, inputs)
    save_file(inference_model.state_dict(), tmp_path / "inference_model.safetensors")
    other, _ = build_inference_model(head_info.build(), inputs)
    other.load_state_dict(load_file(tmp_path / "inference_model.safetensors"))
    assert_close(other(*args), inference_model(*args))


def test_cpu_offload(head_info):
    """accelerate replaces each layer's `forward`, and its weights exist only during that call."""
    head, inputs = head_info.build().eval(), head_info.inputs()
    with torch.no_grad():
        offloaded = cpu_offload(deepcopy(head), DEVICE, preload_module_classes=PRELOADED_HEADS)
        assert_close(get_logits(offloaded(*inputs)), get_logits(head(*inputs)))


def test_for_inference_with_a_replaced_forward_raises(head_info):
    head = head_info.build()
    layer = next(module for module in head.modules() if type(module) is nn.Linear)
    layer.forward = lambda x: 5 * nn.Linear.forward(layer, x)
    with pytest.raises(ValueError, match="replaced forward"):
        build_inference_model(head, head_info.inputs())
