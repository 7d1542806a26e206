"""The definition of a benchmark case."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

MLKERNELS = "mlkernels"  # The provider that every speedup refers to.


@dataclass(frozen=True)
class Setup:
    """The environment that a case is built for."""

    device: torch.device
    dtype: torch.dtype
    compile_backend: str = "inductor"
    is_selected: Callable[[str], bool] = lambda provider: True

    @classmethod
    def for_device(cls, device, **options):
        """float32 on the CPU; on a GPU, bfloat16 if it is supported and otherwise float16."""
        if device.type != "cuda":
            return cls(device, torch.float32, **options)
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return cls(device, torch.bfloat16 if has_bfloat16 else torch.float16, **options)

    @property
    def factory(self):
        """The keywords of a tensor factory."""
        return {"device": self.device, "dtype": self.dtype}

    def compile(self, function):
        """Return `function` under `torch.compile`. Nothing compiles until it is called."""
        return torch.compile(function, backend=self.compile_backend, dynamic=False)


@dataclass
class Benchmark:
    """A built case.

    Attributes:
        providers: A function without arguments for each implementation, `MLKERNELS` first.
        checks: For providers that are random or compute different functions, the functions whose
            outputs must agree instead. A compiled provider uses its eager provider's.
        gradient_bytes: The size of the weights' gradients, which peak memory excludes.
        context: Returns a context manager that surrounds the timed calls.
        is_capturable: Whether to capture each provider that does not synchronize in a CUDA graph.
        has_peak_memory: False if the work runs in other threads or processes, or outside PyTorch.
    """

    providers: dict[str, Callable]
    checks: dict[str, Callable] | None = None
    gradient_bytes: int = 0
    context: Callable = nullcontext
    is_capturable: bool = True
    has_peak_memory: bool = True


@dataclass(frozen=True)
class Case:
    """One row of the report.

    Attributes:
        work: The table, such as "ML-Decoder inference".
        label: The row, such as "coco, batch 16".
        build: Takes a `Setup` and returns a `Benchmark`.
        slow_providers: The providers that run by default although they must be compiled, each
            with a rough compile time in seconds. Other compiled providers need `--compiled`.
        sweep: An axis and a value, which put the case on a scaling plot.
        is_long: Whether the case needs `--long`. Its baselines run under resource limits.
    """

    work: str
    label: str
    build: Callable[[Setup], Benchmark]
    slow_providers: dict[str, int] = field(default_factory=dict)
    sweep: tuple[str, int] | None = None
    is_long: bool = False

    @property
    def name(self):
        return f"{self.work}: {self.label}"


def is_compiled(provider):
    """Whether `provider` names a function under `torch.compile`."""
    return provider.endswith(" compiled")
