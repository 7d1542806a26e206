"""The committed tables of accuracy results, and what the benchmarks share."""

import argparse
import json
import platform
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results" / "accuracy"

RESNET_18 = "resnet18.a1_in1k"
VIT_SMALL = "vit_small_patch16_224.augreg_in21k_ft_in1k"
VIT_TINY = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
BACKBONES = {
    "ResNet-18": RESNET_18,
    "ViT-S": VIT_SMALL,
    "SigLIP 2": "google/siglip2-base-patch16-224",
}


@dataclass(frozen=True)
class Table:
    """One benchmark's results. A cell is text, a number, a number for each seed, or None."""

    title: str
    setup: str
    command: str
    hardware: str
    columns: list
    rows: list
    conclusion: str = ""


def load_table(path):
    return Table(**json.loads(path.read_bytes()))


def save_table(name, arguments, title, setup, columns, rows, options=""):
    """Write `<name>.json` with the command and its `options`. An existing conclusion is kept."""
    path = arguments.results / f"{name}.json"
    conclusion = load_table(path).conclusion if path.exists() else ""
    command = f"python -m benchmarks.accuracy.{name} DATA {options}".rstrip()
    table = Table(title, setup, command, describe_hardware(), columns, rows, conclusion)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(asdict(table), indent=2, ensure_ascii=False) + "\n", "utf-8")
    print(f"Wrote {path}. Check its conclusion, then run `python -m benchmarks.accuracy.page`.")


def build_parser(description):
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("data", type=Path, help="a directory with voc/, grocery/ and cifar100-lt/, unpacked")
    add("--cache", type=Path, default="runs/accuracy", help="keeps features and checkpoints")
    add("--results", type=Path, default=RESULTS_DIRECTORY, help="where the table is written")
    return parser


def parse_arguments(description, argv=None):
    return build_parser(description).parse_args(argv)


def describe_hardware():
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    match = re.search(r"model name\s*: (.*)", text)
    name = match[1] if match else platform.processor()
    thread_count = torch.get_num_threads()
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{thread_count} thread{'s' * (thread_count > 1)} of {name} ({capability})"
