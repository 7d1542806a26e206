"""Text that lists labels, in a table cell or a sidecar file. This module imports no torch."""

import ast
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path

from mlkernels.recipes.errors import InputError, format_list

NO_SEPARATOR = "none"
# How pandas, R, SQL and spreadsheets write a missing value.
MISSING_VALUES = frozenset(
    {"NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "\\N"}
)

_NAMED_SEPARATORS = {"space": " ", "tab": "\t", "\\t": "\t", "newline": "\n"}
_PLURAL_KEYS = {"labels", "tags", "classes", "categories", "targets", "keywords", "genres"}
_PUNCTUATION = ",;|\t"
_BRACKETS = ("[]", "()", "{}")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(('[^']*'|\"[^\"]*\"|[^()]*)\)")
_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d+\.?\d*""")
# Emoticons, such as ";p" and "|_|", do not match.
_INNER_PUNCTUATION = re.compile(r'[^\W_][)"]?\s*[;|]\s*"?[^\W_]')


def parse_separator(option: str) -> str:
    """Return the separator that a value of `--label-separator` denotes."""
    separator = _NAMED_SEPARATORS.get(option, option)
    if separator != NO_SEPARATOR and (len(separator) != 1 or separator == '"'):
        raise InputError(
            f"--label-separator must be one character, space, tab, newline or none; got {option!r}"
        )
    return separator


def parse_collection(text: str) -> list[str] | None:
    """Return the items of a list, tuple or set as JSON, Python or NumPy prints it, or `None`."""
    if text == "set()":
        return []
    if text[:1] + text[-1:] not in _BRACKETS:
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return _parse_items(_NUMPY_SCALAR.sub(r"\1", text[1:-1]), is_tuple=text[0] == "(")
    if isinstance(value, dict):  # Label Studio writes {"choices": [...]}.
        value = next(iter(value.values()), []) if len(value) <= 1 else None
    if not isinstance(value, list) or any(isinstance(item, list | dict) for item in value):
        raise InputError(f"Expected a label or a list of labels, got {text!r:.80}")
    return [str(item).strip() for item in value if item is not None]


def _parse_items(text: str, is_tuple: bool) -> list[str] | None:
    if is_tuple and text and "," not in text:
        return None
    if not _LITERAL.sub("", text).strip(", \n"):
        # Item by item: NumPy omits the commas, and Python would concatenate adjacent strings.
        try:
            items = _LITERAL.findall(text)
            return [ast.literal_eval(item).strip() if item[0] in "'\"" else item for item in items]
        except SyntaxError:
            return None
    items = [item.strip() for item in text.split(",")]
    if any(map(_is_unbalanced, items)):
        return None
    if any(item[:1] in ("'", '"') for item in items):
        raise InputError(f"Expected a list of labels, all quoted or all unquoted: {text!r:.80}")
    return items


def split_labels(text: str, separator: str | None) -> list[str]:
    """Return a collection's items, or split at line breaks and `separator` outside of quotes."""
    if separator == NO_SEPARATOR:
        return [text] if text else []
    if (labels := parse_collection(text)) is not None:
        return list(filter(None, labels))
    if '"' in text:
        fields = _compile_field_pattern(separator or "\n").findall(text)
        labels = [quoted.replace('""', '"') or plain for quoted, plain in fields]
    else:
        labels = text.replace(separator or "\n", "\n").split("\n")
    return list(filter(None, map(str.strip, labels)))


@cache
def _compile_field_pattern(separator: str) -> re.Pattern[str]:
    """Return a pattern whose groups are a quoted field and a plain field."""
    end = re.escape(separator) + r"\n"
    return re.compile(rf'[^\S{end}]*+"((?:[^"]|"")*+)"[^\S{end}]*+(?![^{end}])|([^{end}]+)')


def select_separator(texts: Iterable[str], source: str, column_key: str | None) -> str | None:
    """Decide where to split label text, on the evidence of a whole column.

    Commas separate the tags of a sidecar or a `tags` column. Any other separator must give fewer
    classes than there are distinct lines. Text whose parts never repeat is one label.

    Args:
        texts: The cells, or the contents of the sidecars.
        source: Names them in an error.
        column_key: The column's name in lowercase, or `None` for sidecars.

    Returns:
        The argument of `split_labels`. `None` means that the text shows no separator.

    Raises:
        InputError: If the evidence allows several readings. The message shows each.
    """
    cells = {text: n for text, n in Counter(texts).items() if parse_collection(text) is None}
    lines: Counter[str] = Counter()
    for text, count in cells.items():
        for line in filter(None, map(str.strip, text.split("\n"))):
            lines[line] += count
    # If most cells have a line for each label, a space is part of a name.
    candidates = _PUNCTUATION + " " * (2 * sum("\n" in text for text in cells) <= len(cells))
    has_tags = column_key in (None, "tags", "keywords")
    if has_tags and (comma_count := sum("," in line for line in lines)):
        # A few tags with a comma do not outweigh a separator that most lines use.
        others = Counter({line: count for line, count in lines.items() if "," not in line})
        is_outweighed = len(others) > comma_count and _find_separators(
            others, candidates, column_key
        ) != ["\n"]
        separators = [] if is_outweighed else [","]
    else:
        separators = _find_separators(lines, candidates, column_key)
    if len(separators) != 1:
        raise _create_ambiguity_error(lines, source, "may be read in several ways")
    (separator,) = separators
    fields = _compile_field_pattern(separator)
    bracketed = filter(re.compile(r"""[][(){}'"]""").search, lines)
    names = {plain.strip() for line in bracketed for _, plain in fields.findall(line)}
    if unbalanced := sorted(filter(_is_unbalanced, names)):
        reason = f"gives the class name {unbalanced[0]!r:.80}, with an unbalanced bracket or quote"
        raise _create_ambiguity_error(lines, source, reason)
    if separator == "\n" and has_tags:
        return ","
    return separator if separator != "\n" or _count_parts(lines) else None


def _count_parts(
    lines: Collection[str], separators: str = _PUNCTUATION + " "
) -> dict[str, Counter[str]]:
    """For each separator that splits some line, count the lines that have each part."""
    counts = {}
    for separator in separators:
        candidates = (line for line in lines if separator in line)
        if separator in ";|":
            candidates = (line for line in candidates if _INNER_PUNCTUATION.search(line))
        if any(len(split_labels(line, separator)) > 1 for line in candidates):
            parts = (set(split_labels(line, separator)) for line in lines)
            counts[separator] = Counter(part for line_parts in parts for part in line_parts)
    return counts


def _find_separators(lines: Counter[str], candidates: str, column_key: str | None) -> list[str]:
    """Return the separators that the evidence supports. Anything but one is ambiguous."""
    counts = {
        key: parts
        for key, parts in _count_parts(lines, candidates).items()
        if parts.total() > len(parts)
    }
    qualified = [key for key, parts in counts.items() if len(parts) < len(lines)]
    if qualified == [" "]:
        return qualified if column_key == "tags" else []
    if qualified:
        # "a; b" can also be split at spaces, but into more classes.
        fewest = min(len(counts[key]) for key in qualified if key != " ")
        return [key for key in qualified if key != " " or len(counts[key]) < fewest]

    def has_standalone_parts(separator: str) -> bool:
        lists = [split_labels(line, separator) for line in lines if separator in line]
        return 2 * sum(any(part in lines for part in parts) for parts in lists) > len(lists)

    if punctuation := [key for key in counts if key != " "]:
        # A small table has few combinations. A plural name and "a" beside "a;b" are evidence too.
        is_plural = column_key is None or column_key in _PLURAL_KEYS
        return punctuation if is_plural and all(map(has_standalone_parts, punctuation)) else []
    # Whole lines are no class names if most images have their own, as with captions or rare tags.
    is_mostly_unique = 2 * list(lines.values()).count(1) > lines.total()
    if counts and (is_mostly_unique or (column_key == "tags" and has_standalone_parts(" "))):
        return []
    return ["\n"]


def _is_unbalanced(name: str) -> bool:
    """Return whether a name has an unmatched bracket or opening quote, and is no emoticon."""
    has_open_quote = name[:1] in ("'", '"') and name.count(name[0]) % 2 == 1
    is_unmatched = any(name.count(pair[0]) != name.count(pair[1]) for pair in _BRACKETS)
    return (has_open_quote or is_unmatched) and re.search(r"\w\w|^[(\[{]\W?\w", name) is not None


def _create_ambiguity_error(lines: Collection[str], source: str, reason: str) -> InputError:
    options = {" ": "space", "\t": "tab", "\n": "newline"}
    readings = _count_parts(lines) | {NO_SEPARATOR: Counter(lines)}
    message = f"{source} {reason}. Select a reading:"
    for separator, parts in readings.items():
        option = options.get(separator) or (separator if len(separator) > 1 else repr(separator))
        names = format_list([f"{name!r:.60}" for name, _ in parts.most_common()], 4)
        message += f"\n  --label-separator {option}: {len(parts):,} classes ({names})"
    return InputError(message)


def join_labels(labels: Iterable[str]) -> str:
    """Return comma-separated text from which `split_labels` recovers `labels`."""

    def quote_label(label: str) -> str:
        is_special = label in MISSING_VALUES or _is_unbalanced(label) or label == "set()"
        if is_special or re.search(r'^["(\[{]|[,\t\n]', label):
            return '"' + label.replace('"', '""') + '"'
        return label

    return ", ".join(map(quote_label, labels))


def format_sidecar(labels: Iterable[str], class_names: Sequence[str] = ()) -> str:
    """Return the text of a sidecar, which `load_data` reads back unchanged.

    Args:
        labels: The tags of one image.
        class_names: All tags that the other sidecars may have.

    Returns:
        One line of comma-separated tags. A lone tag ends in a comma if it could be read as a list,
        as "a;b" could, or "red hat" beside the class "blue hat".
    """
    text = join_labels(labels)
    has_shared_word = " " in text and _has_shared_word(tuple(class_names))
    if "," not in text and (has_shared_word or _INNER_PUNCTUATION.search(text)):
        text += ","
    return text + "\n"


@lru_cache(maxsize=1)
def _has_shared_word(class_names: tuple[str, ...]) -> bool:
    words = [word for name in class_names for word in set(name.split())]
    return len(set(words)) < len(words)


def get_sidecar_path(image_path: Path | str) -> Path:
    """Return the sidecar of an image: `photo.txt` for `photo.jpg`."""
    return Path(image_path).with_suffix(".txt")


def find_sidecar(image_path: str) -> str | None:
    """Return `photo.txt` or `photo.jpg.txt` for `photo.jpg`, or `None` if neither exists."""
    stem = os.path.splitext(image_path)[0]
    return next(filter(os.path.isfile, (f"{stem}.txt", f"{image_path}.txt", f"{stem}.TXT")), None)
