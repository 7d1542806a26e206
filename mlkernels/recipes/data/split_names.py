"""Recognition of split and directory names, such as `training_set`, `val2017` and `images`."""

import re
from collections.abc import Iterable

_SPLIT_BY_TOKEN = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# Directory names that give the role of their files, and so are not class names.
IMAGE_DIRECTORY_NAMES = {"images", "image", "img", "imgs", "jpegimages", "data"}
ANNOTATION_DIRECTORY_NAMES = {"annotations", "annotation", "labels", "label", "masks", "mask"}
_TOKEN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_GENERIC_SUFFIX = re.compile(r"(set|data|dataset|images|imgs)$")


def tokenize(name: str) -> list[str]:
    """Return the lowercase words of a snake_case, kebab-case or CamelCase name."""
    return [token.lower() for token in _TOKEN.findall(name)]


def get_split(name: str) -> str | None:
    """Return "train", "val" or "test" if a word of `name` denotes exactly one of them."""
    tokens = [_GENERIC_SUFFIX.sub("", token) for token in tokenize(name)]
    splits = {_SPLIT_BY_TOKEN[token] for token in tokens if token in _SPLIT_BY_TOKEN}
    return splits.pop() if len(splits) == 1 else None


def is_plain_split_name(name: str) -> bool:
    """Return whether `name` is only a split name: true for `train_set`, not for `train_station`."""
    tokens = [_GENERIC_SUFFIX.sub("", token) for token in tokenize(name)]
    return get_split(name) is not None and all(
        token in _SPLIT_BY_TOKEN for token in tokens if token
    )


def select_validation_split(splits: Iterable[str | None]) -> str | None:
    """Return "val" if it is among `splits`, otherwise "test" if it is, otherwise `None`."""
    available = set(splits)
    return next((split for split in ("val", "test") if split in available), None)
