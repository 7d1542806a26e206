"""Package layout, and on request the CUDA extension. The metadata is in pyproject.toml.

The wheel is pure Python and ships csrc/, which is built on first use. To build it now instead:

    MLKERNELS_BUILD_CUDA=1 pip install --no-build-isolation .
"""

import os
from glob import glob
from typing import Any

from setuptools import find_packages, setup


def get_cuda_extension_options() -> dict[str, Any]:
    """Return the `setup` arguments that build csrc/ into the package."""
    import pybind11
    from torch.utils.cpp_extension import BuildExtension, CUDAExtension

    extension = CUDAExtension(
        "mlkernels._mlkernels_cuda",
        sources=["csrc/binding.cpp", *sorted(glob("csrc/*.cu"))],
        include_dirs=[pybind11.get_include()],
    )
    return {"ext_modules": [extension], "cmdclass": {"build_ext": BuildExtension}}


setup(
    packages=[*find_packages(include=["mlkernels*"]), "mlkernels.csrc", "mlkernels.csrc.common"],
    package_dir={"mlkernels.csrc": "csrc"},
    package_data={
        "mlkernels": ["py.typed"],
        "mlkernels.backends": ["**/*.json"],
        "mlkernels.recipes.evaluation": ["templates/*.html"],
        "": ["*.cpp", "*.cu", "*.cuh", "*.h"],
    },
    **(get_cuda_extension_options() if os.environ.get("MLKERNELS_BUILD_CUDA") == "1" else {}),
)
