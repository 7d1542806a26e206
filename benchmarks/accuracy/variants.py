"""ML-Decoder's design choices: each variant's score minus that of a query for each class."""

import math
from dataclasses import dataclass, replace
from statistics import mean

import torch
from torch import nn

from benchmarks.accuracy.results import RESNET_18, VIT_SMALL, parse_arguments, save_table
from mlkernels import ZeroShotMLDecoder
from mlkernels.layers.features import as_tokens
from mlkernels.recipes import Backbone, Experiment, Recipe, Settings, get_recipe, load_data
from mlkernels.recipes.words import embed_names

EMBED_DIM, FFN_DIM, NUM_HEADS, SEED_COUNT = 128, 341, 8, 3
SIZES = {"embed_dim": EMBED_DIM, "ffn_dim": FFN_DIM}
# By column heading: the data set's directory, the backbone and the budget.
CASES = {
    "VOC, ResNet-18": ("voc", Backbone(RESNET_18), Settings(epochs=8)),
    "VOC, ViT-S": ("voc", Backbone(VIT_SMALL), Settings(epochs=8)),
    "Grocery, ResNet-18": ("grocery", Backbone(RESNET_18), Settings(epochs=4)),
}
SETUP = (
    "Points gained over ML-Decoder with a fixed query for each class: frozen backbone, 224 px, "
    "`embed_dim=128`, mean of three seeds."
)


class TransformerDecoderHead(nn.Module):
    """ML-Decoder's predecessor: a query for each class, with self-attention among the queries."""

    def __init__(self, in_features, num_classes):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(in_features, EMBED_DIM), nn.ReLU())
        self.queries = nn.Parameter(torch.randn(num_classes, EMBED_DIM))
        self.layer = nn.TransformerDecoderLayer(EMBED_DIM, NUM_HEADS, FFN_DIM, batch_first=True)
        self.output = nn.Linear(EMBED_DIM, num_classes)

    def forward(self, x):
        hidden = self.layer(self.queries.expand(len(x), -1, -1), self.embed(as_tokens(x)))
        return (hidden * self.output.weight).sum(2) + self.output.bias


class WordQueryHead(nn.Module):
    """The zero-shot head, with the names of the training classes as queries."""

    def __init__(self, in_features, class_names):
        super().__init__()
        vectors = embed_names(class_names)
        vectors = vectors - vectors.mean(0)  # The common component only slows convergence.
        self.word_vectors = nn.Buffer(vectors / vectors.std())
        options = {"query_noise": 0.0, "num_random_queries": 0, **SIZES}
        self.head = ZeroShotMLDecoder(in_features, vectors.shape[1], **options)

    def forward(self, x):
        return self.head(x, self.word_vectors)


@dataclass(frozen=True)
class TransformerDecoder(Recipe):
    def head(self, in_features, task):
        return TransformerDecoderHead(in_features, task.num_classes)


@dataclass(frozen=True)
class WordQueries(Recipe):
    def head(self, in_features, task):
        return WordQueryHead(in_features, task.class_names)


def run_seeds(data, backbone, recipe, settings, cache, seed_count):
    """Return a `Result` for each seed. The learning rate is searched with the first only."""
    results = []
    for seed in range(seed_count):
        seeded = replace(settings, seed=seed, lr=results[0].lr if results else settings.lr)
        results.append(Experiment(data, backbone, seeded, cache).run(recipe))
    return results


def build_recipes(num_classes):
    """Return the baseline's recipe, and each variant's by row label."""

    def build_decoder(**options):
        return get_recipe("ml-decoder", **{"num_groups": num_classes, **SIZES, **options})

    return build_decoder(), {
        "Self-attention": TransformerDecoder(),
        "One group": build_decoder(num_groups=1),
        "Five classes a group": build_decoder(num_groups=math.ceil(num_classes / 5)),
        "Learned queries": build_decoder(learn_queries=True),
        "Word queries": WordQueries(),
        "`residual_gain=0.1`": build_decoder(residual_gain=0.1),
    }


def compute_mean_score(data, backbone, recipe, settings, cache):
    results = run_seeds(data, backbone, recipe, settings, cache, SEED_COUNT)
    return mean(next(iter(result.metrics.values())) for result in results)


def main(argv=None):
    arguments, rows = parse_arguments(__doc__, argv), {}
    for name, backbone, settings in CASES.values():
        data = load_data(arguments.data / name)
        baseline, variants = build_recipes(data.task.num_classes)
        baseline_score = compute_mean_score(data, backbone, baseline, settings, arguments.cache)
        for label, recipe in variants.items():
            variant_score = compute_mean_score(data, backbone, recipe, settings, arguments.cache)
            rows.setdefault(label, [label]).append(variant_score - baseline_score)
    columns = ["Variant", *CASES]
    save_table("variants", arguments, "ML-Decoder variants", SETUP, columns, list(rows.values()))


if __name__ == "__main__":
    main()
