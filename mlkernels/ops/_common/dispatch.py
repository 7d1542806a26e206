"""Dispatch of an op to a backend, in eager mode, under autograd and under `torch.compile`."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from inspect import isgeneratorfunction, signature
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from mlkernels.backends import selection
from mlkernels.ops._common.copies import ensure_contiguous
from mlkernels.ops._common.launch import SCALAR_TYPES, run_planner
from mlkernels.ops._common.steps import Steps
from mlkernels.ops._common.tensor_spec import TensorLike, TensorSpec
from mlkernels.utils import torch_private
from mlkernels.utils.tracing import requires_aten
from mlkernels.utils.validation import PLAIN_TENSOR_TYPES


class OpDispatcher:
    """The op in `mlkernels/ops/_<name>/`, whose kernels are in `<backend>_impl.py` there."""

    def __init__(self, name: str, *backends: str, needs_tensor_cores: bool = False) -> None:
        self.name = name
        selection.OP_REGISTRY[name] = selection.OpSpec(backends, needs_tensor_cores)

    def select_backend(
        self, x: TensorLike, unsupported_reason: str | None = None, sizes: tuple[int, ...] = ()
    ) -> str:
        """Return the backend for a call on `x`.

        `unsupported_reason` says why no kernel can take the call, if so. `sizes` identify the
        problem in a tuning table.
        """
        if requires_aten():
            return "torch"
        request = selection.get_requested_backend()
        return selection.select_backend(
            self.name, request, x.device, x.dtype, unsupported_reason, sizes
        )

    def custom_op(self, *strided: str) -> Callable[[Callable[..., Any]], "CustomOp"]:
        """Decorate `f(*inputs, backend)`, which only allocates the outputs. Tensors come first.

        The backend's function of the same name fills them: `f(*inputs, *outputs)`. On Triton it
        is a planner, as `launch.py` describes, and `f` gets `TensorSpec`s too. The tensors are
        contiguous, except those named in `strided`, of which only the last dimension is.
        """
        return lambda allocate: CustomOp(self.name, allocate, strided)


class CustomOp:
    """One pass of an op. Tracers record a custom operator; eager calls skip torch's dispatcher."""

    def __init__(
        self, op_name: str, allocate: Callable[..., Any], strided: tuple[str, ...]
    ) -> None:
        self._op_name, self._allocate = op_name, allocate
        parameters = signature(allocate).parameters.values()
        tensors = takewhile(lambda p: p.annotation in (Tensor, Tensor | None), parameters)
        self._is_strided = [parameter.name in strided for parameter in tensors]
        self._function: type[torch.autograd.Function] | None = None
        self._implementations: dict[str, Callable[[list[Any]], Sequence[Tensor]]] = {}
        self.custom_op = torch.library.custom_op(
            f"mlkernels::{op_name}_{allocate.__name__}",
            self.run,
            mutates_args=(),
            schema=torch.library.infer_schema(allocate, mutates_args=()),
        )
        self.custom_op.register_fake(allocate)

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling() or torch_private.is_dispatch_mode_active():
            return self.custom_op(*args)
        requires_grad = False
        for arg in args[: len(self._is_strided)]:
            if type(arg) in PLAIN_TENSOR_TYPES:
                requires_grad = requires_grad or arg.requires_grad
            elif arg is not None:
                return self.custom_op(*args)
        if requires_grad and self._function and torch.is_grad_enabled():
            return self._function.apply(*args)
        return self.run(*args)

    def register_autograd(
        self, setup_context: Callable[..., None], compute_gradients: Callable[..., Any]
    ) -> None:
        """Register `setup_context(ctx, inputs, output)` and `compute_gradients(ctx, *grads)`."""

        def forward(ctx: Any, *args: Any) -> Any:
            output = self.run(*args)
            setup_context(ctx, args, output)
            return output

        def backward(ctx: Any, *grads: Tensor) -> Any:
            check_first_order(self._op_name)
            return compute_gradients(ctx, *grads)

        self.custom_op.register_autograd(backward, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._function = type(self._op_name, (torch.autograd.Function,), methods)

    def run(self, *args: Any) -> Any:
        """Allocate and fill the outputs, with no autograd and no tracing."""
        *inputs, backend = args
        implementation = self._implementations.get(backend) or self._load_implementation(backend)
        outputs = implementation(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _load_implementation(self, backend: str) -> Callable[[list[Any]], Sequence[Tensor]]:
        module = import_module(f"mlkernels.ops._{self._op_name}.{backend}_impl")
        function = getattr(module, self._allocate.__name__)

        def plan(*args: Any) -> Steps[tuple[TensorSpec, ...]]:
            inputs, outputs = list(args), self._allocate_outputs(args, backend)
            for index in self._find_required_copies(args):
                inputs[index] = yield from ensure_contiguous(args[index])
            yield from function(*inputs, *outputs)
            return outputs

        def run_function(inputs: list[Any]) -> tuple[Tensor, ...]:
            outputs = self._allocate_outputs(inputs, backend)
            for index in self._find_required_copies(inputs):
                inputs[index] = inputs[index].contiguous()
            with torch.cuda.device_of(outputs[0]):
                function(*inputs, *outputs)
            return outputs

        is_planner = isgeneratorfunction(function)
        self._implementations[backend] = partial(run_planner, plan) if is_planner else run_function
        return self._implementations[backend]

    def _allocate_outputs(self, inputs: Sequence[Any], backend: str) -> tuple[Any, ...]:
        outputs = self._allocate(*inputs, backend)
        return outputs if type(outputs) is tuple else (outputs,)

    def _find_required_copies(self, inputs: Sequence[Any]) -> list[int]:
        """Return the indices of the tensors that must be made contiguous."""
        return [
            index
            for index, (x, is_strided) in enumerate(zip(inputs, self._is_strided, strict=False))
            if x is not None and not (is_strided and x.stride()[-1] == 1)
        ]


def can_plan_call(x: Tensor, *args: Any) -> bool:
    """Whether a public call may run as one cached plan: eager, on plain tensors, no gradients.

    The arguments need not be validated. Triton must be a possible backend for `x`.
    """
    if torch.compiler.is_compiling() or type(x) not in PLAIN_TENSOR_TYPES:
        return False
    if not (x.is_cuda or selection.get_requested_backend() == "triton"):
        return False
    is_grad_enabled = torch.is_grad_enabled()
    for arg in (x, *args):
        if type(arg) in PLAIN_TENSOR_TYPES:
            if is_grad_enabled and arg.requires_grad:
                return False
        elif type(arg) not in SCALAR_TYPES:
            return False
    return not (torch_private.is_dispatch_mode_active() or requires_aten())


def check_first_order(op_name: str) -> None:
    """Raise in a backward pass that records a graph, as `create_graph=True` does."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"the {op_name} kernels have no second-order gradients; "
            'run forward and backward under mlkernels.use_backend("torch")'
        )
