"""The metadata of a tensor: all that a launch planner may depend on."""

import math

import torch
from torch import Tensor


class TensorSpec:
    """A tensor's shape, strides, dtype and device, under the names that `Tensor` uses."""

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.shape, self._strides = torch.Size(shape), strides
        self.dtype, self.device = dtype, device
        self.ndim, self.itemsize = len(shape), dtype.itemsize
        self.base, self.offset = self, 0  # A view's base tensor, and its offset in elements.

    @classmethod
    def from_tensor(cls, x: Tensor) -> "TensorSpec":
        """Describe `x`. If it is contiguous, a dimension of size 1 gets the canonical stride."""
        strides = _get_contiguous_strides(x.shape) if x.is_contiguous() else x.stride()
        return cls(x.shape, strides, x.dtype, x.device)

    def __len__(self) -> int:
        return self.shape[0]

    def numel(self) -> int:
        return self.shape.numel()

    def stride(self) -> tuple[int, ...]:
        return self._strides

    def is_contiguous(self) -> bool:
        return self._strides == _get_contiguous_strides(self.shape)

    def view(self, *shape: int) -> "TensorSpec":
        """Describe this contiguous tensor with another shape."""
        if not self.is_contiguous() or math.prod(shape) != self.numel():
            raise ValueError(f"a tensor of shape {list(self.shape)} has no view {list(shape)}")
        return self._create_view(shape, _get_contiguous_strides(shape), 0)

    def unbind(self, dim: int = 0) -> list["TensorSpec"]:
        """Describe the slices along `dim`."""
        shape, strides = list(self.shape), list(self._strides)
        size, stride = shape.pop(dim), strides.pop(dim)
        return [self._create_view(tuple(shape), tuple(strides), i * stride) for i in range(size)]

    def new_workspace(self, *shape: int, dtype: torch.dtype = torch.float32) -> "TensorSpec":
        """Describe a new contiguous tensor, which the plan allocates at each call."""
        return TensorSpec(shape, _get_contiguous_strides(shape), dtype, self.device)

    def new_empty(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> "TensorSpec":
        return self.new_workspace(*shape, dtype=dtype or self.dtype)

    def _create_view(
        self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> "TensorSpec":
        view = TensorSpec(shape, strides, self.dtype, self.device)
        view.base, view.offset = self.base, self.offset + offset
        return view


def _get_contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def check_spec_shape(name: str, spec: TensorSpec | None, *expected: int) -> None:
    """Check a shape in a planner, which runs once for a signature.

    Layers call the ops unvalidated, so this catches a parameter that was replaced by one of
    another size, before a kernel reads out of bounds.
    """
    if spec is not None and spec.shape != expected:
        raise ValueError(f"{name} has shape {list(spec.shape)}, expected {list(expected)}")


TensorLike = Tensor | TensorSpec
