"""Every use of PyTorch's private API, so that a new torch release needs changes here alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.distributed import _functional_collectives as functional_collectives  # noqa: F401
from torch.nn.attention import SDPBackend
from torch.utils._pytree import _register_namedtuple, tree_leaves, tree_map_only  # noqa: F401

_HAS_MPS_ASSERT = torch.__version__ >= "2.13"  # `TorchVersion` compares numerically.


def assume_constant_result[Function: Callable[..., object]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def register_export_types(*named_tuples: Any) -> None:
    """Register named tuples, without which `torch.export.save` rejects a graph that returns one."""
    for cls in named_tuples:
        _register_namedtuple(cls, serialized_type_name=f"mlkernels.{cls.__name__}")


def is_transform_active() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_dispatch_mode_active() -> bool:
    """Whether any `TorchDispatchMode` is active."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_fake_mode_active() -> bool:
    """Whether a fake-tensor or proxy-tensor mode is active."""
    keys = torch._C._TorchDispatchModeKey
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY)
    )


def is_any_autocast_enabled() -> bool:
    """Whether autocast is enabled for any device type."""
    return torch._C._is_any_autocast_enabled()


def is_tf32_enabled() -> bool:
    """`torch.backends.cuda.matmul.fp32_precision == "tf32"`, in a third of the time."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def is_plain_module(module: torch.nn.Module, types: tuple[type, ...]) -> bool:
    """Whether calling `module` runs just the `forward` of one of `types`.

    Only then may a caller read the module's parameters instead of calling it.
    """
    hooks = torch.nn.modules.module
    return type(module) in types and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def unwrap_compiled(module: Any) -> Any:
    """Return the argument of `torch.compile` for its result, and any other value unchanged."""
    return getattr(module, "_modules", {}).get("_orig_mod", module)


def remove_compiled_wrappers(path: str) -> str:
    """Return a module path or a `state_dict` key as it is without `torch.compile`."""
    return ".".join(name for name in path.split(".") if name != "_orig_mod")


def get_plain_parameters(
    module: torch.nn.Module, layers: tuple[tuple[str, tuple[type, ...]], ...]
) -> list[Tensor] | None:
    """Return the weight and bias of each (name, types) child, if calling it does nothing else.

    Return None if a child has another type, a hook, a replaced `forward`, or a parameter that is
    missing or is a tensor subclass. It reads the registries directly: `__getattr__` is slow.
    """
    parameters: list[Any] = []
    for name, types in layers:
        layer: Any = module._modules[name]
        if not is_plain_module(layer, types):
            return None
        weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
        if type(weight) is not torch.nn.Parameter or type(bias) is not torch.nn.Parameter:
            return None
        parameters += weight, bias
    return parameters


def exclude_from_ddp(model: torch.nn.Module, parameters: set[torch.nn.Parameter]) -> None:
    """Make a DDP wrapper around `model` neither broadcast nor average `parameters`."""
    names = [name for name, parameter in model.named_parameters() if parameter in parameters]
    names += [f".{name}" for name in names]  # DDP's reducer spells the root's own names like this.
    attribute = "_ddp_params_and_buffers_to_ignore"
    setattr(model, attribute, [*getattr(model, attribute, ()), *names])


def copy_tensors(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source to its destination, casting it, in one kernel launch on a GPU."""
    torch._foreach_copy_(destinations, sources)


def can_overwrite_saved_tensors(grad: Tensor) -> bool:
    """Whether the running backward pass is the last use of them, and `grad` is not batched."""
    is_retained = torch.is_grad_enabled() or torch._C._autograd._get_current_graph_task_keep_graph()
    return not is_retained and torch._C._has_storage(grad)


def assert_async(condition: Tensor, message: str) -> None:
    """Assert a one-element tensor on its device, with no host synchronization."""
    if condition.is_mps and not _HAS_MPS_ASSERT:  # There it synchronizes.
        condition = condition.cpu()
    torch._assert_async(condition, message)


def addmm_relu(bias: Tensor, x: Tensor, weight_t: Tensor) -> Tensor:
    """`relu(bias + x @ weight_t)`, in the GEMM's epilogue on a GPU."""
    return torch._addmm_activation(bias, x, weight_t)


def onednn_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, algorithm: str
) -> Tensor:
    """oneDNN's linear operator, with a fused `activation`."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], algorithm)


def onednn_prepack_weight(weight: Tensor) -> Tensor:
    """An opaque copy of `weight` in the layout that `onednn_linear` reads fastest."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, None)


def get_current_device_index() -> int:
    """`torch.cuda.current_device()`, without its lazy initialization check."""
    return torch._C._cuda_getDevice()


def get_raw_stream(device_index: int) -> int:
    """The handle of the device's current stream."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def get_sdpa_backend(q: Tensor, k: Tensor, v: Tensor, dropout_p: float) -> SDPBackend:
    """The backend that `F.scaled_dot_product_attention` would select, with no mask."""
    return SDPBackend(torch._fused_sdp_choice(q, k, v, None, dropout_p))


def run_sdpa_with_lse(
    backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, dropout_p: float, scale: float
) -> tuple[Tensor, Tensor]:
    """Attention on a fused `backend`, and the logsumexp of its scores, [B, H, T], detached."""
    aten = torch.ops.aten
    if q.is_cpu:
        outputs = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, dropout_p, scale=scale)
    elif backend == SDPBackend.FLASH_ATTENTION:
        outputs = aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, scale=scale)
    elif backend == SDPBackend.CUDNN_ATTENTION:
        outputs = aten._scaled_dot_product_cudnn_attention(
            q, k, v, None, True, dropout_p, scale=scale
        )
    else:
        outputs = aten._scaled_dot_product_efficient_attention(
            q, k, v, None, True, dropout_p, scale=scale
        )
    # cuDNN appends a dimension of size 1, and the memory-efficient kernel pads T.
    return outputs[0], outputs[1].detach().flatten(2)[:, :, : q.shape[2]]
