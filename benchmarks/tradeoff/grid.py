"""The heads of the tradeoff, by their labels in the report."""

from dataclasses import dataclass, replace

from devtools.baselines.ml_decoder import build_timm_decoder
from mlkernels.recipes import Recipe, get_recipe

BLEND, OPEN_VOCABULARY = "Blend", "Open-vocabulary"


@dataclass(frozen=True)
class TimmDecoder(Recipe):
    """timm's ML-Decoder. Its `ffn_dim` is always 2,048."""

    embed_dim: int = 256

    def head(self, in_features, task):
        return build_timm_decoder(in_features, task.num_classes, -1, self.embed_dim)


def get_recipes(task, decoder):
    """Return the recipe of each single head for `task`. `decoder` is the one that `train` uses."""
    recipes = {
        "Linear": get_recipe("linear"),
        "ML-Decoder 128": decoder,
        "ML-Decoder 128, 5 groups": replace(decoder, num_groups=5),
        "ML-Decoder 128, 1 group": replace(decoder, num_groups=1),
        "ML-Decoder 256": replace(decoder, embed_dim=256, ffn_dim=680),
        "timm ML-Decoder 256": TimmDecoder(),
        "C-Tran": get_recipe("ctran"),
    }
    return {
        label: recipe
        for label, recipe in recipes.items()
        if (recipe.multi_label if task.multi_label else recipe.single_label)
    }
