"""Deferred imports, so that a command loads torch and timm only if it uses them."""

import ast
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any


def export_lazily(package_name: str, *prerequisites: str) -> None:
    """Run each `from ... import` of a package's `if TYPE_CHECKING:` block on first access.

    Type checkers and the API reference read the same statements. Submodules load on access too.
    The modules named in `prerequisites` are imported before any export.
    """
    package = sys.modules[package_name]

    @cache
    def get_sources() -> dict[str, str]:
        return {
            alias.name: node.module
            for node in ast.walk(ast.parse(inspect.getsource(package)))
            if isinstance(node, ast.ImportFrom) and node.module and node.module != package_name
            for alias in node.names
        }

    def get_attribute(name: str) -> Any:
        if name.isidentifier() and not name.startswith("_"):
            if source := get_sources().get(name):
                _import_modules(prerequisites)
                setattr(package, name, getattr(importlib.import_module(source), name))
                return getattr(package, name)
            if importlib.util.find_spec(f"{package_name}.{name}"):
                return importlib.import_module(f"{package_name}.{name}")
        raise AttributeError(f"module {package_name!r} has no attribute {name!r}")

    def list_attributes() -> list[str]:
        return sorted({*vars(package), *package.__all__})

    vars(package).update(__getattr__=get_attribute, __dir__=list_attributes)


def import_with(trigger_name: str, *module_names: str) -> None:
    """Import `module_names` as soon as the module `trigger_name` is imported, or now if it is."""
    if trigger_name in sys.modules:
        _import_modules(module_names)
    else:
        sys.meta_path.insert(0, _ImportObserver(trigger_name, module_names))


def _import_modules(names: Sequence[str]) -> None:
    for name in names:
        importlib.import_module(name)


class _ImportObserver:
    """A finder that imports `module_names` when `trigger_name` is searched, and finds nothing."""

    def __init__(self, trigger_name: str, module_names: Sequence[str]) -> None:
        self.trigger_name, self.module_names = trigger_name, module_names

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == self.trigger_name:
            _import_modules(self.module_names)
