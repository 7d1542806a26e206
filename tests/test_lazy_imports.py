import importlib
import subprocess
import sys

import pytest
import torch

import mlkernels


def run_python(source, *arguments):
    command = [sys.executable, "-c", source, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]


@pytest.mark.parametrize("name", ["mlkernels", "mlkernels.recipes", "mlkernels.recipes.data"])
def test_every_export_resolves(name):
    package = importlib.import_module(name)
    for export in package.__all__:
        assert getattr(package, export) is not None
        assert export in dir(package)
    with pytest.raises(AttributeError, match=f"'{name}' has no attribute 'absent'"):
        _ = package.absent


def test_packages_and_help_do_not_import_torch():
    source = """
import contextlib, sys
import mlkernels.recipes.data
from mlkernels.__main__ import main
with contextlib.suppress(SystemExit):
    main(["--help"])
print("torch" in sys.modules)
"""
    assert run_python(source) == "False"


def test_importing_mlkernels_suffices_to_load_an_exported_program():
    """`torch.export.load` imports `pt2_archive`, then deserializes the output's tree spec."""
    pytree = torch.utils._pytree
    outputs = [mlkernels.HeadOutput, mlkernels.PaddedTargets]
    outputs += [mlkernels.heads.yolos.outputs.Predictions]
    spec = pytree.tree_structure([cls(*range(len(cls._fields))) for cls in outputs])
    source = """
import sys, mlkernels, torch.export.pt2_archive
print(torch.utils._pytree.treespec_loads(sys.argv[1]).num_leaves)
"""
    assert run_python(source, pytree.treespec_dumps(spec)) == str(spec.num_leaves)


def test_explain_lists_the_ops_without_another_import():
    assert run_python("import mlkernels; print('group_linear' in mlkernels.explain())") == "True"
