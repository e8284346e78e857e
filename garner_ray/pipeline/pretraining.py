"""Pretraining: makes a city of each extract, trains one network on them all, and writes it as a model file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from garner_ray.errors import GarnerError
from garner_ray.pipeline import config
from garner_ray.pipeline.legs import Goal
from garner_ray.pipeline.many_cities import ByCity
from garner_ray.pipeline.outcomes import Outcomes
from garner_ray.pipeline.running import Pipeline
from garner_ray.pipeline.side_by_side import run_cities
from garner_ray.recipes import PRETRAINING
from garner_ray.settings import RUNTIME, Choices
from garner_ray.stages.declaration import AnyStage, Run, Setup
from garner_ray.stages.images import IMAGES
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store import files
from garner_ray.store.city import CityStore, existing_city
from garner_ray.store.claim import claimed
from garner_ray.store.manifest import Manifest, Receipt

# An extract with fewer roads to drive on is also read as a cycling network, which adds service roads and paths.
_CYCLING_BELOW_ROADS = 10_000


@dataclass(frozen=True)
class Pretraining:
    """What a network was trained on, and for how long."""

    cities: list[str]
    roads: int
    counts: dict[str, int | float]
    """The counts of the training's manifest, such as `steps`."""


class _NetworkPipeline(Pipeline):
    """A pipeline whose `train` stage stops at the network."""

    @staticmethod
    def work(stage: AnyStage, run: Run) -> Receipt:
        return TRAIN.train_network(run) if stage is TRAIN else stage.run(run)


def _city_of_map(store: str, uri: str, network: str) -> tuple[CityStore, Choices]:
    """Return the city that holds one network of an extract, with its choices. It is no city of the user's."""
    stem = re.sub(r"\W+", "_", PurePosixPath(uri).name.partition(".")[0])[:48]
    city = CityStore(store, f"{stem}-{network}")
    choices = {ROADS.key("source"): uri, ROADS.key("network"): network, IMAGES.key("enabled"): False}
    before = config.remembered(city)
    is_taken = ROADS.key("source") in before or ROADS.finished(city)
    if is_taken and any(before.get(name) != value for name, value in choices.items()):
        raise GarnerError(f"The store has a city {city.name!r} that is not from {uri}. Use another --store.")
    return city, config.checked(choices)


def _count_roads(city: CityStore, outcomes: Outcomes) -> int:
    return len(ROADS.result.of(outcomes[ROADS].manifest))


def _with_inputs(cities: Sequence[tuple[CityStore, Choices]], machines: Choices) -> ByCity[int]:
    """Compute the cities' inputs side by side, and return the number of each one's roads."""
    choices: dict[CityStore, Choices] = {}
    for city, own in cities:
        if choices.setdefault(city, own) != own:
            raise GarnerError(f"Two maps would both be the city {city.name}. Rename one.")
    return run_cities(choices, Goal(INPUTS, _count_roads), machines) if choices else ByCity(0)


def _prepare(store: str, extracts: list[str], named: list[CityStore], machines: Choices) -> dict[str, int]:
    """Return the number of roads of each city to train on. A small extract gives its cycling network too."""
    driving = [_city_of_map(store, uri, "drive") for uri in extracts]
    first = _with_inputs([*driving, *((city, {}) for city in named)], machines)
    cycling = {
        city: _city_of_map(store, uri, "bike")
        for uri, (city, _) in zip(extracts, driving, strict=True)
        if first.done.get(city, _CYCLING_BELOW_ROADS) < _CYCLING_BELOW_ROADS
    }
    second = _with_inputs(list(cycling.values()), machines)
    failures = [f"{city.name}: {error}" for city, error in (first.failed | second.failed).items()]
    if failures:
        advice = "Mend or leave out these maps. The others are ready, and are not read again."
        raise GarnerError("\n".join([advice, *failures]))
    roads = {}
    for city, count in first.done.items():
        roads[city.name] = count
        if city in cycling:
            bike, _ = cycling[city]
            roads[bike.name] = second.done[bike]
    return roads


def _train_apart(host: CityStore, settings: Choices, machines: Choices) -> Manifest:
    """Train with these settings alone. The host keeps its own model and settings, and only holds the working files."""
    with _NetworkPipeline() as pipeline:
        outcomes = pipeline.run(host, INPUTS, machines)
        results = {stage.name: stage.result.of(outcome.manifest) for stage, outcome in outcomes.items()}
        remembered = config.remembered(host)
        sources = {name: value for name, value in remembered.items() if not name.startswith(TRAIN.key(""))}
        setup = Setup(host, config.resolve(sources | settings | machines), results)
        return pipeline.run_apart(TRAIN, setup, TRAIN.pretraining_folder)


def _extracts_and_cities(store: str, maps: Sequence[str]) -> tuple[list[str], list[CityStore]]:
    """Sort `maps` into the paths of extracts, and the cities of the store that the other entries name."""
    extracts = []
    names = []
    for entry in maps:
        if files.info(files.absolute(entry)):
            extracts.append(files.absolute(entry))
        elif "/" in entry or ".osm" in entry:
            raise GarnerError(f"{entry} does not exist. Check the path.")
        else:
            names.append(entry)
    return extracts, [existing_city(store, name) for name in names]


def pretrain(store: str, maps: Sequence[str], choices: Choices, *, host_name: str | None, out: str) -> Pretraining:
    """Train one network on `maps`, each an OSM extract or the name of a city in the store, and write it to `out`.

    The city `host_name`, or else the first, holds the checkpoints.
    """
    machines = config.starting_with(RUNTIME.key(""), choices)
    chosen = config.starting_with(TRAIN.key(""), choices)
    extracts, named_cities = _extracts_and_cities(store, maps)
    roads = _prepare(store, extracts, named_cities, machines)
    host = CityStore(store, host_name or next(iter(roads)))
    if host.name not in roads:
        raise GarnerError(f"--city chooses which of the cities holds the checkpoints: {', '.join(roads)}.")
    settings: Choices = {TRAIN.key(name): value for name, value in PRETRAINING.items()}
    settings[TRAIN.key("with_cities")] = [name for name in roads if name != host.name]
    settings |= {name: value for name, value in chosen.items() if value is not None}
    manifest = _train_apart(host, config.checked(settings), machines)
    files.write(out, TRAIN.network_alone(host, manifest))
    for city in (CityStore(store, name) for name in roads):
        with claimed(city, wait_s=config.resolve(machines).of(RUNTIME).wait_s):
            TRAIN.tidy_after_pretraining(city)
    return Pretraining(cities=list(roads), roads=sum(roads.values()), counts=manifest.counts)
