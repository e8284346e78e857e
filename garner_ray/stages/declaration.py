"""What a stage says about itself. The commands, the settings, `status` and the pipeline loop over these."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar, cast

import pyarrow as pa
from pydantic import BaseModel

from garner_ray.errors import GarnerError
from garner_ray.execution.executor import Executor
from garner_ray.printing import Summary
from garner_ray.settings import Choices, S, SectionOwner, Settings
from garner_ray.store import files
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Manifest, Receipt, fingerprint


class Result(BaseModel, frozen=True):
    """What other code may read of a stage. A field is the manifest's table of that name, or else its fact or count."""

    content_id: str
    """Later stages depend on this, so they stay valid when a redone stage gives the same files."""
    cache_tables: ClassVar[Sequence[str]] = ()
    """Tables that only speed up the stage's next run, and so are no part of `content_id`."""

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
    executor: Executor
    source_ids: dict[str, str | None] = field(default_factory=dict)


class Doubt(NamedTuple):
    """Why a result may be out of date, though its inputs are the same.

    `changed`: it is. `unchecked`: only running the stage can tell, so every run does. `incomplete`: it stays in use,
    but running the stage on request may add to it.
    """

    kind: Literal["changed", "unchecked", "incomplete"]
    reason: str = ""


class Stage(SectionOwner[S], Generic[S, R]):
    """`name` is its folder in the store and its section of the settings. Only `run` has no default."""

    command: str
    summary: str
    result: type[R]
    version = 1
    """Raise it whenever the same inputs would give another result. Stored results are then out of date."""
    headline: Sequence[str] = ()
    """Templates for its line in a summary. One is left out if the manifest lacks its counts."""
    remarks: Mapping[str, str] = {}
    """Words for the counts that are shown unless they are 0."""
    alternatives: Sequence[Sequence[str]] = ()
    """Groups of settings. Choosing from one takes back what the city remembers of the others."""
    also_reads: Sequence[str] = ()
    """Settings of earlier stages whose mistakes show only in this one. They are forgotten if it fails."""
    is_optional = False
    """`status` leaves it out of a city that neither needs nor has it."""
    unused_because = "nothing uses it"
    keeps_earlier_tables = False
    """Its result is read with the tables that it needs, so those stay while their stages are redone."""

    def run(self, run: Run) -> Receipt:
        """Do the stage's work. It imports that work itself, so that a command which runs nothing starts quickly."""
        raise NotImplementedError

    # What the result depends on, beside the stage's settings.

    def needs(self, setup: Setup) -> Sequence[AnyStage]:
        """The earlier stages whose results it reads."""
        return ()

    def sources(self, setup: Setup) -> dict[str, str | None]:
        """The paths of what it reads from outside the store, by name."""
        return setup.settings.of(self).files()

    def source_ids(self, setup: Setup) -> dict[str, str | None]:
        """For each source, a value that changes when its content does, or None if it is out of reach."""
        return {name: where and files.source_id(where) for name, where in self.sources(setup).items()}

    def code_version(self, setup: Setup) -> int:
        """`version`, raised by that of any other code that the settings choose."""
        return self.version

    def verify(self, setup: Setup, result: R) -> Doubt | None:
        """Look for changes that none of the above shows, such as a new file in a folder."""
        return None

    # What is settled before anything runs.

    def tidy(self, choices: Choices, folder: str) -> Choices:
        """Corrections to the choices of one config file or command line, whose paths start from `folder`."""
        return {}

    def implied(self, city: CityStore, remembered: Choices, choices: Choices) -> Choices:
        """The settings that a command's choices imply, unless they say otherwise."""
        return {}

    def applies_to(self, setup: Setup) -> bool:
        """Whether the city has what the stage works on. A command for every city skips those that do not."""
        return True

    def check(self, setup: Setup, choices: Choices) -> None:
        """Refuse what can be known to be wrong before anything is written or downloaded."""

    def files_for_workers(self, setup: Setup) -> list[str]:
        """The user's files that every node must be able to read."""
        return [require_file(self, name, uri) for name, uri in setup.settings.of(self).files().items() if uri]

    # Reading the result.

    def finished(self, city: CityStore) -> R | None:
        """The city's last complete result, whether or not it is up to date."""
        manifest = city.stage(self.name).manifest()
        return self.result.of(manifest) if manifest else None

    def required(self, city: CityStore) -> R:
        if (result := self.finished(city)) is None:
            raise GarnerError(
                f"{city.name} has no result of {self.command} yet. Run: garner {self.command} {city.options()}"
            )
        return result

    def exports(self) -> Exports[R]:
        """The tables that `garner export` can write from the result, each a shard at a time."""
        return {}

    def details(self, result: R, *, ran: bool) -> Summary | None:
        """What a run prints about the result, below the stages' lines."""
        return None


def require_file(stage: AnyStage, setting: str, uri: str) -> str:
    if not files.exists(uri):
        option = stage.settings.options()[setting].flag or stage.key(setting)
        raise GarnerError(f"{option} {uri} does not exist. Check the path.")
    return uri


def offer(city: CityStore, problem: str, command: str, options: dict[str, str]) -> GarnerError:
    """An error with a command to paste for each way out."""
    lines = [f"  garner {command} {city.options()} {option}  # {meaning}" for option, meaning in options.items()]
    return GarnerError("\n".join([f"{city.name} {problem}. Choose one:", *lines]))
