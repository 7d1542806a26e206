"""The results of a comparison, as a table, a plot and JSON."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import timm
import torch
from matplotlib.figure import Figure
from rich.table import Table

from mlkernels.recipes import distributed
from mlkernels.recipes.evaluation import class_scores
from mlkernels.recipes.tables import build_table, format_cell
from mlkernels.recipes.training.experiment import Experiment, Result
from mlkernels.viz.drawing import escape_mathtext


@dataclass(frozen=True)
class Report:
    """The results of `compare`.

    Attributes:
        directory: Where the models, `results.json` and the plots are saved.
        experiment: The data, backbone and settings.
        results: The result of each head, by name.
    """

    directory: Path
    experiment: Experiment
    results: dict[str, Result] = field(default_factory=dict)

    @property
    def title(self) -> str:
        """Two lines that describe the backbone, the hardware and the data."""
        experiment, settings = self.experiment, self.experiment.settings
        return (
            f"{experiment.backbone.name}, {'fine-tuned' if settings.finetune else 'frozen'}, on "
            f"{_describe_hardware(settings.device)}\n{experiment.task.num_classes:,} classes, "
            f"{experiment.task.label_type}, "
            f"{len(experiment.data.train):,} training and {len(experiment.data.val):,} "
            "validation images"
        )

    def build_table(self) -> Table:
        """Return the metrics, costs and learning rates, with one column for each head."""
        return build_table(
            {
                name: {**_summarize_result(result), "learning rate": f"{result.lr:g}"}
                for name, result in self.results.items()
            }
        )

    def plot_results(self) -> Figure:
        """Return a bar chart of the first metric and of the costs."""
        heads = [_summarize_result(result) for result in self.results.values()]
        headings = [next(iter(heads[0])), *list(heads[0])[-4:]]
        figure = Figure((13, 1.4 + 0.45 * len(heads)), layout="constrained")
        figure.suptitle(escape_mathtext(self.title), fontsize="medium")
        subplots = figure.subplots(1, len(headings), sharey=True)
        for axes, heading in zip(subplots, headings, strict=True):
            values = [head[heading] for head in heads]
            colors = [f"C{index}" for index in range(len(heads))]
            bars = axes.barh(list(self.results), values, color=colors)
            axes.bar_label(bars, list(map(format_cell, values)), padding=3)
            axes.set(title=heading, xticks=[], xmargin=0.35)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        subplots[0].invert_yaxis()
        return figure

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of `results.json`: every result, with its configuration."""
        experiment = self.experiment
        return {
            "backbone": asdict(experiment.backbone),
            "settings": asdict(experiment.settings),
            "hardware": _describe_hardware(experiment.settings.device),
            "versions": {"torch": torch.__version__, "timm": timm.__version__},
            "images": {"train": len(experiment.data.train), "val": len(experiment.data.val)},
            "task": asdict(experiment.task),
            "heads": {
                name: {
                    "metrics": result.metrics,
                    "latency_ms": result.latency_ms,
                    **asdict(result.cost),
                    "options": asdict(result.recipe),
                    "lr": result.lr,
                    "lr_scores": result.lr_scores,
                    "class_scores": class_scores(
                        result.logits, experiment.data.val.labels
                    ).tolist(),
                    "losses": result.losses,
                }
                for name, result in self.results.items()
            },
        }

    def save(self) -> None:
        """Write `results.json`, `results.png` and the recipes' own plots."""
        text = json.dumps(
            _replace_non_finite(self.to_dict()), indent=2, ensure_ascii=False, default=str
        )
        (self.directory / "results.json").write_text(
            text + "\n", "utf-8", errors="backslashreplace"
        )

        plots = {"results": self.plot_results()}
        logits = {name: result.logits for name, result in self.results.items()}
        targets, task = self.experiment.data.val.targets, self.experiment.task
        for result in self.results.values():
            plots |= result.recipe.plots(logits, targets, task)
        for stem, figure in plots.items():
            figure.savefig(self.directory / f"{stem}.png", dpi=120)


def _summarize_result(result: Result) -> dict[str, float]:
    cost = result.cost
    costs = {"step ms": cost.step_ms, "memory MB": cost.memory_mb, "parameters": cost.parameters}
    return result.metrics | {"latency ms": result.latency_ms} | costs


def _describe_hardware(device: torch.device) -> str:
    name = device.type
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        threads = torch.get_num_threads()
        name = f"{threads} CPU thread{'s' * (threads > 1)}"
    return f"{distributed.get_world_size()} x {name}" if distributed.is_distributed() else name


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
