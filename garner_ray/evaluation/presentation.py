"""An evaluation as tables and as a plot."""

from collections.abc import Sequence
from typing import Any

from garner_ray.errors import GarnerError
from garner_ray.store import files

TITLES = {"function": "Road function", "speed": "Traffic speed", "retrieval": "Visual road retrieval"}
HEADLINE_METRICS = {"function": "auroc", "speed": "mae", "retrieval": "mrr"}
METRIC_NAMES = {
    "micro_f1": "Micro-F1", "macro_f1": "Macro-F1", "auroc": "AUROC", "mae": "MAE", "rmse": "RMSE", "mape": "MAPE",
    "recall_at_10": "Recall@10", "mrr": "MRR",
}  # fmt: skip
_SWEPT = {"neighbours": "k, similar roads", "negative-degree": "degree of the negative graph"}


def cell(result: dict[str, Any]) -> str:
    digits = 3 if result["metric"] in ("mape", "recall_at_10", "mrr") else 2
    return f"{result['mean']:.{digits}f} ± {result['sd']:.{digits}f}"


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def task_rows(results: list[dict[str, Any]]) -> list[list[str]]:
    cells: dict[tuple[str, str], dict[str, str]] = {}
    for result in results:
        heading = f"{METRIC_NAMES[result['metric']]}, {result['split']}"
        cells.setdefault((result["study"], result["method"]), {})[heading] = cell(result)
    return [["Method", *next(iter(cells.values()))], *([name, *row.values()] for (_, name), row in cells.items())]


def _describe(facts: dict[str, Any]) -> str:
    def words(value: Any) -> str:
        return (
            ", ".join(f"{name} {count:,}" for name, count in value.items()) if isinstance(value, dict) else f"{value:,}"
        )

    return "; ".join(f"{name.replace('_', ' ')}: {words(value)}" for name, value in facts.items() if value)


def as_markdown(evaluation: dict[str, Any]) -> str:
    sections = []
    for task, facts in evaluation["tasks"].items():
        if "skipped" in facts:
            sections.append(f"{TITLES[task]}: skipped, because {facts['skipped']}.")
        else:
            rows = task_rows([result for result in evaluation["results"] if result["task"] == task])
            sections.append(f"{TITLES[task]} ({_describe(facts)})\n\n{markdown_table(rows)}")
    return "\n\n".join(sections)


def check_plot(out: str, studies: Sequence[str], city: str | None) -> None:
    if not city or not set(studies) & set(_SWEPT) or not out.endswith((".png", ".svg", ".pdf")):
        raise GarnerError("--plot takes a .png, .svg or .pdf, with --city and --study neighbours or negative-degree.")


def plot_sweeps(summary: dict[str, Any], out: str) -> None:
    from matplotlib.figure import Figure

    panels: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for result in summary["results"]:
        if result["study"] in _SWEPT and result["metric"] == HEADLINE_METRICS[result["task"]]:
            panels.setdefault((result["task"], result["study"]), []).append(result)
    if not panels:
        raise GarnerError("There is nothing to plot: every task was skipped. Give --function, --speeds or --queries.")
    figure = Figure(figsize=(4 * len(panels), 3), layout="constrained")
    for axes, ((task, study), results) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for split in dict.fromkeys(result["split"] for result in results):
            x, y, sd = zip(*((r["swept"], r["mean"], r["sd"]) for r in results if r["split"] == split), strict=True)
            axes.errorbar(x, y, sd, marker="o", capsize=3, label=f"{split} splits")
        metric = METRIC_NAMES[HEADLINE_METRICS[task]]
        axes.set(title=f"{summary['city']}: {TITLES[task].lower()}", xlabel=_SWEPT[study], ylabel=metric, xticks=x)
        axes.legend()
    with files.writing(out) as path:
        figure.savefig(path, dpi=110)
