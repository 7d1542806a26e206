"""The table of recipes by name, which `--head` and `--heads` choose from."""

import dataclasses
from collections.abc import Callable
from typing import Any, get_type_hints

from mlkernels.recipes.errors import InputError
from mlkernels.recipes.heads.recipe import Recipe

_RECIPE_CLASSES: dict[str, type[Recipe]] = {}


def register_recipe[T: Recipe](name: str) -> Callable[[type[T]], type[T]]:
    """Return a class decorator that makes a `Recipe` available to `get_recipe` and the commands.

    Args:
        name: The head's name on the command line. It must not belong to another class.
    """

    def register_class(cls: type[T]) -> type[T]:
        if repr(_RECIPE_CLASSES.get(name, cls)) != repr(cls):  # A notebook may redefine a class.
            raise ValueError(f"name={name!r} is already registered for {_RECIPE_CLASSES[name]}")
        cls.name, _RECIPE_CLASSES[name] = name, cls
        return cls

    return register_class


def get_head_names() -> list[str]:
    """Return the names that `get_recipe` accepts."""
    return sorted(_RECIPE_CLASSES)


def get_recipe(name: str, /, **options: Any) -> Recipe:
    """Return the recipe of a head.

    Args:
        name: The head's name on the command line, such as `ml-decoder`.
        **options: Values for the recipe's dataclass fields.

    Raises:
        InputError: The name or an option is unknown, or an option has the wrong type.
    """
    if name not in _RECIPE_CLASSES:
        raise InputError(f"There is no head {name!r}. The heads are {', '.join(get_head_names())}.")
    cls = _RECIPE_CLASSES[name]
    option_names = [field.name for field in dataclasses.fields(cls)]
    for option, value in options.items():
        if option not in option_names:
            choices = ", ".join(option_names) or "none"
            raise InputError(f"{name} has no option {option!r}. Its options: {choices}.")
        expected = get_type_hints(cls)[option]
        is_int_for_float = type(value) is int and issubclass(float, expected)
        if not (isinstance(value, expected) or is_int_for_float):
            type_name = expected.__name__ if isinstance(expected, type) else expected
            raise InputError(f"{name}.{option} must be {type_name}, got {value!r}")
    return cls(**options)
