"""The rule for splitting label text, and text that `predict` writes."""

import itertools
import random

import numpy as np
import pytest

from mlkernels.recipes import InputError
from mlkernels.recipes.data.label_text import (
    format_sidecar,
    parse_collection,
    select_separator,
    split_labels,
)

TAGS = ["ant", "bee", "cat", "red_fox"]
TAG_LISTS = [list(tags) for size in (1, 2, 3) for tags in itertools.combinations(TAGS, size)]


def read_cells(cells, column_key):
    separator = select_separator(2 * cells, "the column", column_key)
    return [split_labels(cell, separator) for cell in cells]


@pytest.mark.parametrize("column_key", ["label", "tags", None])
@pytest.mark.parametrize(
    "format_cell",
    [
        *(separator.join for separator in [",", ", ", ";", "; ", "|", " | ", "\t", "\n"]),
        str,
        lambda tags: str(tuple(tags)),
        lambda tags: "{" + str(tags)[1:-1] + "}",
        lambda tags: str(np.array(tags)),
        lambda tags: str(list(np.array(tags))),
        lambda tags: f"[{', '.join(tags)}]",
        lambda tags: tags[0] if len(tags) == 1 else str({"choices": tags}).replace("'", '"'),
    ],
)
def test_lists_are_split(format_cell, column_key):
    assert read_cells(list(map(format_cell, TAG_LISTS)), column_key) == TAG_LISTS


@pytest.mark.parametrize(
    ("separator", "tag"),
    [(" ", ";p"), (" ", "a;b"), ("\n", "a;b"), ("\n", "big cat"), (", ", "a|b"), ("|", "big cat")],
)
def test_one_tag_does_not_change_the_separator(separator, tag):
    expected = [*TAG_LISTS, ["ant", tag]]
    assert read_cells(list(map(separator.join, expected)), "tags") == expected


@pytest.mark.parametrize(
    ("cells", "column_key"),
    [
        (["tench, Tinca tinca", "great white shark, man-eater", "stingray"], "label"),
        (["traffic light", "street light", "car"], "tags"),
        (["light blue", "blue", "red"], "label"),
        (["cat (adult)", "(none)", "Terry's nail", ":)", '12" pizza'], "label"),
    ],
)
def test_names_stay_whole(cells, column_key):
    assert read_cells(cells, column_key) == [[cell] for cell in cells]


@pytest.mark.parametrize(
    ("cells", "column_key", "option"),
    [
        ([" ".join(tags) for tags in TAG_LISTS], None, r"space: 4 classes \('ant'"),
        ([" ".join(tags) for tags in TAG_LISTS[4:]], "attributeids", "space: 4 classes"),
        ([*(" ".join(tags) for tags in TAG_LISTS), "ant a,b"], "tags", "space: 5 classes"),
        (["0,5 l", "1,5 l", "0,33 l"], "label", r"none: 3 classes \('0,5 l'"),
        (["maillot", "maillot, tank suit", "stingray"], "label", "',': 3 classes"),
        ([f"{a},{b};{c}" for a, b, c in itertools.product("ab", "cd", "ef")], "label", "';'"),
        (["cat (big, wild)", "dog"], "tags", "none: 2 classes"),
        (["['ant', 'bee'", "['ant']"], "labels", "none: 1 classes"),
    ],
)
def test_ambiguous_text_raises_with_each_reading(cells, column_key, option):
    with pytest.raises(InputError, match=f"--label-separator {option}"):
        read_cells(cells, column_key)


def test_lines_that_each_image_has_alone_are_not_classes():
    texts = [f"outdoor tag{index} tag{index + 100}" for index in range(20)]
    with pytest.raises(InputError, match="--label-separator space: 41 classes"):
        select_separator(texts, "the column", "tags")


@pytest.mark.parametrize("text", ['[["a"], ["b"]]', '{"a": 1, "b": 0}', "['a', nan]"])
def test_nested_collection_raises(text):
    with pytest.raises(InputError, match=r"Expected .*a list of labels"):
        parse_collection(text)


def test_sidecar_quotes_only_what_a_comma_split_would_misread():
    assert format_sidecar(["boat", ";p", ":|", "|_|", ":)"]) == "boat, ;p, :|, |_|, :)\n"
    assert format_sidecar(["light blue"], ["light blue", "red"]) == "light blue\n"


def test_sidecars_round_trip():
    names = [
        f"{color} {item}" for color in ("red", "blue", "tan") for item in ("hat", "car", "cup")
    ]
    names += ["red", "a, b", "a;b", "b;a", "a|b", "a", '12" pie', "[1]", ";)", '"x"', "(ab", "NA"]
    rng = random.Random(0)
    for max_count in [1, 2, 4] * 100:
        classes = rng.sample(names, rng.randint(4, len(names)))
        expected = [rng.sample(classes, rng.randint(0, max_count)) for _ in range(20)]
        texts = [format_sidecar(labels, classes).strip() for labels in expected]
        assert read_cells(texts, None) == expected
