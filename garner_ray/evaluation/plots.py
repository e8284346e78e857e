"""Plots how the scores of an evaluation vary with a swept parameter."""

from collections.abc import Sequence
from typing import Any

from garner_ray.errors import GarnerError
from garner_ray.probes.metrics import METRIC_NAMES
from garner_ray.stages.evaluate import title_of
from garner_ray.store import files

PLOT_ENDINGS = (".png", ".svg", ".pdf")
_PLOTTED_METRICS = ("auroc", "mae", "mrr")
"""Each kind of task has one of these."""
_AXIS_LABEL_OF_STUDY = {"neighbours": "k, similar roads", "negative-degree": "degree of the negative graph"}


def check_plot(studies: Sequence[str], city: str | None) -> None:
    """Raise an error unless the evaluation is of one city and sweeps a parameter."""
    has_sweep = any(study in _AXIS_LABEL_OF_STUDY for study in studies)
    if not (city and has_sweep):
        raise GarnerError("--plot needs --city, and --study neighbours or negative-degree.")


def plot_sweeps(city: str, results: Sequence[dict[str, Any]], out: str) -> None:
    """Write an image with a panel for each task and sweep in `results`, and in it a line for each kind of split."""
    from matplotlib.figure import Figure

    panels: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for result in results:
        if result["study"] in _AXIS_LABEL_OF_STUDY and result["metric"] in _PLOTTED_METRICS:
            panels.setdefault((result["task"], result["study"]), []).append(result)
    if not panels:
        raise GarnerError("There is nothing to plot: every task was skipped. Give --function, --speeds or --queries.")
    figure = Figure(figsize=(4 * len(panels), 3), layout="constrained")
    for number, ((task, study), points) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), number)
        for split in dict.fromkeys(point["split"] for point in points):
            line = [point for point in points if point["split"] == split]
            swept = [point["swept"] for point in line]
            means = [point["mean"] for point in line]
            deviations = [point["sd"] for point in line]
            axes.errorbar(swept, means, yerr=deviations, marker="o", capsize=3, label=f"{split} splits")
        title = f"{city}: {title_of(task).lower()}"
        metric = METRIC_NAMES[points[0]["metric"]]
        axes.set(title=title, xlabel=_AXIS_LABEL_OF_STUDY[study], ylabel=metric, xticks=swept)
        axes.legend()
    with files.writing(out) as path:
        figure.savefig(path, dpi=110)
