"""One recipe for each head, and their registry. Importing a recipe's module registers it."""

from mlkernels.recipes.heads import ace, ctran, linear, ml_decoder, open_vocabulary, stock, transfg  # noqa: F401
from mlkernels.recipes.heads.recipe import Recipe
from mlkernels.recipes.heads.registry import get_head_names, get_recipe, register_recipe

__all__ = ["Recipe", "get_head_names", "get_recipe", "register_recipe"]
