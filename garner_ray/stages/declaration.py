"""What a stage says about itself. The commands, the settings, `status` and the pipeline loop over these."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, TypeVar, cast

import pyarrow as pa
from pydantic import BaseModel

from garner_ray.errors import GarnerError
from garner_ray.printing import Summary
from garner_ray.settings import Choices, S, SectionOwner, Settings
from garner_ray.store import files
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Manifest, Receipt, fingerprint
from garner_ray.store.receipts import Tasks

if TYPE_CHECKING:
    from garner_ray.runtime.capacity import Capacity
    from garner_ray.runtime.cluster import Cluster


class Result(BaseModel, frozen=True):
    """What other code may read of a stage. A field is the manifest's table of that name, or else its fact or count."""

    content_id: str
    """Later stages depend on this, so they stay valid when a redone stage gives the same files."""

    @classmethod
    def of(cls, made: Receipt) -> Self:
        earlier = made.earlier_tables if isinstance(made, Manifest) else {}
        whole = {"content_id": fingerprint(made.tables), "facts": made.facts}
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
    tasks: Tasks
    source_ids: dict[str, str | None] = field(default_factory=dict)
    machines: "Cluster | None" = None
    """None where the stage runs within one process."""
    use_gpu: bool = False
    """Whether that one process has a GPU."""

    @property
    def cluster(self) -> "Cluster":
        assert self.machines is not None
        return self.machines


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
        """Imports the work, so that a command which runs nothing loads no heavy library."""
        raise NotImplementedError

    # What its result follows from, beside its settings.

    def needs(self, setup: Setup) -> Sequence[AnyStage]:
        return ()

    def runs_after(self, setup: Setup) -> Sequence[AnyStage]:
        """It may also read results that its own does not depend on."""
        return self.needs(setup)

    def needs_elsewhere(self, setup: Setup) -> Sequence[tuple[CityStore, AnyStage]]:
        """What other cities must have finished."""
        return ()

    def sources(self, setup: Setup) -> dict[str, str | None]:
        """Where the things are that it reads from outside the store."""
        return setup.settings.of(self).files()

    def identify(self, setup: Setup, name: str, location: str) -> str | None:
        """Changes when a source's content does. None if the source is out of reach."""
        return files.source_id(location)

    def source_ids(self, setup: Setup) -> dict[str, str | None]:
        return {name: where and self.identify(setup, name, where) for name, where in self.sources(setup).items()}

    def code_version(self, setup: Setup) -> int:
        return self.version

    def recorded_inputs(self, setup: Setup, manifest: Manifest) -> dict[str, Any]:
        """Under today's names, whichever release wrote them."""
        return manifest.inputs

    def other_change(self, setup: Setup, result: R) -> str | None:
        """Why the result is out of date, though its inputs are the same."""
        return None

    def may_find_more(self, result: R) -> bool:
        """Whether running it on request could add to a result that is up to date."""
        return False

    # What is settled before it runs.

    def tidy(self, choices: Choices, folder: str) -> Choices:
        """What to change in the choices of one config file or command line. Paths start from `folder`."""
        return {}

    def implied(self, city: CityStore, remembered: Choices, choices: Choices) -> Choices:
        """What a command's choices imply, where they do not say otherwise."""
        return {}

    def is_turned_off(self, setup: Setup) -> bool:
        return False

    def applies_to(self, setup: Setup) -> bool:
        """Whether a command for every city includes this one."""
        return True

    def check(self, setup: Setup, choices: Choices) -> None:
        """Refuses what can be known to be wrong before anything is written or downloaded."""

    def check_machines(self, setup: Setup, capacity: "Capacity") -> None:
        """Refuses workers that can never fit, before the earlier stages have taken hours."""

    def is_small(self, setup: Setup) -> bool:
        """Whether one process is quicker than starting workers. A single task never needs them."""
        return False

    def files_for_workers(self, setup: Setup) -> list[str]:
        """The user's files that every node must see."""
        return [self.require_file(name, uri) for name, uri in setup.settings.of(self).files().items() if uri]

    def require_file(self, setting: str, uri: str) -> str:
        if not files.exists(uri):
            option = self.settings.options()[setting].flag or self.key(setting)
            raise GarnerError(f"{option} {uri} does not exist. Check the path.")
        return uri

    # Its result.

    def finished(self, city: CityStore) -> R | None:
        manifest = city.stage(self.name).manifest()
        return self.result.of(manifest) if manifest else None

    def required(self, city: CityStore) -> R:
        if (result := self.finished(city)) is None:
            raise GarnerError(
                f"{city.name} has no result of {self.command} yet. Run: garner {self.command} {city.options()}"
            )
        return result

    def exports(self) -> Exports[R]:
        """Its tables for `garner export`, a shard at a time."""
        return {}

    def details(self, result: R, *, ran: bool) -> Summary | None:
        """What a run prints below the stages' lines."""
        return None


def offer(city: CityStore, problem: str, command: str, options: dict[str, str]) -> GarnerError:
    """An error with a command to paste for each way out."""
    lines = [f"  garner {command} {city.options()} {option}  # {meaning}" for option, meaning in options.items()]
    return GarnerError("\n".join([f"{city.name} {problem}. Choose one:", *lines]))
