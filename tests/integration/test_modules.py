"""Every head behaves as a `torch.nn` module does, on every backend."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from devtools import DEVICE, ON_GPU
from mlkernels import for_inference, use_backend
from tests.harness.garbage import assert_no_cyclic_tensors
from tests.integration.head_infos import (
    HEAD_INFOS,
    WithLoss,
    build_inference_model,
    get_gradients,
    get_logits,
)

each_half_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def run_step(model, *args, seed=1):
    """Return the loss and every gradient."""
    torch.manual_seed(seed)
    model.zero_grad()
    loss = model(*args)
    loss.backward()
    return loss.detach(), get_gradients(model)


def test_backends_agree_and_every_parameter_gets_a_gradient(head_info, backend):
    model, args = WithLoss(head_info.build()), (head_info.labels(3), *head_info.inputs())
    with use_backend("torch"):
        expected = run_step(model, *args)
    assert all(grad is not None for grad in expected[1].values())
    assert_close(run_step(model, *args), expected, rtol=1e-4, atol=1e-5)


def test_training_step_leaves_no_tensor_in_a_reference_cycle(head_info):
    """`test_jit.py` covers the Triton backend, because the interpreter creates cycles itself."""
    model = WithLoss(head_info.build(dropout=0.1))
    args = head_info.labels(3), *head_info.inputs()
    with use_backend("torch"):
        model(*args).backward()  # Lazy imports create cycles.
        with assert_no_cyclic_tensors():
            model(*args).backward()


def test_samples_are_independent_from_batch_0_up(head_info, backend):
    head, (x, *constants) = head_info.build().eval(), head_info.inputs(2)
    batch_logits = get_logits(head(x, *constants))
    for count in (0, 1):
        assert_close(get_logits(head(x[:count], *constants)), batch_logits[:count])


def test_strided_input_and_a_second_backward(head_info, backend):
    head, (x, *constants) = head_info.build().eval(), head_info.inputs(2)
    expected = torch.autograd.grad(get_logits(head(x.requires_grad_(), *constants)).sum(), x)
    strided = torch.stack([x, x], -1).transpose(0, 1).contiguous().transpose(0, 1)[..., 1]
    total = get_logits(head(strided, *constants)).sum()
    for _ in range(2):
        assert_close(torch.autograd.grad(total, x, retain_graph=True), expected)


def test_nan_does_not_propagate_to_other_samples(head_info, backend):
    head, inputs = head_info.build().eval(), head_info.inputs(2)
    expected = get_logits(head(*inputs))
    inputs[0][1].view(-1)[0] = torch.nan
    for module, args in ((head, inputs), build_inference_model(head, inputs)):
        out = get_logits(module(*args))
        assert out[1].isnan().all()
        assert_close(out[0], expected[0])


@each_half_dtype
def test_autocast(head_info, backend, dtype):
    head, inputs = head_info.build(dropout=0.1), head_info.inputs(2)
    with torch.autocast(DEVICE.type, dtype):
        loss = WithLoss(head)(head_info.labels(2), *inputs)
        inference_model, args = build_inference_model(head, inputs)
        half_logits = get_logits(inference_model(*args))
    loss.backward()
    assert (loss.dtype, half_logits.dtype) == (torch.float32, dtype)
    assert all(
        g.dtype == torch.float32 and g.isfinite().all() for g in get_gradients(head).values()
    )
    with use_backend("torch"):
        assert_close(get_logits(inference_model(*args)), get_logits(head.eval()(*inputs)))


def test_grad_scaler_detects_an_overflow_and_skips_the_step(head_info, backend):
    model = WithLoss(head_info.build())
    before, optimizer = deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**40)
    with torch.autocast(DEVICE.type, torch.float16):
        loss = model(head_info.labels(2), *head_info.inputs(2))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**39
    assert_close(model.state_dict(), before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_converted_head_and_converted_inference_copy(head_info, dtype):
    head, inputs = head_info.build().eval(), head_info.inputs()
    expected, (inference_model, _) = (
        get_logits(head(*inputs)).double(),
        build_inference_model(head, inputs),
    )
    inputs = [t.to(dtype) for t in inputs]
    for out in (
        get_logits(head.to(dtype)(*inputs)),
        get_logits(inference_model.to(dtype)(inputs[0])),
    ):
        assert out.dtype == dtype
        assert (out - expected).norm() <= max(8 * torch.finfo(dtype).eps, 1e-5) * expected.norm()
    loss, grads = run_step(WithLoss(head.train()), head_info.labels(3), *inputs)
    assert all(t.isfinite().all() for t in (loss, *grads.values()))


def test_checkpointing_with_dropout_and_backward_on_another_thread(head_info, backend):
    model, args = (
        WithLoss(head_info.build(dropout=0.2)),
        (head_info.labels(2), *head_info.inputs(2)),
    )
    _, expected = run_step(model, *args)
    model.zero_grad()
    torch.manual_seed(1)
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(checkpoint(model, *args, use_reentrant=False).backward).result()
    assert_close(get_gradients(model), expected)


def test_meta_construction_then_reset_or_load(head_info):
    trained, inputs = head_info.build().eval(), head_info.inputs()
    with torch.device("meta"):
        initialized, loaded = head_info.build(device="meta"), head_info.build(device="meta")
    assert all(t.is_meta for t in initialized.state_dict().values())
    initialized.to_empty(device=DEVICE)
    for tensor in initialized.state_dict().values():
        if tensor.is_floating_point():
            tensor.fill_(torch.nan)
    initialized.reset_parameters()
    assert all(t.isfinite().all() for t in initialized.state_dict().values())
    trained.load_state_dict(initialized.state_dict())
    loaded.load_state_dict(trained.state_dict(), assign=True)
    assert_close(loaded.eval()(*inputs), trained(*inputs))


def test_inference_copy_is_independent_and_can_be_saved(head_info):
    head, inputs = head_info.build(dropout=0.3).eval(), head_info.inputs()
    expected, (inference_model, args) = head(*inputs), build_inference_model(head, inputs)
    inference_model(*args)
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.add_(1)
    for module in (inference_model.train(), deepcopy(inference_model)):
        assert_close(module(*args), expected)
    for module, arguments in ((head, inputs), (inference_model, args)):
        file = io.BytesIO()
        torch.save(module, file)
        assert_close(
            torch.load(io.BytesIO(file.getvalue()), weights_only=False)(*arguments),
            module(*arguments),
        )
    other_model, _ = build_inference_model(head, inputs)
    other_model(*args)
    other_model.load_state_dict(inference_model.state_dict())
    assert_close(other_model(*args), expected)


def test_for_inference_converts_a_nested_head(head_info):
    model, inputs = WithLoss(head_info.build(dropout=0.3)), head_info.inputs()
    inference_model = for_inference(model)
    assert model.training
    assert all(p.requires_grad for p in model.parameters())
    assert_close(inference_model.head(*inputs), model.head.eval()(*inputs))


def test_per_sample_gradients_and_second_order(head_info):
    head, (x, *constants) = (
        head_info.build(dtype=torch.float64).eval(),
        head_info.inputs(2, dtype=torch.float64),
    )

    def compute_square_sum(sample):
        return get_logits(head(sample[None], *constants)).square().sum()

    with use_backend("torch"), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.autograd.grad(sum(map(compute_square_sum, x.requires_grad_())), x)[0]
        assert_close(torch.vmap(torch.func.grad(compute_square_sum))(x), expected)
        assert torch.autograd.gradgradcheck(
            compute_square_sum, x[0].detach().requires_grad_(), fast_mode=True
        )


def test_invalid_features_error_message(head_info):
    head, (x, *constants) = head_info.build(), head_info.inputs()
    axis = 1 if x.ndim == 4 else 2
    with pytest.raises(ValueError, match=rf"(?s){x.shape[axis]}.*got.*{x.shape[axis] - 1}"):
        head(x.narrow(axis, 1, x.shape[axis] - 1), *constants)
    with pytest.raises(TypeError, match=r"int64.*float32"):
        head(x.long(), *constants)
    with pytest.raises(ValueError, match=f"meta.*{DEVICE.type}"):
        head(x.to("meta"), *constants)


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion would end the process")
def test_labels_out_of_range_error_message(head_info):
    labels = head_info.labels(3)
    (labels[0]["labels"] if isinstance(labels, list) else labels).fill_(99)
    with pytest.raises(ValueError, match="99"):
        WithLoss(head_info.build())(labels, *head_info.inputs())


def perturb_parameters(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return module


def test_inference_copy_loads_the_state_dict_of_its_head(head_info):
    head, inputs = head_info.build().eval(), head_info.inputs()
    inference_model, args = build_inference_model(head, inputs)
    wrapped_copy, previous = for_inference(WithLoss(head)), get_logits(inference_model(*args))
    expected = get_logits(perturb_parameters(head)(*inputs))
    assert not torch.allclose(expected, previous)
    inference_model.load_state_dict(head.state_dict())
    wrapped_copy.load_state_dict(WithLoss(head).state_dict(), assign=True)
    assert_close(get_logits(inference_model(*args)), expected)
    assert_close(get_logits(wrapped_copy.head(*inputs)), expected)
    assert not any(parameter.requires_grad for parameter in wrapped_copy.parameters())

    state, missing_key = head.state_dict(), [name for name, _ in head.named_parameters()][-1]
    del state[missing_key]
    with pytest.raises(RuntimeError, match=missing_key):
        inference_model.load_state_dict(state)
    assert_close(get_logits(inference_model(*args)), expected)


def test_inference_copy_reflects_writes_through_data(head_info, prefer_onednn):
    inputs = head_info.inputs()
    (source, args), (target, _) = (
        build_inference_model(perturb_parameters(head_info.build()), inputs) for _ in range(2)
    )
    target(*args)
    for key, tensor in target.state_dict(keep_vars=True).items():
        tensor.data.copy_(source.state_dict()[key])
    assert_close(target(*args), source(*args))


CHECKPOINT_CONVERSIONS = {
    "float16": lambda tensor: tensor.half(),
    "bfloat16 cast": lambda tensor: tensor.bfloat16(),
    "mean of three": lambda tensor: (tensor + tensor + tensor) / 3,
    "weighted sum": lambda tensor: 0.3 * tensor + 0.7 * tensor,
}


@pytest.mark.parametrize("conversion", CHECKPOINT_CONVERSIONS)
def test_checkpoint_converted_as_a_whole_loads(head_info, conversion):
    convert, state = CHECKPOINT_CONVERSIONS[conversion], head_info.build().state_dict()
    converted = {key: convert(tensor) for key, tensor in state.items()}
    expected = {k: converted[k].float() if t.is_floating_point() else t for k, t in state.items()}
    head = head_info.build()
    head.load_state_dict(converted)
    assert_close(head.state_dict(), expected)
    if any(isinstance(value, float) for value in head._config.values()):
        with pytest.raises(ValueError, match="cast or averaged as a whole"):
            head_info.restore(converted)
    else:
        assert_close(head_info.restore(converted).float().state_dict(), expected)


@pytest.mark.parametrize("name", ["ml_decoder", "zero_shot", "open_vocabulary", "ctran", "ace"])
def test_constructor_arguments_rebuild_the_head(name):
    head, inputs = HEAD_INFOS[name].build(dropout=0.25), HEAD_INFOS[name].inputs()
    arguments = head.get_constructor_arguments()
    block = arguments.pop("expert", None)
    arguments = json.loads(json.dumps(arguments))
    if block is not None:
        arguments["expert"] = lambda: deepcopy(block)
    rebuilt = type(head)(**arguments, device=DEVICE)
    rebuilt.load_state_dict(head.state_dict())
    args = HEAD_INFOS[name].labels(3), *inputs
    assert_close(run_step(WithLoss(rebuilt), *args), run_step(WithLoss(head), *args))


@pytest.mark.parametrize("name", ["ml_decoder", "zero_shot", "ctran"])
def test_grad_checkpointing_gives_the_same_gradients(name, backend):
    head_info = HEAD_INFOS[name]
    model, args = WithLoss(head_info.build()), (head_info.labels(2), *head_info.inputs(2))
    with use_backend("torch"):
        expected = run_step(model, *args)
    model.head.set_grad_checkpointing()
    assert_close(run_step(model, *args), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["ml_decoder", "zero_shot", "ctran"])
def test_grad_checkpointing_with_dropout_matches_finite_differences(name):
    head_info = HEAD_INFOS[name]
    model = WithLoss(head_info.build(dropout=0.2, dtype=torch.float64))
    model.head.set_grad_checkpointing()
    labels, (x, *constants) = head_info.labels(2), head_info.inputs(2, dtype=torch.float64)

    def compute_loss(x):
        torch.manual_seed(1)
        return model(labels, x, *constants)

    assert torch.autograd.gradcheck(compute_loss, x.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(
    ("name", "layer_type"),
    [
        ("ml_decoder", nn.LayerNorm),
        ("zero_shot", nn.LayerNorm),
        ("ctran", nn.LayerNorm),
        ("ctran", nn.Embedding),
    ],
)
def test_peft_on_norms_and_embeddings_trains_and_merges(name, layer_type):
    import peft

    head_info = HEAD_INFOS[name]
    head, inputs = head_info.build(), head_info.inputs()
    targets = [key for key, module in head.named_modules() if type(module) is layer_type]
    config_class = peft.LNTuningConfig if layer_type is nn.LayerNorm else peft.LoraConfig
    previous = head.eval()(*inputs)
    peft.inject_adapter_in_model(config_class(target_modules=targets), head)
    _, grads = run_step(WithLoss(head).train(), head_info.labels(3), *inputs)
    assert len(grads) == 2 * len(targets)
    assert all(grad is not None for grad in grads.values())
    with torch.no_grad():
        for key in grads:
            head.get_parameter(key.removeprefix("head.")).normal_()
    expected, (inference_model, args) = head.eval()(*inputs), build_inference_model(head, inputs)
    assert not torch.allclose(expected, previous)
    assert_close(inference_model(*args), expected, rtol=1e-4, atol=1e-4)
