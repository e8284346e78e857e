"""evaluate: scores the embeddings on the paper's downstream tasks, alongside other methods."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from garner_ray.errors import GarnerError
from garner_ray.printing import Summary, markdown_table
from garner_ray.probes.metrics import METRIC_NAMES, decimals
from garner_ray.recipes import RECIPES
from garner_ray.settings import Choices
from garner_ray.stages.declaration import AnyStage, Result, Run, Setup, Stage, require_file
from garner_ray.stages.evaluate.settings import NAMED_FILES, PAPER_TASKS, EvaluateSettings, Study
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import Images
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store import files, runs
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Manifest, Receipt, Shards

__all__ = ["EVALUATE", "OWN_METHOD", "Evaluation", "Method", "Study", "format_score", "row_name", "title_of"]

OWN_METHOD = "embeddings"
"""The name under which results have the scores of the run's own embeddings."""


def title_of(task: str) -> str:
    """Return the title of one of the paper's tasks. A user's goes by its name."""
    return PAPER_TASKS.get(task, task)


@dataclass(frozen=True)
class Method:
    """A method to score: either stored `embeddings`, or a `baseline` that is computed when it is scored."""

    name: str
    study: str = ""
    baseline: str | None = None
    seed: int = 0
    swept: int | None = None
    """The value of the setting that the method's study sweeps, if it sweeps one."""
    embeddings: Shards | None = None
    is_untrained: bool = False
    """Whether the embeddings are of a model that kept the weights from before its first step."""


def format_score(result: dict[str, Any]) -> str:
    """Return one result's mean and standard deviation as `0.52 ± 0.03`, or the mean alone if it is of one split."""
    digits = 3 if result["metric"] in ("mape", "recall_at_10", "mrr") else decimals(result["mean"])
    mean = f"{result['mean']:.{digits}f}"
    return f"{mean} ± {result['sd']:.{digits}f}" if result["sd"] > 0 else mean


def _describe(facts: dict[str, Any]) -> str:
    def words(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{name} {count:,}" for name, count in value.items())
        return value if isinstance(value, str) else f"{value:,}"

    return "; ".join(f"{name.replace('_', ' ')}: {words(value)}" for name, value in facts.items() if value)


def row_name(result: dict[str, Any]) -> str:
    """Return the name of a result's method, which says so if its model is untrained."""
    name = str(result["method"])
    untrained = result.get("untrained_seeds", 0)
    if not untrained or "untrained" in name:
        return name
    if untrained == result["seeds"]:
        return f"{name} (untrained)"
    return f"{name} (untrained with {untrained} of {result['seeds']} seeds)"


class Evaluation(Result, frozen=True):
    """The scores of every method on every task."""

    tasks: dict[str, dict[str, Any]]
    """For each task, statistics of its labels, or the reason why it was `skipped`."""
    results: list[dict[str, Any]]

    def rows(self, task: str) -> list[list[str]]:
        """Return one task's scores as the rows of a table: a header, and then a row for each method."""
        cells: dict[tuple[str, str], dict[str, str]] = {}
        for result in self.results:
            if result["task"] != task:
                continue
            heading = f"{METRIC_NAMES[result['metric']]}, {result['split']}"
            cells.setdefault((result["study"], row_name(result)), {})[heading] = format_score(result)
        first_row = next(iter(cells.values()))
        body = [[name, *row.values()] for (_, name), row in cells.items()]
        return [["Method", *first_row.keys()], *body]


class Evaluate(Stage[EvaluateSettings, Evaluation]):
    """The stage that scores a city's embeddings beside baselines."""

    name = "evaluate"
    command = "evaluate"
    settings = EvaluateSettings
    result = Evaluation
    summary = "score the embeddings on road function, traffic speed and photo retrieval"
    headline = ("{methods} methods on {tasks} of {offered} tasks",)
    is_optional = True
    version = 5

    def run(self, run: Run) -> Receipt:
        """Score the embeddings and the simple baselines. `garner_ray.evaluation` adds methods that need a stage run."""
        return self.score(run, self.ground_truths(run, None), [])

    def ground_truths(self, run: Run, queries: Images | None) -> dict[str, Receipt]:
        """Return each task's labels, or the reason why it is `skipped`. `queries` are the query photos' vectors."""
        from garner_ray.stages.evaluate.work import ground_truths

        return ground_truths(run, queries)

    def score(self, run: Run, truths: dict[str, Receipt], more: list[Method]) -> Receipt:
        """Score the embeddings, the simple baselines and `more` methods against the labels in `truths`."""
        from garner_ray.stages.evaluate.work import score_methods

        return score_methods(run, truths, more)

    def normalise_choices(self, choices: Choices, folder: str) -> Choices:
        given = {key: choices[key] for key in map(self.key, NAMED_FILES) if choices.get(key)}
        return {
            key: [one | {"file": files.absolute(one["file"], folder)} for one in some] for key, some in given.items()
        }

    def files_for_workers(self, setup: Setup) -> list[str]:
        settings = setup.settings.of(self)
        named = [require_file(self, setting, one.file) for setting in NAMED_FILES for one in getattr(settings, setting)]
        return super().files_for_workers(setup) + named

    def facts_to_show(self, manifest: Manifest) -> dict[str, Any]:
        return {"offered": len(manifest.facts["tasks"])}

    def check(self, setup: Setup, choices: Choices) -> None:
        settings = setup.settings.of(self)
        if choices.get(self.key("unknown")) and not (settings.function or settings.speeds or settings.labels):
            raise GarnerError("evaluate.unknown has no effect without --function, --speeds or --labels. Leave it out.")
        for setting in NAMED_FILES:
            for one in choices.get(self.key(setting)) or ():
                require_file(self, setting, one["file"])

    def code_version(self, setup: Setup) -> int:
        """Return a version that also rises with those of the stages and recipes whose variants are scored."""
        versions = [GRAPHS.version, TRAIN.version, *(recipe.version for recipe in RECIPES)]
        return self.version + sum(version - 1 for version in versions)

    def needs(self, setup: Setup) -> Sequence[AnyStage]:
        reads_columns = TRAIN.recipe(setup).reads_columns or "recipes" in setup.settings.of(self).studies
        return [ROADS, GRAPHS, INPUTS, TRAIN] if reads_columns else [ROADS, GRAPHS, TRAIN]

    def sources(self, setup: Setup) -> dict[str, str | None]:
        """Return the label files, and the map if it supplies the land use, which can change while roads do not."""
        settings = setup.settings.of(self)
        return settings.files() | settings.named_files() | {"map": None if settings.function else ROADS.map_file(setup)}

    def of_embeddings(self, city: CityStore, content_id: str, run: str | None) -> Evaluation | None:
        """Return the evaluation of the embeddings with this `content_id`: that of their `run`, or else the city's."""
        store = city.stage(self.name)
        kept = runs.read_run(store, run) if run and runs.is_taken(store, run) else None
        for manifest in filter(None, (kept, store.manifest())):
            if manifest.inputs[f"{TRAIN.name} result"] == content_id:
                return Evaluation.of(manifest)
        return None

    def details(self, result: Evaluation, *, ran: bool) -> Summary:
        sections = []
        for task, facts in result.tasks.items():
            if "skipped" in facts:
                sections.append(f"{title_of(task)}: skipped, because {facts['skipped']}.")
            else:
                sections.append(f"{title_of(task)} ({_describe(facts)})\n\n{markdown_table(result.rows(task))}")
        return Summary({"tasks": result.tasks, "results": result.results}, "\n\n".join(sections))


EVALUATE = Evaluate()
