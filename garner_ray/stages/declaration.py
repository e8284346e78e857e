"""The base class by which a stage declares itself to the commands, the settings, `status` and the pipeline."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar, cast

import pyarrow as pa
from pydantic import BaseModel

from garner_ray.errors import GarnerError
from garner_ray.execution.executor import Executor
from garner_ray.printing import Summary
from garner_ray.settings import Choices, S, SectionOwner, Settings
from garner_ray.store import datasets, files
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Manifest, Receipt, fingerprint


class Result(BaseModel, frozen=True):
    """A stage's output, as other code sees it. Each field is the manifest's table, fact or count of that name."""

    content_id: str
    """A fingerprint of the tables. Later stages depend on it, so a rerun that gives the same files keeps them valid."""
    cache_tables: ClassVar[Sequence[str]] = ()
    """Tables that only speed up the stage's next run, and so are left out of `content_id`."""

    @classmethod
    def of(cls, made: Receipt) -> Self:
        earlier = made.earlier_tables if isinstance(made, Manifest) else {}
        content = {name: shards for name, shards in made.tables.items() if name not in cls.cache_tables}
        whole = {"content_id": fingerprint(content), "facts": made.facts}
        return cls.model_validate({**earlier, **made.counts, **made.facts, **made.tables, **whole})


R = TypeVar("R", bound=Result)
Exports = dict[str, Callable[[CityStore, R], Iterator[pa.Table]]]
AnyStage: TypeAlias = "Stage[Any, Any]"


@dataclass(frozen=True)
class Setup:
    """A city, its settings, and the results of the earlier stages."""

    city: CityStore
    settings: Settings
    results: dict[str, Result] = field(default_factory=dict)

    def has(self, stage: AnyStage) -> bool:
        return stage.name in self.results

    def result(self, stage: "Stage[Any, R]") -> R:
        return cast(R, self.results[stage.name])


@dataclass(frozen=True, kw_only=True)
class Run(Setup):
    """What a stage gets when it runs: its setup, the executor for its work, and its sources' checksums."""

    executor: Executor
    source_ids: dict[str, str | None] = field(default_factory=dict)


class Staleness(NamedTuple):
    """A reason why a result may be out of date although its inputs are the same.

    `changed`: it is out of date. `unchecked`: only running the stage can tell, so every run does. `incomplete`: it
    stays in use, but running the stage on request may add to it.
    """

    kind: Literal["changed", "unchecked", "incomplete"]
    reason: str = ""


def _the_stage(kind: type) -> object:
    """Return the instance of a stage's class that its module holds."""
    return next(value for value in vars(sys.modules[kind.__module__]).values() if isinstance(value, kind))


class Stage(SectionOwner[S], Generic[S, R]):
    """One step of the pipeline. `name` names its folder in the store and its settings. Only `run` has no default."""

    command: str
    summary: str
    result: type[R]
    version = 1
    """The version of the stage's code. Raise it if the same inputs would give another result, to force a rerun."""
    headline: Sequence[str] = ()
    """Format strings for the stage's line in a summary. One is left out if the manifest lacks a count that it uses."""
    remarks: Mapping[str, str] = {}
    """Labels for further counts, by name. The stage's line in a summary shows those that are not 0."""
    alternatives: Sequence[Sequence[str]] = ()
    """Mutually exclusive groups of settings. Choosing from one resets what the city remembers of the others."""
    also_reads: Sequence[str] = ()
    """Settings of earlier stages whose mistakes show only in this one. New values are not remembered if it fails."""
    is_optional = False
    """Whether `status` omits the stage for a city that neither needs it nor has run it."""
    unused_because = "nothing uses it"
    keeps_earlier_tables = False
    """Whether the result is read together with earlier stages' tables, which must then outlive reruns of those."""

    def __reduce__(self) -> tuple[Callable[[type], object], tuple[type]]:
        """Pickle the stage by reference, since stages are told apart by identity, also on a worker."""
        return _the_stage, (type(self),)

    def run(self, run: Run) -> Receipt:
        """Do the stage's work. Import that work inside this method, so commands that run nothing start quickly."""
        raise NotImplementedError

    # What the result depends on, apart from the stage's settings.

    def needs(self, setup: Setup) -> Sequence[AnyStage]:
        """Return the earlier stages whose results this one reads."""
        return ()

    def sources(self, setup: Setup) -> dict[str, str | None]:
        """Return the paths that the stage reads from outside the store, by name."""
        return setup.settings.of(self).files()

    def source_ids(self, setup: Setup) -> dict[str, str | None]:
        """Return an id for each source that changes with its content, or None for a source that is unreachable."""
        return {name: where and datasets.source_id(where) for name, where in self.sources(setup).items()}

    def code_version(self, setup: Setup) -> int:
        """Return `version`, increased to reflect the version of any other code that the settings choose."""
        return self.version

    def verify(self, setup: Setup, result: R) -> Staleness | None:
        """Look for changes that settings, sources and versions do not show, such as a new file in a folder."""
        return None

    # Checks and adjustments that are made before anything runs.

    def normalise_choices(self, choices: Choices, folder: str) -> Choices:
        """Return normalised values for the choices of a config file or command line. Paths are relative to `folder`."""
        return {}

    def implied(self, city: CityStore, remembered: Choices, choices: Choices) -> Choices:
        """Return the settings that a command's choices imply. An explicit choice overrides them."""
        return {}

    def applies_to(self, setup: Setup) -> bool:
        """Whether the city has something for the stage to work on. A command for all cities skips it otherwise."""
        return True

    def check(self, setup: Setup, choices: Choices) -> None:
        """Raise an error for any mistake that can be found before anything is written or downloaded."""

    def files_for_workers(self, setup: Setup) -> list[str]:
        """Return the user's files that every node must be able to read."""
        return [require_file(self, name, uri) for name, uri in setup.settings.of(self).files().items() if uri]

    # Reading the result.

    def finished(self, city: CityStore) -> R | None:
        """Return the city's last complete result, even if it is out of date, or None if there is none."""
        manifest = city.stage(self.name).manifest()
        return self.result.of(manifest) if manifest else None

    def required(self, city: CityStore) -> R:
        result = self.finished(city)
        if result is None:
            command = f"garner {self.command} {city.options()}"
            raise GarnerError(f"{city.name} has no result of {self.command} yet. Run: {command}")
        return result

    def exports(self) -> Exports[R]:
        """Return the tables that `garner export` can write, by name, each as a function that yields its shards."""
        return {}

    def facts_to_show(self, manifest: Manifest) -> dict[str, Any]:
        """Return what summaries and `status` give beside the counts. The `headline` may use it too."""
        return {}

    def progress(self, city: CityStore) -> Summary | None:
        """Return how far the stage is, for `status` to show while another process runs it."""
        return None

    def details(self, result: R, *, ran: bool) -> Summary | None:
        """Return any further report on the result, which a run prints below the stages' one-line summaries."""
        return None


def published(city: CityStore, stages: Sequence[AnyStage]) -> dict[AnyStage, Manifest]:
    """Return the present manifest of each of the stages that has one."""
    manifests = {stage: city.stage(stage.name).manifest() for stage in stages}
    return {stage: manifest for stage, manifest in manifests.items() if manifest}


def require_file(stage: AnyStage, setting: str, uri: str) -> str:
    """Return `uri`, or raise an error that names the option for `setting` if nothing is there."""
    if not files.exists(uri):
        option = stage.settings.options()[setting].flag or stage.key(setting)
        raise GarnerError(f"{option} {uri} does not exist. Check the path.")
    return uri


def error_with_options(city: CityStore, problem: str, command: str, options: dict[str, str]) -> GarnerError:
    """Return an error that states a problem, and gives a ready command for each of the `options` that fix it."""
    lines = [f"  garner {command} {city.options()} {option}  # {meaning}" for option, meaning in options.items()]
    return GarnerError("\n".join([f"{city.name} {problem}. Choose one:", *lines]))
