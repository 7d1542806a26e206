"""The sigmoid losses on the CPU, where nearly every logit is a negative.

The negatives' loss and derivative have short closed forms, which are computed together, in chunks
that fit in the cache. The other logits are gathered, and use the op's reference.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlkernels.utils.autocast import get_accumulator_dtype
from mlkernels.utils.torch_private import can_overwrite_saved_tensors

_CHUNK_SIZE = 2**16  # Elements for each thread.


class NegativeLoss(torch.autograd.Function):
    """Returns each layer's sum of losses outside `indices`, and the logits at `indices`.

    Args:
        logits: [L, ..., N], with at least three dimensions.
        indices: Distinct indices into the flattened `logits`.
        scale: The factor on the logits that `process_chunk` receives. Those at `indices` are -inf
            before it, and must have no loss.
        process_chunk: Takes a chunk, the slice of its columns, and whether a gradient is required.
            It returns the sum of the losses, and then overwrites the chunk with the derivatives.
        compute_losses: The same losses in differentiable form, for second derivatives.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        indices: Tensor,
        scale: float,
        process_chunk: Callable[[Tensor, slice, bool], Tensor],
        compute_losses: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        x = logits.to(get_accumulator_dtype(logits))
        buffer = torch.mul(x, scale, out=x.new_empty(x.shape))
        buffer.view(-1).index_fill_(0, indices, -torch.inf * scale)
        chunk_size, sums, N = _CHUNK_SIZE * torch.get_num_threads(), [0.0] * len(x), x.shape[-1]
        for index, layer in enumerate(buffer.flatten(1, -2)):
            for rows in layer.split(max(1, chunk_size // N)):
                for start in range(0, N, chunk_size):
                    columns = slice(start, start + chunk_size)
                    chunk = rows if chunk_size >= N else rows[:, columns]
                    sums[index] += process_chunk(chunk, columns, ctx.needs_input_grad[0]).item()
        ctx.save_for_backward(logits, buffer, indices)
        ctx.compute_losses = compute_losses
        return x.new_tensor(sums), x.take(indices)

    @staticmethod
    def backward(ctx: Any, grad_sums: Tensor, grad_gathered: Tensor) -> tuple[Tensor | None, ...]:
        logits, derivatives, indices = ctx.saved_tensors
        if torch.is_grad_enabled():
            losses = ctx.compute_losses(logits.to(derivatives.dtype))
            (derivatives,) = torch.autograd.grad(losses.sum(), logits, create_graph=True)
        multiply = Tensor.mul_ if can_overwrite_saved_tensors(grad_sums) else Tensor.mul
        grad = multiply(derivatives, grad_sums.view(-1, *[1] * (logits.ndim - 1)))
        grad = grad.reshape(-1).index_copy_(0, indices, grad_gathered)
        return grad.view(logits.shape).to(logits.dtype), None, None, None, None
