"""The import order of the packages, and the rules for private names."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A package may import only the packages after it. "" is mlkernels/__init__.py.
PACKAGE_ORDER = [
    *("__main__", "cli", "recipes", "viz", "", "interop", "sharding"),
    *("heads", "losses", "layers", "ops", "backends", "utils"),
]
FORBIDDEN_IMPORTS = {
    "mlkernels": {"benchmarks", "devtools", "examples", "tests"},
    "examples": {"benchmarks", "devtools", "tests"},
    "devtools": {"benchmarks", "tests"},
    "benchmarks": {"tests"},
    "tests": {"benchmarks"},
}
TORCH_PRIVATE_MODULE = "mlkernels/utils/torch_private.py"
PRIVATE_NAME_PATTERN = re.compile(r"\._(?!_)")


def get_references(path, source):
    """Yield (line, dotted name) for each import, `import_module` call and `torch.*` attribute."""
    package = ".".join(Path(path).parent.parts)
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                yield from ((node.lineno, alias.name) for alias in aliases)
            case ast.ImportFrom(names=aliases):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((node.lineno, f"{module}.{alias.name}") for alias in aliases)
            case ast.Call(args=[name, *_]) if ast.unparse(node.func).endswith("import_module"):
                if literal := re.match(r"f?'([\w.]+)", ast.unparse(name)):
                    yield node.lineno, literal[1]
            case ast.Attribute() if re.fullmatch(r"torch(\.\w+)+", ast.unparse(node)):
                yield node.lineno, ast.unparse(node)


def get_subpackage(dotted_name):
    name = [*dotted_name.split("."), ""][1]
    return name if name in PACKAGE_ORDER else ""


def get_violated_rule(path, name):
    """Return the rule that the file at `path` violates by referring to `name`, or None."""
    importer, imported = path.split("/")[0], name.split(".")[0]
    is_private = PRIVATE_NAME_PATTERN.search(name)
    if imported in FORBIDDEN_IMPORTS[importer]:
        return f"{importer} must not import {imported}"
    if imported == "mlkernels" and importer in ("benchmarks", "examples") and is_private:
        return "private name of another package"
    if importer != "mlkernels":
        return None
    if imported == "torch" and is_private and path != TORCH_PRIVATE_MODULE:
        return f"torch's private API belongs in {TORCH_PRIVATE_MODULE}"
    if imported == "mlkernels":
        source, target = get_subpackage(path[:-3].replace("/", ".")), get_subpackage(name)
        if PACKAGE_ORDER.index(target) < PACKAGE_ORDER.index(source):
            return "import against PACKAGE_ORDER"
        if source != target and is_private:
            return "private name of another package"
    return None


def find_violations(path, source):
    return {
        f"{path}:{line}: {name}: {rule}"
        for line, name in get_references(path, source)
        if (rule := get_violated_rule(path, name))
    }


def test_every_subpackage_has_a_position_in_the_order():
    subpackages = {path.parent.name for path in ROOT.glob("mlkernels/*/__init__.py")}
    assert subpackages == set(PACKAGE_ORDER) - {"", "__main__"}


@pytest.mark.parametrize("directory", FORBIDDEN_IMPORTS)
def test_source_follows_the_import_rules(directory):
    paths = sorted((ROOT / directory).rglob("*.py"))
    assert paths
    violations = set()
    for path in paths:
        violations |= find_violations(path.relative_to(ROOT).as_posix(), path.read_bytes())
    assert not violations, "\n".join(sorted(violations))


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("mlkernels/ops/a.py", "def f():\n    from mlkernels.heads import base"),
        ("mlkernels/ops/a.py", "from ..layers import linear"),
        ("mlkernels/utils/a.py", "from mlkernels import use_backend"),
        ("mlkernels/heads/a.py", "from mlkernels.ops import _common"),
        ("mlkernels/cli/a.py", "import_module(f'mlkernels.ops._{op}.op')"),
        ("mlkernels/heads/a.py", "torch._C._get_tracing_state()"),
        ("mlkernels/heads/a.py", "from torch.utils._pytree import tree_map"),
        ("benchmarks/a.py", "import tests.harness"),
        ("tests/a.py", "from benchmarks import report"),
    ],
)
def test_injected_violation_is_detected(path, source):
    assert find_violations(path, source)
