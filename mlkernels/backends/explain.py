"""A description of the backend selection, for users."""

import torch

from mlkernels.backends import selection, tuning
from mlkernels.backends.tuning_table import TuningTable


def explain(device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> str:
    """Describe the backend of each op, what selected it, and why the other backends are skipped.

    A tuning table can select by size; the description is for each op's most typical size.

    Args:
        device: By default the GPU if there is one, and otherwise the CPU.
        dtype: By default float16 on a GPU and float32 on the CPU.

    Returns:
        Text with one paragraph for each op.
    """
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    dtype = dtype or (torch.float16 if device.type == "cuda" else torch.float32)
    request = selection.get_requested_backend()
    lines = [f"{dtype} on {device}, backend {request!r}:"]
    for op in sorted(selection.OP_REGISTRY):
        lines += _describe_op(op, request, device, dtype)
    if device.type == "cuda":
        lines.append(_describe_table(tuning.get_table(device)))
    return "\n".join(lines)


def _describe_op(op: str, request: str, device: torch.device, dtype: torch.dtype) -> list[str]:
    try:
        selected = selection.select_backend(op, request, device, dtype)
    except RuntimeError as error:
        return [f"  {op}: raises. {error}"]
    is_tuned = selected != request and tuning.find_backend_entry(op, device, dtype, ())
    lines = [f"  {op}: {selected}" + (" (tuning table)" if is_tuned else "")]
    priority = selection.get_backend_priority(op, device)
    for index, backend in enumerate(priority):
        if backend == selected:
            continue
        if selected == request:
            reason: str | None = f"{request} is forced"
        elif selected in priority[:index]:  # A query of the backend could build the extension.
            reason = f"{selected} is preferred on this GPU"
        else:
            reason = selection.get_skip_reason(op, backend, device, dtype)
        lines.append(f"    not {backend}: {reason}")
    return lines


def _describe_table(table: TuningTable | None) -> str:
    if table is None:
        return "No tuning table for this GPU: defaults apply. See `mlkernels tune`."
    versions = ", ".join(f"{name} {version}" for name, version in table.versions.items())
    return f"The tuning table is {table.path}, measured with {versions}."
