"""The scores of several cities and runs as one table, and that table as CSV, Markdown or LaTeX."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import pandas as pd

from garner_ray.errors import GarnerError
from garner_ray.printing import escape_formulas, markdown_table
from garner_ray.probes.metrics import ERRORS, METRIC_NAMES
from garner_ray.stages.evaluate import OWN_METHOD, Evaluation, format_score, row_name, title_of
from garner_ray.store import files

TABLE_ENDINGS = (".csv", ".md", ".tex")
_COLUMNS = ["city", "method", "task", "split", "metric", "mean", "sd", "is_best"]
_SPLITS = {"spatial": "held-out districts", "random": "random splits"}
_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$", "–": "--"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


class Scored(NamedTuple):
    """The evaluation of one run of a city."""

    city: str
    run: str
    evaluation: Evaluation


class _Cell(NamedTuple):
    text: str
    is_best: bool


class _Section(NamedTuple):
    """One task's scores under one kind of split: a row for each method, and a column for each city and metric."""

    title: str
    cities: list[str]
    metrics: list[str]
    rows: dict[str, list[_Cell]]


def _named_rows(scored: Sequence[Scored]) -> pd.DataFrame:
    """Return a row for each score. A run's own has its name, and another method has it only if that matters."""
    rows = []
    for city, run, evaluation in scored:
        for result in evaluation.results:
            is_own = (result["study"], result["method"]) == ("", OWN_METHOD)
            name = row_name(result | {"method": run}) if is_own else row_name(result)
            # Scores that print alike count as equal.
            printed = float(format_score(result).split()[0])
            rows.append(result | {"city": city, "run": run, "method": name, "is_own": is_own, "printed": printed})
    frame = pd.DataFrame(rows)
    cell = ["is_own", "study", "method", "city", "task", "split", "metric"]
    differs = frame.groupby(cell)["printed"].transform("nunique") > 1
    by_run = differs.groupby([frame["is_own"], frame["study"], frame["method"]]).transform("any")
    frame.loc[by_run, "method"] += " (" + frame["run"] + ")"
    # A study's model, or vectors from elsewhere, may have the name of a run or of a baseline.
    clashes = frame.groupby("method")["study"].transform("nunique") > 1
    frame.loc[clashes & (frame["study"] != ""), "method"] += " (" + frame["study"] + ")"
    clashes = frame.groupby("method")["is_own"].transform("nunique") > 1
    frame.loc[clashes & frame["is_own"], "method"] += " (run)"
    return frame.drop_duplicates(cell).sort_values("is_own", ascending=False, kind="stable")


def _markdown_text(text: str) -> str:
    # An underscore within a word marks nothing.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


@dataclass(frozen=True, repr=False)
class ScoreTable:
    """The scores of some runs and of the baselines, for one or more cities."""

    frame: pd.DataFrame
    """A row for each city, method, task, split and metric, with its `mean`, its `sd` and whether it `is_best`."""
    skipped: list[str]
    """A sentence on each task that could not be scored."""

    @classmethod
    def of(cls, scored: Sequence[Scored]) -> "ScoreTable":
        """Join some evaluations. A score from a single split has no `sd`."""
        skipped = dict.fromkeys(
            f"{title_of(task)} in {city}: skipped, because {facts['skipped']}."
            for city, _, evaluation in scored
            for task, facts in evaluation.tasks.items()
            if "skipped" in facts
        )
        if not any(evaluation.results for _, _, evaluation in scored):
            return cls(pd.DataFrame(columns=_COLUMNS), list(skipped))
        frame = _named_rows(scored)
        merit = frame["printed"].mask(frame["metric"].isin(ERRORS), -frame["printed"])
        best = merit.groupby([frame[name] for name in ("city", "task", "split", "metric")]).transform("max")
        frame = frame.assign(is_best=merit == best, sd=frame["sd"].where(frame["sd"] > 0))
        return cls(frame[_COLUMNS].reset_index(drop=True), list(skipped))

    def _sections(self) -> Iterator[_Section]:
        for (task, split), part in self.frame.groupby(["task", "split"], sort=False):
            cities = list(part["city"].unique())
            metrics = list(part["metric"].unique())
            cells: dict[tuple[str, str, str], _Cell] = {}
            for row in part.to_dict("records"):
                if math.isfinite(row["mean"]):
                    cells[row["method"], row["city"], row["metric"]] = _Cell(format_score(row), row["is_best"])
            rows = {
                method: [cells.get((method, city, metric), _Cell("–", False)) for city in cities for metric in metrics]
                for method in part["method"].unique()
            }
            yield _Section(
                f"{title_of(task)}, on {_SPLITS[split]}", cities, [METRIC_NAMES[one] for one in metrics], rows
            )

    def to_markdown(self) -> str:
        """Return a table for each task and kind of split, with the best score of each column in bold."""
        parts = []
        for title, cities, metrics, rows in self._sections():
            header = ["Method", *(f"{_markdown_text(city)} {metric}" for city in cities for metric in metrics)]
            body = [
                [_markdown_text(method), *(f"**{text}**" if is_best else text for text, is_best in cells)]
                for method, cells in rows.items()
            ]
            parts += [_markdown_text(title), markdown_table([header, *body])]
        return "\n\n".join(parts)

    def to_latex(self) -> str:
        """Return the same tables as LaTeX, for the booktabs package."""

        def line(first: str, cells: Sequence[str]) -> str:
            return " & ".join([first.translate(_LATEX), *cells]) + r" \\"

        lines = [r"% Needs \usepackage{booktabs}."]
        for title, cities, metrics, rows in self._sections():
            width = len(metrics)
            spans = [rf"\multicolumn{{{width}}}{{c}}{{{city.translate(_LATEX)}}}" for city in cities]
            rules = (rf"\cmidrule(lr){{{2 + place * width}-{1 + (place + 1) * width}}}" for place in range(len(cities)))
            lines += [r"\begin{table}", r"\centering", rf"\caption{{{title.translate(_LATEX)}}}"]
            lines += [rf"\begin{{tabular}}{{l{'c' * width * len(cities)}}}", r"\toprule", line("", spans)]
            lines += [" ".join(rules), line("Method", metrics * len(cities)), r"\midrule"]
            for method, cells in rows.items():
                escaped = [(text.translate(_LATEX), is_best) for text, is_best in cells]
                lines.append(line(method, [rf"\textbf{{{text}}}" if is_best else text for text, is_best in escaped]))
            lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
        return "\n".join(lines)

    def to_csv(self) -> str:
        """Return the `frame` as CSV."""
        names = {name: escape_formulas(self.frame[name].tolist()).to_pylist() for name in ("city", "method", "task")}
        return str(self.frame.assign(**names).to_csv(index=False))

    def records(self) -> list[dict[str, Any]]:
        """Return the `frame`'s rows as JSON objects."""
        return list(self.frame.astype(object).where(self.frame.notna(), None).to_dict("records"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table as `.csv`, `.md` or `.tex`."""
        out = files.absolute(os.fspath(path))
        writers = dict(zip(TABLE_ENDINGS, (self.to_csv, self.to_markdown, self.to_latex), strict=True))
        write = writers.get(PurePosixPath(out).suffix.lower())
        if write is None:
            raise GarnerError(f"{out} must end in one of {', '.join(TABLE_ENDINGS)}.")
        if self.frame.empty:
            raise GarnerError("\n".join([f"There are no scores to write to {out}. Give --labels.", *self.skipped]))
        files.write(out, (write().rstrip() + "\n").encode())

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [self.to_markdown(), "\n".join(self.skipped)]))

    def _repr_markdown_(self) -> str:
        return self.to_markdown()
