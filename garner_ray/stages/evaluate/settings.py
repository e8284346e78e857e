"""The `evaluate` settings: the label files, the vectors from elsewhere, the studies and the splits."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator

from garner_ray.settings import Option, Section, TextEncoding, parse_named_files
from garner_ray.stages.inputs import Codes

Study = Literal["recipes", "baselines", "ablations", "graph", "distance", "neighbours", "negative-degree"]
PAPER_TASKS = {"function": "Road function", "speed": "Traffic speed", "retrieval": "Visual road retrieval"}
"""The title of each of the paper's tasks, by its name."""
NAMED_FILES = ("labels", "vectors")


class NamedFile(BaseModel, extra="forbid", frozen=True):
    """A file of the user's, with the name that it has in tables."""

    name: str = Field(pattern=r"^[^\p{C}=]{1,60}$")
    file: str = Field(min_length=1)


class LabelFile(NamedFile, frozen=True):
    """The labels of a further task, and how to read them."""

    column: str | None = None
    """The column of values. By default, the one with the task's name, or else the one that `predict` would take."""
    kind: Literal["classes", "numbers", "counts"] | None = None


class EvaluateSettings(Section):
    """The settings of the `evaluate` stage: the label files, the studies and the splits."""

    function: Annotated[str | None, Option("--function", "FILE", is_file=True)] = None
    """Labels for the road function task, as polygons or a table. By default, the OSM file's land use."""
    speeds: Annotated[str | None, Option("--speeds", "FILE", is_file=True)] = None
    """Labels for the traffic speed task, as a table of roads and their speeds."""
    queries: Annotated[str | None, Option("--queries", "FILE", is_file=True)] = None
    """Query photos for the retrieval task. They must not be among the photos used for training."""
    labels: Annotated[tuple[LabelFile, ...], Option("--labels", "[NAME=]FILE")] = ()
    """Labels for a further task, in any form that `predict` takes. A column with the task's name is preferred."""
    vectors: Annotated[tuple[NamedFile, ...], Option("--vectors", "[NAME=]FILE")] = ()
    """Road vectors from elsewhere, by `road_id`, way or junctions, to score as a further method."""
    encoding: TextEncoding = None
    """The text encoding of the tables above, such as `cp1250`."""
    unknown: Codes = ()
    """Codes for an unknown value in the tables of labels, such as -999."""
    studies: Annotated[tuple[Study, ...], Option("--study", "NAME", is_remembered=False)] = ()
    """A study to run: a set of further models to train and score. It applies to this run only."""
    seeds: Annotated[int, Option("--seeds", is_remembered=False)] = Field(default=1, ge=1)
    """The number of random seeds to train each of a study's models with. It applies to this run only."""
    study_steps: int | None = Field(default=None, ge=1)
    """The number of training steps for the paper's recipe in studies, to shorten them."""
    random_splits: int = Field(default=30, ge=0)
    """The number of random 80/20 train/test splits."""
    whole_labels: bool = True
    """Whether the roads that carry one label, such as a way's, stay on one side of a split. The paper's do not."""
    spatial_splits: int = Field(default=3, ge=1)
    """The number of repeats of five-fold cross-validation over districts."""

    @field_validator("labels", "vectors", mode="before")
    @classmethod
    def _parse_files(cls, given: Any) -> Any:
        return parse_named_files(given, lambda file: PurePosixPath(file).name.partition(".")[0])

    @field_validator("labels", "vectors")
    @classmethod
    def _distinct(cls, given: tuple[NamedFile, ...]) -> tuple[NamedFile, ...]:
        if len({one.name for one in given} - PAPER_TASKS.keys()) < len(given):
            raise ValueError(f"Give each a name of its own, as in NAME=FILE, and none of {', '.join(PAPER_TASKS)}")
        return given

    def named_files(self) -> dict[str, str]:
        """Return the paths of the further labels and vectors, under the names that they have as sources."""
        return {f"{setting} {one.name}": one.file for setting in NAMED_FILES for one in getattr(self, setting)}

    def inputs(self) -> dict[str, Any]:
        """Return the settings that the result depends on, without the files' paths: their content is compared."""
        without_paths = {
            setting: [one.model_dump(mode="json", exclude={"file"}) for one in getattr(self, setting)]
            for setting in NAMED_FILES
        }
        return super().inputs() | without_paths
